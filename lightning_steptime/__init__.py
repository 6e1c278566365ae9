"""Times each phase of a PyTorch training step, says why it is slow, and checks the LR schedule."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_steptime.record.migration import register_former_modules

if TYPE_CHECKING:
    from lightning_steptime.errors import InputError, LRScheduleError, StepTimeWarning
    from lightning_steptime.findings import Finding
    from lightning_steptime.lightning.lr_check.callback import LRScheduleCheck
    from lightning_steptime.lightning.step_time_callback import StepTimeCallback
    from lightning_steptime.loop.step_timer import StepTimer
    from lightning_steptime.measure.sections import section
    from lightning_steptime.report.loading import load_report
    from lightning_steptime.report.model import Report
    from lightning_steptime.report.runs import load_reports
    from lightning_steptime.report.steps import load_steps

__version__ = "0.3.0"

__all__ = [
    "Finding",
    "InputError",
    "LRScheduleCheck",
    "LRScheduleError",
    "Report",
    "StepTimeCallback",
    "StepTimeWarning",
    "StepTimer",
    "__version__",
    "load_report",
    "load_reports",
    "load_steps",
    "section",
]

# Each public name's module. It is imported on first use, so that reading a saved run imports no torch or Lightning.
_MODULES = {
    "Finding": "findings",
    "InputError": "errors",
    "LRScheduleCheck": "lightning.lr_check.callback",
    "LRScheduleError": "errors",
    "Report": "report.model",
    "StepTimeCallback": "lightning.step_time_callback",
    "StepTimeWarning": "errors",
    "StepTimer": "loop.step_timer",
    "load_report": "report.loading",
    "load_reports": "report.runs",
    "load_steps": "report.steps",
    "section": "measure.sections",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


register_former_modules()  # so that pickles which name a module that has since moved still load
