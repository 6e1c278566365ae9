"""Runs a script under StepTimer and torch.profiler at once, and compares their phases and the total.

Usage: plain_loops.py SCRIPT [ARGS]. Besides torch's own ranges for updates and fetches, the profiler gets one around
each training pass of a model, each backward pass and each clipping, from wraps that share no code with ours.
"""

import runpy
import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from lightning_steptime import StepTimer


def outermost(name, function):
    def wrapper(*args, **kwargs):
        is_no_training = name == "forward" and (not torch.is_grad_enabled() or next(args[0].parameters(), None) is None)
        if open_ranges or is_no_training:
            return function(*args, **kwargs)
        open_ranges.append(name)
        try:
            with torch.profiler.record_function(name):
                return function(*args, **kwargs)
        finally:
            open_ranges.pop()

    return wrapper


open_ranges = []
RANGES = {"forward": "forward", "backward": "backward", "Optimizer.": "optimizer", "enumerate(DataLoader)": "loading"}

if __name__ == "__main__":
    torch.nn.Module.__call__ = outermost("forward", torch.nn.Module.__call__)
    torch.Tensor.backward = outermost("backward", torch.Tensor.backward)
    torch.nn.utils.clip_grad_norm_ = outermost("Optimizer.clip", torch.nn.utils.clip_grad_norm_)
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        began = time.perf_counter()
        with StepTimer(dirpath=None) as timer:
            runpy.run_path(sys.argv[0], run_name="__main__")
            stopwatch = time.perf_counter() - began
    theirs, ended = Counter(), Counter()
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        phase = next((phase for prefix, phase in RANGES.items() if event.name().startswith(prefix)), None)
        if phase and event.start_ns() >= ended[phase]:  # a wrapper's step has the optimizer's own inside it
            theirs[phase] += event.duration_ns() / 1e9
            ended[phase] = event.end_ns()
    report = timer.report()
    ours = Counter(report.seconds)
    ours["loading"] = (
        ours["data"] + ours["loader_start"] + sum(report.validation.get(name, 0) for name in ("data", "loader_start"))
    )
    for phase, seconds in theirs.items():
        print(f"{phase}: {ours[phase]:.3f} s against {seconds:.3f} s, {ours[phase] / seconds - 1:+.1%}")
    print(f"total: {report.wall_seconds:.3f} s against {stopwatch:.3f} s by the stopwatch")
