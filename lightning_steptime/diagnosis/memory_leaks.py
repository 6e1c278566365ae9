"""Finds memory that grows without bound, and tells it from buffers and caches by how it grows.

A buffer that is still filling looks just like a leak. So growth is a warning only if it was still going on when the run
ended, or if it is about to use up the memory. Until then it is a note. A place is the host process, the loader
workers or the device, and a holder is the Python object that was found to keep the memory.

A holder's `bound` is "trimmed" if it has a maximum length or drops old items for new ones, and "cleared" if it was seen
to shrink. A sample is one reading of the bytes in use by place, and its ceiling is the use at which memory runs out.
"""

import math
from typing import NamedTuple

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.findings import Finding, Severity
from lightning_steptime.formatting import byte_size, counted, duration
from lightning_steptime.record.endings import COMPLETE, RUNNING, UNKNOWN
from lightning_steptime.record.memory import (
    KEPT_PREDICTIONS,
    MIN_GROWTH_BYTES,
    PLACES,
    Growth,
    MemorySample,
    find_growth,
    samples_of,
    slope,
)
from lightning_steptime.record.schema import Holder

_WARNING_BYTES = 64e6  # less is a note, unless memory will run out
_THREATENING_SHARE = 0.2  # of the free memory; few buffers take more, and a warning then still comes in good time
_LATER_EPOCHS_SHARE = 0.25  # of the growth: less is the allocator's doing, and not a cache that goes on growing
_NEW_SHAPES = 2  # an epoch's last batch and a validation's may have shapes of their own
_SERIOUS_COPIES_SHARE = 0.01  # of the memory's limit
_LEAST_BYTES_WITHOUT_HOLDER = 128e6  # less can be the allocators' and the libraries' own doing
_NAMES = {"host": "The process's memory", "workers": "The loader workers' memory", "device": "The GPU's memory"}


class Leak(NamedTuple):
    """A leak in one place (the host, the workers or the device), with its finding."""

    place: str
    bytes_per_step: float
    finding: Finding


def leaks(run: Run) -> list[Result]:
    return [Result(leak.finding) for leak in find_leaks(run)]


def find_leaks(run: Run) -> list[Leak]:
    """Find the places whose memory keeps growing."""
    found = []
    for place in PLACES:
        holder = run.facts.get("memory_holders", {}).get(place)
        found.append(_in_workers(run, holder) if place == "workers" else _in_this_process(run, place, holder))
    return list(filter(None, found))


def _in_this_process(run: Run, place: str, holder: Holder | None) -> Leak | None:
    if holder is None and run.ending == RUNNING:  # the search for a holder is still going on
        return None
    growth = find_growth(samples_of(run.facts), place)
    return _leak(run, growth, holder or {}) if growth else None


def _in_workers(run: Run, copied: Holder | None) -> Leak | None:
    """Find growth in the loader workers. ``copied`` is a large collection of Python objects that they inherit."""
    growth = find_growth(_worker_samples(run), "workers")
    leak = _leak(run, growth, {}) if growth else None
    if copied and not (leak and leak.finding.serious):
        return _copies_in_workers(run, copied) or leak
    return leak


def _worker_samples(run: Run) -> list[MemorySample]:
    """Return the workers' memory samples without the last steps, in which they are idle since they read ahead."""
    samples = run.facts.get("worker_samples", [])
    ahead = run.settings.get("prefetched_batches", 0) / run.settings.get("accumulate_grad_batches", 1)
    return [sample for sample in samples if sample["steps"] <= samples[-1]["steps"] - ahead]


def _room(run: Run, growth: Growth) -> float:
    """Return the bytes by which a place can still grow. On a GPU, a step's peak use must still fit."""
    latest = growth.samples[-1]
    if growth.place == "device":
        peak = run.facts.get("memory", {}).get("device", {}).get("peak_bytes", 0)
        return max(0, latest["device_ceiling"] - max(peak, latest["device"]))
    return max(0, latest.get("host_ceiling", math.inf) - latest.get("host", 0) - latest.get("workers", 0))


def _steps_left(run: Run, growth: Growth) -> float:
    """Return the steps until memory runs out. The ranks of a machine share its memory, so their growth counts too."""
    rate = growth.bytes_per_step
    if growth.place != "device" and "host_ceiling" in growth.samples[0]:
        taken_by_others = max(0.0, -slope(growth.samples, "host_ceiling"))  # bytes a step
        other_ranks = run.facts.get("world_size", 1) - 1
        rate += min(taken_by_others, rate * other_ranks)
    return _room(run, growth) / rate


def _severity(run: Run, growth: Growth, holder: Holder) -> Severity | None:
    """Return how sure and how serious a leak is, or None if the growth is no leak."""
    if growth.bytes_per_step <= 0 or growth.has_levelled_off():
        return None
    if _will_run_out(run, growth, holder):
        return "warning"
    if _has_a_harmless_reason(run, growth, holder):
        return None
    return "warning" if growth.size >= _WARNING_BYTES and _is_past_doubt(run, growth, holder) else "note"


def _will_run_out(run: Run, growth: Growth, holder: Holder) -> bool:
    """Tell whether the growth has taken much of the free memory, and will take the rest before anything can end it."""
    room = _room(run, growth)
    if growth.size < _THREATENING_SHARE * (growth.size + room):
        return False
    if "out_of_memory" in run.facts:
        return True
    latest = growth.samples[-1]
    if holder.get("bound") == "trimmed":
        bytes_until_full = holder.get("full_at_bytes", 0) - latest[growth.place]
        if bytes_until_full < room:
            return False
    grows_throughout = "run" if _goes_on_in_later_epochs(growth) else "epoch"
    last_growing_step = run.facts.get("steps_planned", {}).get(grows_throughout, math.inf)
    return latest["steps"] + _steps_left(run, growth) < last_growing_step


def _has_a_harmless_reason(run: Run, growth: Growth, holder: Holder) -> bool:
    """Tell whether the growth is of a kind that ends by itself, or that the user wants."""
    if holder.get("bound") == "trimmed":
        return True
    if run.stage != "fit" and growth.place != "workers":  # collecting the outputs is the stage's purpose
        return True
    if holder.get("bound") == "cleared" or holder.get("kind") in ("metric", "dataset"):  # they fill for one epoch
        return not _goes_on_in_later_epochs(growth)
    if "name" in holder:  # the reasons below are for growth without a known holder
        return False
    has_new_shapes = growth.change_of("shapes") > _NEW_SHAPES  # the libraries keep buffers for each shape of input
    return growth.size < _LEAST_BYTES_WITHOUT_HOLDER or has_new_shapes or _fills_what_was_allocated(growth)


def _fills_what_was_allocated(growth: Growth) -> bool:
    """Tell whether the growth is a preallocated array, such as a replay buffer, being written to for the first time."""
    if growth.place == "device" or "address_space" not in growth.samples[0]:
        return False
    return growth.change_of("address_space") < growth.size / 2


def _goes_on_in_later_epochs(growth: Growth) -> bool:
    """Tell whether a fair part of the growth came after the epoch in which it began. A cache fills in one epoch."""
    latest = growth.samples[-1]
    after_an_epoch = next((sample for sample in growth.samples if sample["epoch"] > growth.samples[0]["epoch"]), latest)
    later = latest[growth.place] - after_an_epoch[growth.place]
    return later >= max(MIN_GROWTH_BYTES / 2, _LATER_EPOCHS_SHARE * growth.size)


def _is_past_doubt(run: Run, growth: Growth, holder: Holder) -> bool:
    """Tell whether the growth can no longer be taken for a buffer that is still filling."""
    if run.ending == COMPLETE or (growth.place == "workers" and _have_workers_exited(run)):
        return True
    has_ended = run.ending not in (RUNNING, UNKNOWN)
    # No buffer is meant to keep autograd graphs from one epoch to the next.
    return _goes_on_in_later_epochs(growth) and (has_ended or holder.get("keeps_graph", False))


def _have_workers_exited(run: Run) -> bool:
    """Tell whether the workers that grew were ended with their epoch. Then what they kept was of no use as a cache."""
    is_later_epoch = samples_of(run.facts)[-1]["epoch"] > run.facts["worker_samples"][-1]["epoch"]
    return is_later_epoch and not any(run.settings.get("persistent_workers", ()))


def _leak(run: Run, growth: Growth, holder: Holder) -> Leak | None:
    if not (severity := _severity(run, growth, holder)):
        return None
    rate = growth.bytes_per_step
    steps_left = _steps_left(run, growth)
    if growth.place == "workers" and _have_workers_exited(run):
        steps_left = math.inf  # each epoch starts afresh
    place = growth.place
    first = growth.samples[0]
    latest = growth.samples[-1]
    to_go = run.facts.get("steps_planned", {}).get("run", math.inf) - latest["steps"]
    sizes = f"from {byte_size(first[place])} to {byte_size(latest[place])}"
    if place == "workers":  # their samples count from their start
        sizes = f"{byte_size(growth.size)} in all"
    steps = counted(round(growth.change_of("steps")), "step")
    sentences = [f"{_NAMES[place]} grows by {byte_size(rate)} a step, {sizes} over {steps}.", _who_holds(holder, place)]
    if severity == "note" and not _is_past_doubt(run, growth, holder):
        sentences.append("It may be a buffer that is still filling.")
    if steps_left < math.inf and "out_of_memory" not in run.facts:
        seconds = steps_left * (latest["seconds"] - first["seconds"]) / (latest["steps"] - first["steps"])
        when = "" if to_go == math.inf else f", {'before' if steps_left < to_go else 'after'} the run's planned end"
        sentences.append(
            f"At this rate it runs out in {counted(round(steps_left), 'step')} ({duration(seconds)}){when}."
        )
    evidence = {
        "where": place,
        "holder": holder.get("name"),
        "bytes_per_step": rate,
        "steps_left": round(steps_left) if steps_left < math.inf else None,
        "before_the_end": steps_left < to_go if max(steps_left, to_go) < math.inf else None,
        "keeps_graph": holder.get("keeps_graph", False),
    }
    return Leak(place, rate, Finding("memory-leak", severity, " ".join(sentences), _fix(holder, place), evidence))


def _who_holds(holder: Holder, place: str) -> str:
    if name := holder.get("name"):
        if not holder.get("keeps_graph"):
            return f"`{name}` holds it."
        if holder.get("kind") == "tensor":
            return f"`{name}` holds it: its autograd graph takes in that of every step."
        return f"`{name}` holds it: its tensors still have their autograd graph."
    if place == "workers":
        return "No holder was found, since the workers' objects cannot be seen from the training process."
    text = "No holder was found among the model, callbacks, data sets and variables."
    return f"{text} `{holder['lengthening']}` keeps getting longer." if "lengthening" in holder else text


def _fix(holder: Holder, place: str) -> str:
    name = holder.get("name")
    if name == KEPT_PREDICTIONS:
        return "Pass return_predictions=False, and write each batch's predictions out with a BasePredictionWriter."
    if holder.get("kind") == "metric":
        return f"Call `{name}.reset()` after each epoch. If one epoch is too much, use a form with thresholds."
    if holder.get("keeps_graph") and holder.get("kind") == "tensor":
        return f"Call .detach() on what you add to `{name}`."
    if holder.get("keeps_graph"):
        return f"Call .detach() on the tensors that go into `{name}`, and clear it once you have used them."
    if holder.get("kind") == "dataset":
        return f"Limit the size of `{name}`, or keep the samples in a memory-mapped file."
    if holder.get("bound") == "trimmed":
        return f"Give `{name}` a smaller maximum length: it will not fit when it is full."
    if name:
        when = "more often" if holder.get("bound") else "once you have used it"
        return f"Clear `{name}` {when}, or keep a running total in its place."
    if place == "workers":
        return (
            "Look for what the data set keeps from each sample; with num_workers=0 the holder can be named. "
            "A cache in a worker is lost after each epoch, unless persistent_workers=True."
        )
    return (
        "Look for what a library keeps from each step: figures that are not closed, a cache, or native code's buffers."
    )


def _copies_in_workers(run: Run, holder: Holder) -> Leak | None:
    """Return a leak if forked workers are copying a large collection of Python objects.

    Reading a Python object changes its reference count, and so copies its page into the worker.
    """
    samples = [sample for sample in samples_of(run.facts) if "workers" in sample]
    use = run.facts.get("memory", {}).get("host", {})
    size = holder.get("size_bytes", 0)
    workers = sum(run.settings.get("num_workers", ()))
    copied = use.get("workers_peak_bytes", 0)
    is_much_copied = size >= MIN_GROWTH_BYTES and copied >= max(_WARNING_BYTES, size / 2)
    if not (samples and workers and is_much_copied):
        return None
    highest = max(samples, key=lambda sample: sample["workers"])
    rate = highest["workers"] / max(1, highest["steps"])
    room = highest.get("host_ceiling", math.inf) - highest.get("host", 0) - highest["workers"]
    runs_out = size * workers - highest["workers"] > room
    message = (
        f"{_NAMES['workers']} has grown to {byte_size(copied)}. `{holder['name']}` is {byte_size(size)} of Python "
        f"objects, and a worker copies those that it reads: up to a copy each, {byte_size(size * workers)} in all."
    )
    if runs_out:
        message += " That is more than there is room for."
    fix = f"Keep `{holder['name']}` in a numpy array, a tensor or an Arrow table, which the workers can share."
    evidence = {"where": "workers", "holder": holder["name"], "bytes_per_step": rate}
    evidence["steps_left"] = round(max(0, room) / rate) if runs_out else None
    is_serious = runs_out or size * workers >= _SERIOUS_COPIES_SHARE * use.get("limit_bytes", 0)
    return Leak("workers", rate, Finding("memory-leak", "warning" if is_serious else "note", message, fix, evidence))
