"""Finds the times at which the whole process stands still: for Python's garbage collector, or for torch.compile.

These pauses are recorded apart from the phase in which they fall, so no other rule counts them. Warm-up is all up to
the end of the first step, and ``rows_with`` counts the steps and gaps after it that had such a pause.
"""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.line_times import entries, with_lines
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import counted, duration

_MIN_RECOMPILES = 3  # a second shape, the first validation and a short last batch each cause one


def garbage_collection(run: Run) -> list[Result]:
    """Find long pauses for Python's garbage collector."""
    seconds = run.after_warm_up("gc")
    count = run.digest.rows_with["gc"]
    if not (severity := run.severity(seconds)):
        return []
    message = (
        f"Python's garbage collector stopped {counted(count, 'step')}, for {duration(seconds / count)} on "
        f"average: {run.share(seconds)}. A full collection visits every live object."
    )
    fix = (
        "Call gc.freeze() before training, once the model and data are loaded. Make fewer Python objects in each "
        "step, and do not call gc.collect() there."
    )
    finding = Finding("gc-pauses", severity, message, fix, {"count": count}, seconds)
    return [Result(with_lines(finding, entries(run.lines.collections, run.seconds("gc")), "that time"))]


def recompiles(run: Run) -> list[Result]:
    fix = (
        "Run with TORCH_LOGS=recompiles to see what changes. If it is a shape, pad to a few fixed sizes or "
        "compile with dynamic=True."
    )
    return _repeated_compiling(run, "compile", "compiled again", fix, {})


def first_compiling(run: Run) -> list[Result]:
    """Find a run that is too short for its compiling. That is paid once, so it is only ever a note."""
    is_repeated = bool(recompiles(run))
    seconds = run.seconds("compile") - (run.after_warm_up("compile") if is_repeated else 0)
    if not run.is_costly(seconds):
        return []
    message = f"torch.compile took {duration(seconds)} to compile the model, {run.share(seconds)}. That is paid once."
    fix = "Leave torch.compile off for a run this short, or keep its cache between runs: set TORCHINDUCTOR_CACHE_DIR."
    return [Result(Finding("slow-compile", "note", message, fix, {}, seconds))]


def graph_recordings(run: Run) -> list[Result]:
    fix = (
        "Each new input shape needs its own graph, even with dynamic=True. Pad to a few fixed sizes, or compile "
        'without CUDA graphs: the default mode, or "max-autotune-no-cudagraphs".'
    )
    return _repeated_compiling(run, "graph_recording", "recorded a new CUDA graph", fix, {"cuda_graphs": True})


def _repeated_compiling(run: Run, column: str, did: str, fix: str, evidence: dict[str, bool]) -> list[Result]:
    """Find one kind of torch.compile's work, the one in ``column``, that goes on after the first step."""
    seconds = run.after_warm_up(column)
    count = run.digest.rows_with[column]
    if count >= _MIN_RECOMPILES and run.is_costly(seconds):
        message = (
            f"torch.compile {did} in {count:,} steps after the first, for {duration(seconds / count)} on "
            f"average: {run.share(seconds)}."
        )
        return [Result(Finding("recompiles", "warning", message, fix, {"count": count, **evidence}, seconds))]
    return []
