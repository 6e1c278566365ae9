"""Formats the summary of a restarted job and its attempts (the runs between restarts) as text."""

from lightning_steptime.formatting import counted, duration, moment, wrap
from lightning_steptime.record.endings import describe_ending
from lightning_steptime.report.job import PARTS, Attempt, Job


def job_text(job: Job) -> str:
    """Return the job's summary for a terminal."""
    table = [
        f"{name:10}{duration(seconds):>10}{seconds / (job.wall_seconds or 1):8.1%}  {PARTS[name]}"
        for name, seconds in job.seconds.items()
    ]
    blocks = [f"lightning-steptime: {headline(job)}", "\n".join(table), wrap(advice(job))]
    for number, attempt in enumerate(job.attempts, 1):
        lines = [f"Attempt {number}, {describe_attempt(attempt)}", *attempt.notes]
        blocks.append("\n".join(map(wrap, lines)))
        blocks.extend(map(str, attempt.findings))
    return "\n\n".join(block for block in blocks if block)


def headline(job: Job) -> str:
    return f"{counted(len(job.attempts), 'attempt')} in {duration(job.wall_seconds)}, goodput {job.goodput:.0%}"


def advice(job: Job) -> str:
    """Return the advice on how often to save, which is empty if the job never failed or never saved."""
    best = job.checkpoint_interval
    if not best:
        return ""
    end = "." if best["loss"] >= best["expected_loss"] else ", and was lucky in when it failed."
    return (
        f"A checkpoint takes {duration(best['checkpoint_seconds'])}, and the job failed once in "
        f"{duration(best['seconds_between_failures'])} of running. At that rate, saving every "
        f"{duration(best['seconds'])} (about {counted(int(best['steps']), 'step')}) loses least: on average "
        f"{duration(best['expected_loss'])} in saves and repeated steps. This job lost {duration(best['loss'])}{end}"
    )


def describe_attempt(attempt: Attempt) -> str:
    """Return when and where an attempt ran, which steps it made, and how it ended."""
    host = f" on {attempt.host}" if attempt.host else ""
    first = attempt.first_step or 0
    steps = f"steps {first:,} to {first + attempt.steps - 1:,}" if attempt.steps else "no step"
    text = (
        f"{moment(attempt.started)}{host}, {counted(attempt.world_size, 'rank')}: "
        f"{steps} in {duration(attempt.wall_seconds)}. It {describe_ending(attempt.ending)}."
    )
    if attempt.repeated_steps:
        text += f" Its last {counted(attempt.repeated_steps, 'step')} had to be repeated."
    return text
