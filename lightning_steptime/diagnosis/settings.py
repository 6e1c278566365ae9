"""Finds what is wrong with a run's set-up, whatever its timings are."""

from lightning_steptime.diagnosis.accounting import Result, Run
from lightning_steptime.diagnosis.advice import in_users_terms
from lightning_steptime.findings import Finding


def anomaly_mode(run: Run) -> list[Result]:
    """Find autograd's anomaly detection, which is meant for debugging and is easily left on."""
    if not run.facts.get("detect_anomaly"):
        return []
    message = (
        "Autograd's anomaly detection is on. It records a traceback for every operation and checks every "
        "gradient, which makes forward and backward slower."
    )
    call = "the call to torch.autograd.set_detect_anomaly"
    what = in_users_terms(run.settings, lightning=f"detect_anomaly=True, or {call},", plain=call)
    return [Result(Finding("anomaly-mode", "warning", message, f"Remove {what} once the bug is found."))]


def frozen_global_step(run: Run) -> list[Result]:
    """Find optimizers that are stepped without Lightning's wrapper, so that Lightning counts no update."""
    if not run.facts.get("frozen_global_step"):
        return []
    effects = []
    if run.settings.get("max_steps", -1) > 0:
        effects.append(f"max_steps={run.settings['max_steps']} never stops the run")
    if run.settings.get("checkpointing"):
        effects.append("ModelCheckpoint saves nothing")
    message = f"The optimizers are stepped raw, so global_step has not moved in {run.steps:,} steps"
    if effects:
        message += f": {', and '.join(effects)}."
    else:
        message += ". max_steps and ModelCheckpoint would never fire."
    fix = "Step the optimizers that self.optimizers() gives, without use_pl_optimizer=False."
    return [Result(Finding("frozen-global-step", "warning" if effects else "note", message, fix))]


def clock_jump(run: Run) -> list[Result]:
    """Find a change of the wall clock, which spoils the durations that users take with ``time.time``."""
    if not (seconds := run.facts.get("clock_jump")):
        return []
    message = (
        f"The wall clock was stepped by {seconds:+,.2f} s during the run. These durations come from a monotonic "
        "clock and are unaffected; any that come from time.time() are wrong there."
    )
    fix = "Time your own code with time.perf_counter() or section()."
    return [Result(Finding("clock-jump", "note", message, fix, {"seconds": seconds}))]
