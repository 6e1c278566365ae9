"""Lets callbacks and reports that an earlier release pickled, for example into a checkpoint, still be loaded.

A pickle names each class by its module and holds its attributes as they were, and both have changed since.
Run records need nothing here, since later releases have only added optional fields to format 1.
"""

import re
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = "lightning_steptime"

# Each module that a pickle may name and that no longer exists, with the classes that it held.
_FORMER_MODULES = {
    "timing.callback": ("StepTimeCallback",),
    "schedule.callback": ("LRScheduleCheck",),
    "faults": ("InputError", "LRScheduleError", "StepTimeWarning", "Guard"),
    "timing.options": ("Options",),
    "trainer.handoff": ("Handoff",),
}
_FORMER_CLASSES = ("Guard", "Options", "Handoff")  # these load as a _FormerObject, and the others as today's class
# A callback's pickled attributes that are dropped on loading.
_FORMER_ATTRIBUTES = ("_fit", "_fit_is_ending", "_report", "_leader", "_guard", "_ranks", "_started", "_stop")


class _FormerObject:
    """Receives the attributes of an object that the first release pickled inside its callbacks."""


class _FormerModule(ModuleType):
    """Stands in ``sys.modules`` for a module that has moved, and imports nothing until a pickle asks for a class."""

    def __getattr__(self, name: str) -> Any:
        if name not in _FORMER_MODULES[self.__name__.removeprefix(f"{_PACKAGE}.")]:
            raise AttributeError(name)
        return _FormerObject if name in _FORMER_CLASSES else getattr(import_module(_PACKAGE), name)


def register_former_modules() -> None:
    """Let ``pickle`` find the classes that have moved."""
    for name in _FORMER_MODULES:
        sys.modules.setdefault(f"{_PACKAGE}.{name}", _FormerModule(f"{_PACKAGE}.{name}"))


def keep_pickled_name(kind: type) -> None:
    """Make a class pickle under its former module's name, and make that name resolve to its present module.

    ``torch.load(weights_only=True)`` admits a class by that name, so one allow-list then opens every checkpoint.
    """
    [former] = (f"{_PACKAGE}.{module}" for module, classes in _FORMER_MODULES.items() if kind.__name__ in classes)
    sys.modules[former] = sys.modules[kind.__module__]
    kind.__module__ = former


def current_callback_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled state of either callback in today's form, in which options and results are plain data."""
    current = {name: value for name, value in state.items() if name not in _FORMER_ATTRIBUTES}
    if "_is_automatic" in current:
        current["is_automatic"] = current.pop("_is_automatic")
    if isinstance(state.get("_handoff"), _FormerObject):
        del current["_handoff"]
    if isinstance(state.get("_options"), _FormerObject):
        current["_options"] = vars(state["_options"])
    if "_report" in state:  # the first release timed only fits
        report = state["_report"]
        current["_reports"] = {"fit": report.to_dict()} if report.wall_seconds else {}
    if "_findings" in state:
        current["_findings"] = [each if isinstance(each, dict) else vars(each) for each in state["_findings"]]
    return current


def current_report_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Give an older report the ``ending`` that it lacks, from its note on an exception. An existing one is kept."""
    from lightning_steptime.record.endings import COMPLETE, ending_of  # it imports numpy, which `__init__` must not

    for note in fields.get("notes", ()):
        if match := re.fullmatch(r"The (?:fit|run) ended with (\w+)\.", note):
            return {"ending": ending_of({"ending": match[1]})} | fields
    return {"ending": COMPLETE} | fields
