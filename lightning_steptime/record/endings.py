"""Works out how a run ended, from the facts (values for the whole run) in its record, and puts that into words."""

from lightning_steptime.record.process import is_alive
from lightning_steptime.record.schema import Facts

COMPLETE = "complete"
RUNNING = "running"
KILLED = "killed"
UNKNOWN = "killed or still running"
UNREADABLE_RUN = "unreadable"

_PHRASES = {
    COMPLETE: "completed",
    RUNNING: "is still running",
    KILLED: "was killed",
    UNKNOWN: "was killed or is still running",
    UNREADABLE_RUN: "has a record that cannot be read",
}


def ending_of(facts: Facts) -> str:
    """Return how the run ended: one of the constants here, "SIGTERM", or an exception's name."""
    if ending := facts.get("ending"):
        return "SIGTERM" if ending == "SIGTERMException" else ending
    alive = is_alive(facts["process"]) if "process" in facts else None
    if alive is None:
        return UNKNOWN
    return RUNNING if alive else KILLED


def describe_ending(ending: str) -> str:
    """Return the ending as words that can follow "it", such as "was killed"."""
    return _PHRASES.get(ending, f"ended with {ending}")
