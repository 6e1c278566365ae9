"""Defines a finding, which is one diagnosed problem with its fix, and lists the code of every kind of finding.

The rules in ``diagnosis`` and the LR check make findings, such as::

    Finding("input-bound", "warning", "Waiting for the test loader's batches takes 12 s, 40% of the run.",
            "Raise num_workers.", evidence={"stage": "test", "loader": 0}, seconds_lost=12.0)

Other code then decides when to warn of a finding, how to word the summary, and how to merge the findings of several
ranks. What those decisions need to know of each code is in one table here, as the code's ``Traits``.
``check_codes`` checks the user's ``ignore`` option against the same table.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_steptime.formatting import duration, wrap

Severity = Literal["note", "warning", "error"]


@dataclass(frozen=True)
class Traits:
    """How the findings of one code are treated once a rule has made them."""

    # For the summary.
    gain: str = ""
    """Completes the sentence "Most time can be won". Braces stand for the finding's ``name`` or first ``line``."""
    is_timing: bool = True
    """Whether StepTimeCallback announces the finding. Otherwise LRScheduleCheck does."""
    in_verdict: bool = True
    """Whether the summary's first sentences mention this timing finding even if it is only a note."""

    # For the warnings during a run, which is diagnosed again and again. A warning usually needs two diagnoses in a row.
    overstated_early: bool = False
    """Whether the cost is occasional, like a checkpoint's, so that one occurrence can be most of a young run.

    The warning then waits until the run is older.
    """
    is_urgent: bool = False
    """Whether to warn the first time that it is diagnosed, since the run may fail before the next diagnosis."""

    # For merging the ranks' findings, in ``diagnosis/merge.py``. A straggler is a rank that the others wait for.
    of_the_job: bool = False
    """Whether the finding compares the ranks, and so belongs to the whole job."""
    bucket: str | None = None
    """The bucket (the phase, such as `data`) that the cost always falls in.

    If a straggler is slow in that bucket, its finding of this code is given as the reason.
    """
    irregular: bool = False
    """Whether the problem slows a rank only at times.

    If such problems explain most of a straggler's delay, the straggler finding is only a symptom, and becomes a note.
    """
    can_grow: bool = False
    """Whether the cost can rise during a run.

    The ranks that wait for this one then get ever slower too, so only such a cause can explain their `drift` findings.
    """
    can_be_a_wait: bool = False
    """Whether the time may really be a wait for another rank, under a strategy whose communication is not timed.

    The finding is then dropped if another rank has a problem that accounts for the wait.
    """


_LR = Traits(is_timing=False)
_TABLE = {
    "input-bound": Traits("in loading the data", bucket="data"),
    "loader-startup": Traits("in starting the loader in each epoch", bucket="loader_start", overstated_early=True),
    "loader-in-step": Traits("by not starting a loader in each step", irregular=True),
    "drift": Traits("by keeping the steps from getting slower", irregular=True, can_grow=True, can_be_a_wait=True),
    "stall": Traits("in a few very slow steps", irregular=True, overstated_early=True, can_be_a_wait=True),
    "gc-pauses": Traits("in Python's garbage collection", irregular=True, overstated_early=True, can_grow=True),
    "recompiles": Traits("by compiling less often", irregular=True, overstated_early=True),
    "slow-compile": Traits("in compiling"),
    "slow-callback": Traits("in {name}", bucket="callbacks"),
    "slow-logging": Traits("in logging", bucket="logging", can_grow=True),
    "slow-checkpoint": Traits("in saving checkpoints", bucket="checkpoint", overstated_early=True),
    "slow-validation": Traits("in validation", bucket="validation", overstated_early=True),
    "slow-metric": Traits("in the metric {name}", irregular=True),
    "slow-optimizer": Traits("in the optimizer"),
    "slow-line": Traits("at {line}", can_be_a_wait=True),
    "slow-op": Traits("at {line}"),
    "padding": Traits("by padding the batches less"),
    "repeated-data": Traits("by not training on the same batches twice", is_urgent=True),
    "oversubscribed": Traits(),
    "cpu-contention": Traits("with more free cores", irregular=True, overstated_early=True, can_grow=True),
    "busy-thread": Traits("in another thread, {name}", irregular=True),
    "hang": Traits(),
    "host-bound": Traits("by keeping the GPU busy"),
    "host-sync": Traits("by waiting less often for the GPU"),
    "gpu-throttled": Traits("with a GPU that is not throttled", irregular=True),
    "gpu-shared": Traits("with a GPU that is not shared", irregular=True),
    "memory-leak": Traits(is_urgent=True),
    "out-of-memory": Traits(),
    "allocator-churn": Traits("in the GPU's memory allocator"),
    "straggler": Traits("on the slowest rank", of_the_job=True),
    "comm-bound": Traits("in the exchange between the ranks", of_the_job=True),
    "anomaly-mode": Traits(),
    "frozen-global-step": Traits(),
    "clock-jump": Traits(in_verdict=False),
    "lr-ends-early": _LR,
    "lr-never-finishes": _LR,
    "lr-stuck-at-zero": _LR,
    "lr-not-stepped": _LR,
    "lr-no-updates": _LR,
    "lr-extra-steps": _LR,
    "lr-mismatch": _LR,
    "lr-rank-divergence": _LR,
    "lr-resume-changed": _LR,
    "lr-unscheduled-group": _LR,
    "lr-plateau": _LR,
    "lr-detached": _LR,
    "lr-replaced": _LR,
    "lr-skipped-updates": _LR,
    "lr-shape": _LR,
    "lr-explodes": _LR,
    "lr-low-peak": _LR,
    "lr-long-warmup": _LR,
    "lr-not-checked": _LR,
}
_UNKNOWN = Traits(is_timing=False)  # a later version's record may hold a code of its own
CODES = tuple(_TABLE)


@dataclass(frozen=True)
class Finding:
    """A measured fact and what to do about it. ``seconds_lost`` estimates what removing the cause would save."""

    code: str
    severity: Severity
    message: str
    fix: str
    evidence: dict[str, Any] = field(default_factory=dict)
    seconds_lost: float | None = None

    @property
    def serious(self) -> bool:
        """Whether this is a warning or an error."""
        return self.severity != "note"

    @property
    def traits(self) -> Traits:
        return _TABLE.get(self.code, _UNKNOWN)

    # `evidence` is plain data for the user and the record. Our own code reads it only through what follows.

    @property
    def subject(self) -> str:
        """A key that identifies the same problem across repeated diagnoses of a run, while its numbers change.

        It is the code, with the evidence that tells two problems of one code apart: the ``name`` of a hook, metric or
        thread; the ``stage`` of an evaluation; ``where`` the memory is, such as "host"; and ``among`` whom batches are
        repeated, "workers" or "ranks".
        """
        return " ".join([self.code, *(str(self.evidence.get(key, "")) for key in ("name", "stage", "where", "among"))])

    @property
    def gain(self) -> str:
        """Where its time can be won, in plain words, such as "in loading the data"."""
        if self.is_of_precision:
            return "by computing in 32 bits"
        line = f"{self.lines[0]['location']} ({self.lines[0]['function']})" if self.lines else "one line"
        return (self.traits.gain or "by fixing {code}").format(
            name=self.evidence.get("name"), line=line, code=self.code
        )

    @property
    def is_of_precision(self) -> bool:
        """Whether the cause is a number format that is slower than float32."""
        return any(cause in ("double_precision", "emulated_precision") for cause in self.causes)

    @property
    def bucket(self) -> str | None:
        """The bucket that this finding's cost lies in, for a code whose ``traits.bucket`` does not fix one."""
        return self.evidence.get("bucket")

    @property
    def rank(self) -> int | None:
        """The rank that the finding is about, such as the straggler."""
        return self.evidence.get("rank")

    @property
    def holder(self) -> str | None:
        """The name of the object that holds leaked memory."""
        return self.evidence.get("holder")

    @property
    def causes(self) -> list[str]:
        """Short keys for the reasons that the rule has found, such as "double_precision"."""
        return list(self.evidence.get("causes", ()))

    @property
    def lines(self) -> list[dict[str, Any]]:
        """The user's source lines that the finding names, the costliest first. A ``location`` is like "train.py:42"."""
        return list(self.evidence.get("lines", ()))

    @property
    def steps(self) -> list[int]:
        """The steps at which it happened or began."""
        single = [self.evidence[key] for key in ("since_step", "step") if key in self.evidence]
        return list(self.evidence.get("steps") or single)

    @property
    def is_per_epoch(self) -> bool:
        """Whether the cost is taken to be paid once in each epoch or validation, and not in each step.

        That holds for all within a fit's validation. It also holds for two parts of a metric's work: "compute", and
        "sync", which gathers the metric's state from the other ranks.
        """
        return self.evidence.get("stage") == "validation" or self.evidence.get("part") in ("compute", "sync")

    @property
    def compares_ranks(self) -> bool:
        """Whether the finding belongs to the whole job, and to no single rank.

        Some codes always do. So do a stall in `comm`, which is a wait for another rank, and batches that are repeated
        among the ranks.
        """
        is_single_wait = self.code == "stall" and self.bucket == "comm"
        return self.traits.of_the_job or is_single_wait or self.evidence.get("among") == "ranks"

    @property
    def schedule_steps(self) -> int | None:
        """The length of the LR schedule, if the finding is that this length does not fit the run."""
        return self.evidence.get("schedule_steps")

    @property
    def is_conditional(self) -> bool:
        """Whether the finding holds only on a condition that its message states, such as that the run goes on."""
        return "if_reached" in self.evidence

    def with_evidence(self, **evidence: Any) -> "Finding":
        return replace(self, evidence=self.evidence | evidence)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        """Read a finding. Fields that a later version added are left out, and an unknown severity becomes a note."""
        severity: Any = data["severity"] if data["severity"] in ("warning", "error") else "note"
        return cls(data["code"], severity, data["message"], data["fix"], data["evidence"], data["seconds_lost"])

    def __str__(self) -> str:
        cost = "" if self.seconds_lost is None else f": costs about {duration(self.seconds_lost)}"
        body = [self.message, f"Fix: {self.fix}"] if self.fix else [self.message]
        return "\n".join([f"{self.severity.upper()} {self.code}{cost}", *(wrap(text, "  ") for text in body)])


def check_codes(ignore: Iterable[str]) -> tuple[str, ...]:
    """Return the ``ignore`` option as a tuple of codes, and raise ValueError for one that is unknown."""
    # A single string is one code, and not a sequence of letters. A value that is not iterable fails the check below.
    codes = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    for code in codes:
        if code not in CODES:
            raise ValueError(f"ignore={code!r} is not a finding code. Allowed: {', '.join(CODES)}.")
    return codes
