"""Shows what `tune` has found, as text and as JSON.

A trial is some settings, timed in short runs of the script; the baseline is the script unchanged. A limit is a trial
that shows the most that could be gained, such as with free data.
"""

import shlex
from statistics import fmean
from typing import Any

from lightning_steptime.formatting import byte_size, duration, printable, wrap
from lightning_steptime.scripts.running import Script
from lightning_steptime.tuning.edits import edits
from lightning_steptime.tuning.results import Gain, Trial, Tuning
from lightning_steptime.tuning.settings import RANDOM_ORDER, ROUNDING, SPEED, as_text, effect_of
from lightning_steptime.tuning.trial import FREE_DATA, NO_CALLBACKS

_NAME_WIDTH = 28
_SHORT_EFFECTS = {SPEED: "only speed", RANDOM_ORDER: "random order", ROUNDING: "rounding"}
_LIMITS = {FREE_DATA: "With free data (one batch repeated)", NO_CALLBACKS: "With no callbacks and loggers"}
_MAX_REASON = 300
_CLEARLY_LESS = 0.95


def as_dict(tuning: Tuning) -> dict[str, Any]:
    first = tuning.baseline.runs[0]
    best = tuning.best or Trial({}, {}, tuning.baseline.runs, Gain(1.0, 1.0, 1.0))
    limits: dict[str, Any] = {name: _trial_dict(trial) for name, trial in tuning.limits.items()}
    return {
        "format": 1,
        "baseline": {**_measured(tuning.baseline), "planned_steps": tuning.planned_steps, "shares": first.shares},
        "trials": [_trial_dict(trial) for trial in (*tuning.trials, *tuning.batch_sizes)],
        "limits": limits | _flops(tuning),
        "best": {
            **_trial_dict(best),
            "whole_script_speedup": _whole_script_speedup(tuning),
            "edits": edits(best.settings, first),
        },
        "notes": _notes(tuning),
    }


def _trial_dict(trial: Trial) -> dict[str, Any]:
    return {
        "settings": trial.settings,
        "speedup": trial.gain.speedup if trial.gain else None,
        "interval": [trial.gain.low, trial.gain.high] if trial.gain else None,
        "changes": effect_of(trial.settings),
        "reason": trial.reason or None,
        "break_even_steps": trial.break_even_steps,
        **_measured(trial),
    }


def _measured(trial: Trial) -> dict[str, Any]:
    if not trial.runs:
        return {"runs": 0, "step_ms": None, "samples_per_s": None, "peak_memory_bytes": None}
    seconds = _step_seconds(trial)
    samples = trial.runs[0].samples_per_step
    return {
        "runs": len(trial.runs),
        "step_ms": seconds * 1e3,
        "samples_per_s": samples / seconds if samples else None,
        "peak_memory_bytes": trial.runs[-1].peak_memory_bytes,
    }


def _step_seconds(trial: Trial) -> float:
    return fmean(run.step_seconds for run in trial.runs)


def _whole_script_speedup(tuning: Tuning) -> float | None:
    """Return the speed-up with the time before the training, which no setting shortens. It needs the run's length."""
    if not (tuning.planned_steps and tuning.best and tuning.best.gain):
        return None
    training = tuning.planned_steps * _step_seconds(tuning.baseline)
    return (tuning.startup_seconds + training) / (tuning.startup_seconds + training / tuning.best.gain.speedup)


def _flops(tuning: Tuning) -> dict[str, float | None]:
    """Return the model's FLOPs, and their rate in the script as it is."""
    flops = tuning.flops_per_step or None
    rate = flops / _step_seconds(tuning.baseline) if flops else None
    peak = tuning.baseline.runs[0].peak_flops
    return {
        "flops_per_step": flops,
        "flops_per_s": rate,
        "mfu": rate / peak if rate and peak and rate <= peak else None,
    }


def _notes(tuning: Tuning) -> list[str]:
    first = tuning.baseline.runs[0]
    notes = list(tuning.notes)
    if first.has_several_devices:
        notes.append("The job is for several devices, and was tried on one. Its ranks will share cores and storage.")
    if not first.has_whole_epochs and first.num_workers:
        notes.append(
            "No trial had a whole epoch, so the time between epochs, such as validation, is not in the figures."
        )
    return notes


def summary(tuning: Tuning, script: Script) -> str:
    blocks = ["\n".join(_table(tuning)), "\n".join(_verdict(tuning, script))]
    blocks.append("\n".join(map(wrap, _limit_lines(tuning))))
    blocks.append("\n".join(_batch_sizes(tuning)))
    blocks.append("\n".join(map(wrap, _notes(tuning))))
    return "\n\n".join(filter(None, blocks))


def _times(value: float) -> str:
    return f"{value:.2f}" if value < 2 else f"{value:.1f}"


def _interval(gain: Gain) -> str:
    return f"({_times(gain.low)} to {_times(gain.high)})"


def _row(name: str, *cells: str) -> str:
    """Return a row of the table. A long name gets a line of its own."""
    name = name.ljust(_NAME_WIDTH) if len(name) <= _NAME_WIDTH else f"{name}\n{'':{_NAME_WIDTH}}"
    first, second, third = (*cells, "", "")[:3]
    return f"{name}{first:>9}  {second:<23}{third}".rstrip()


def _reason(trial: Trial) -> list[str]:
    reason = trial.reason if len(trial.reason) <= _MAX_REASON else trial.reason[:_MAX_REASON] + "..."
    return [wrap(f"not taken: {reason}", "    ")] if reason else []


def _table(tuning: Tuning) -> list[str]:
    lines = [_row("", "a step", "speed-up", "changes"), _row("as it is", duration(_step_seconds(tuning.baseline)))]
    for trial in tuning.trials:
        name = ("+ " if trial.settings != trial.added else "") + as_text(trial.added)
        step = duration(_step_seconds(trial)) if trial.runs else "-"
        speedup = f"{_times(trial.gain.speedup)} {_interval(trial.gain)}" if trial.gain else "-"
        lines += [_row(name, step, speedup, _SHORT_EFFECTS[effect_of(trial.added)]), *_reason(trial)]
    if any(trial.settings != trial.added for trial in tuning.trials):
        lines.append("A row with + also has changes from rows above it.")
    return lines


def _verdict(tuning: Tuning, script: Script) -> list[str]:
    best = tuning.best
    if best is None or best.gain is None:
        return [f"No change is recommended: none was {'confirmed to be faster' if tuning.trials else 'tried'}."]
    over = f", over its {tuning.planned_steps:,} steps" if tuning.planned_steps else ""
    together = f"Together: {_times(best.gain.speedup)} times as fast {_interval(best.gain)}{over}."
    if (whole := _whole_script_speedup(tuning)) and whole < _CLEARLY_LESS * best.gain.speedup:
        together += (
            f" With the {duration(tuning.startup_seconds)} before its first step, that is {_times(whole)} times."
        )
    lines = [wrap(f"{together} Change these lines:")]
    for edit in edits(best.settings, tuning.baseline.runs[0]):
        lines.append(wrap(": ".join(filter(None, edit.values())), "  "))
    effects = f"That changes {effect_of(best.settings)}."
    if best.settings.get("persistent_workers"):
        effects += " Persistent workers do not see what the script changes in its data set between epochs."
    words = ["-m", script.name] if script.is_module else [script.name]
    words += [word for name, value in best.settings.items() for word in ("--set", f"{name}={value}")]
    words += ["--", *script.arguments] if script.arguments else []
    return [
        *lines,
        wrap(f"{effects} To run with it and without an edit:"),
        printable(f"  lightning-steptime run {shlex.join(words)}"),
    ]


def _limit_lines(tuning: Tuning) -> list[str]:
    lines = []
    for name, trial in tuning.limits.items():
        if trial.gain:
            lines.append(f"{_LIMITS[name]} it would be {_times(trial.gain.speedup)} times {_interval(trial.gain)}.")
        else:
            lines.append(f"{_LIMITS[name]} there is no result: {trial.reason[:_MAX_REASON].rstrip('.')}.")
    flops = _flops(tuning)
    if flops["flops_per_step"] and flops["flops_per_s"]:
        mfu = f", an MFU of {flops['mfu']:.1%}" if flops["mfu"] else ""
        per_step = _flop_count(flops["flops_per_step"])
        lines.append(
            f"A step has {per_step}. As it is, the script does {_flop_count(flops['flops_per_s'])} a second{mfu}."
        )
    return lines


def _flop_count(flops: float) -> str:
    return byte_size(flops).removesuffix("B") + "FLOPs"


def _batch_sizes(tuning: Tuning) -> list[str]:
    if not tuning.batch_sizes:
        return []
    lines = [
        "A larger batch changes the training itself, and may need another LR:",
        _row("", "samples/s", "peak memory"),
    ]
    size_now = tuning.baseline.runs[0].batch_size
    rows = [(f"batch_size={size_now} (as now)", tuning.best or tuning.baseline)]
    for name, trial in rows + [(as_text(trial.added), trial) for trial in tuning.batch_sizes]:
        measured = _measured(trial)
        rate = f"{measured['samples_per_s']:,.0f}" if measured["samples_per_s"] else "-"
        memory = byte_size(measured["peak_memory_bytes"]) if measured["peak_memory_bytes"] else "-"
        lines += [_row(name, rate, memory), *_reason(trial)]
    return lines
