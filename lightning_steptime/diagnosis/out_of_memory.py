"""Explains why a run ran out of memory, from its error, or from its last memory samples if it was killed.

A bucket is a phase such as `forward`, and facts are values recorded for the whole run. A sample's ceiling is the use at
which memory runs out. An error's `sizes` are the bytes in torch's message; `unallocated` is reserved by torch, unused.
"""

import math

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import accumulation
from lightning_steptime.diagnosis.memory_leaks import find_leaks
from lightning_steptime.findings import Finding
from lightning_steptime.formatting import byte_size, counted, line_entry, name_line
from lightning_steptime.record.endings import KILLED, UNKNOWN
from lightning_steptime.record.memory import samples_of
from lightning_steptime.record.schema import OutOfMemory

_OWN_CONTEXT_BYTES = 1.2e9  # what CUDA and its libraries take outside torch's allocator, at most
_NEAR_THE_LIMIT = 0.05  # of the limit; with more still free, something else has killed the run
_LARGER_BATCH = 1.2  # times the usual batch; a smaller difference is not what filled the memory
# A cause must account for this share of the memory to be named.
_SHARE_OF_OTHER_PROCESSES = 0.05
_SHARE_OF_A_CAUSE = 0.1
_UNRECORDED_S = 3.5  # a killed run may have gone on for this long after its record was last written
_FIXES = {
    "leak": "Remove the leak. Smaller batches would only put the error off.",
    "large_batch": "Limit the batches' size: cut or drop the longest samples, or batch by their total length.",
    "other_process": "Find the other process with nvidia-smi and stop it, or choose another GPU.",
    "fragmentation": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "validation": "Use smaller batches in validation, and keep none of its outputs on the device.",
    "never_fitted": "Use smaller batches with {accumulation}, or activation checkpointing.",
}


def out_of_memory(run: Run) -> list[Result]:
    """Explain an out-of-memory error, or a kill that came near the limit."""
    error = run.facts.get("out_of_memory")
    finding = _explain(run, error) if error else _killed_near_the_limit(run)
    return [Result(finding)] if finding else []


def _explain(run: Run, error: OutOfMemory) -> Finding:
    place, call = error["line"]
    lines = [line_entry(place, 1.0) | ({"call": call} if call else {})] if place else []
    at = f", at {name_line(lines[0])}" if lines else ""
    name = "GPU" if error["where"] == "device" else "host"
    message = f"The {name} ran out of memory in step {error['step']:,}, in `{error['bucket']}`{at}."
    if requested := error["sizes"].get("requested"):
        message += f" It was asked for {byte_size(requested)}."
    causes = dict(_causes(run, error))
    fix = " ".join(_FIXES[cause] for cause in causes).format(accumulation=accumulation(run.settings))
    if not causes:
        message += f" {counted(run.steps, 'step')} had fitted, and neither a leak nor a larger batch was seen."
        fix = "Look for what this step does that the earlier ones did not, or leave more room with smaller batches."
    elif "never_fitted" in causes and error["bucket"] in ("setup", "optimizer"):
        fix = "The weights and the optimizer's state do not shrink with the batch. Shard them, or train fewer of them."
    evidence = {"step": error["step"], "bucket": error["bucket"], "lines": lines, "causes": list(causes)}
    evidence |= {"where": error["where"], "shape": error.get("shape"), "usual_shape": error.get("usual_shape")}
    return Finding("out-of-memory", "error", " ".join([message, *causes.values()]), fix, evidence)


def _causes(run: Run, error: OutOfMemory) -> list[tuple[str, str]]:
    """Return the name and a sentence for each likely cause of the error."""
    causes = []
    if leak := _leak_in(run, error["where"]):
        causes.append(("leak", leak))
    shape = error.get("shape", [])
    usual = error.get("usual_shape")
    elements = math.prod(shape)
    is_largest_so_far = elements >= math.prod(error.get("largest_shape", []))
    if usual and is_largest_so_far and elements > _LARGER_BATCH * math.prod(usual):
        causes.append(("large_batch", f"This batch has the shape {shape}, and the usual one {usual}."))
    sizes = error["sizes"]
    if {"capacity", "free", "allocated", "unallocated", "requested"} <= sizes.keys():
        outside = sizes["capacity"] - sizes["free"] - sizes["allocated"] - sizes["unallocated"]
        missing = sizes["requested"] - sizes["free"]  # a cause must hold at least the bytes that were lacking
        if outside > max(_OWN_CONTEXT_BYTES, _SHARE_OF_OTHER_PROCESSES * sizes["capacity"], missing):
            causes.append(("other_process", f"{byte_size(outside)} of the GPU is held by another process or library."))
        if sizes["unallocated"] >= max(missing, _SHARE_OF_A_CAUSE * sizes["capacity"]):
            causes.append(("fragmentation", f"torch has {byte_size(sizes['unallocated'])} free, in pieces too small."))
    if error["bucket"] == "validation" and not causes:
        causes.append(
            ("validation", f"The validation's batch has the shape {shape}." if shape else "It was validating.")
        )
    if run.steps < 2 and not causes:  # the second step is the first with the optimizer's state
        causes.append(("never_fitted", "A whole step with these settings has never fitted."))
    return causes


def _leak_in(run: Run, where: str) -> str | None:
    """Return a sentence on the leak that has taken a fair part of the host's or the device's memory."""
    samples = samples_of(run.facts)
    for leak in find_leaks(run):
        sizes = [sample[leak.place] for sample in samples if leak.place in sample]
        is_same_memory = (leak.place == "device") == (where == "device")  # loader workers use the host's
        if sizes and is_same_memory:
            grown = max(sizes) - min(sizes)
            room_before = samples[-1].get(f"{where}_ceiling", 0) - min(sizes)
            if grown >= _SHARE_OF_A_CAUSE * room_before:
                holder = f" in `{leak.finding.holder}`" if leak.finding.holder else ""
                return f"A leak{holder} had taken {byte_size(grown)}: see memory-leak."
    return None


def _killed_near_the_limit(run: Run) -> Finding | None:
    """Suspect a lack of host memory if the run ended without an error, and had nearly filled it.

    A leak has gone on after the last sample, so what it may have taken since then counts as used.
    """
    samples = samples_of(run.facts)
    limit = run.facts.get("memory", {}).get("host", {}).get("limit_bytes")
    if not samples or not limit or run.ending not in (KILLED, UNKNOWN):
        return None
    latest = samples[-1]
    used = latest.get("host", 0) + latest.get("workers", 0)
    free = max(0, latest.get("host_ceiling", limit) - used)
    bytes_per_step = sum(leak.bytes_per_step for leak in find_leaks(run) if leak.place != "device")
    leaked_since_sample = bytes_per_step * _UNRECORDED_S * latest["steps"] / max(latest["seconds"], 0.01)
    if free > _NEAR_THE_LIMIT * limit + min(leaked_since_sample, used):
        return None
    opening = "The run was killed, and" if run.ending == KILLED else "If the run was killed, then"
    message = (
        f"{opening} a lack of memory is the likely reason. At its last sample it used {byte_size(used)}, and "
        f"{byte_size(free)} was free under the limit of {byte_size(limit)}."
    )
    causes = ["killed_near_limit"]
    fix = "Ask for more memory, or use fewer loader workers and smaller batches."
    if leak := _leak_in(run, "host"):
        message += f" {leak}"
        causes.insert(0, "leak")
        fix = _FIXES["leak"]
    evidence = {
        "step": run.digest.last_step + 1,
        "bucket": run.facts.get("last_seen_in"),
        "lines": [],
        "causes": causes,
        "where": "host",
    }
    return Finding("out-of-memory", "error" if run.ending == KILLED else "note", message, fix, evidence)
