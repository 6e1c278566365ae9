"""Changes the arguments of every Trainer and Fabric that a script makes, for `tune`, `check-lr` and `run --set`.

Those commands run the user's script unedited, so the constructors are patched as the script imports Lightning.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_steptime.scripts.patching import change_arguments, watch_import, when_imported

Arguments = dict[str, Any]

_TRAINERS = ("pytorch_lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")
FABRICS = ("lightning_fabric.fabric", "lightning.fabric.fabric")
_ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto"}


def watch_imports() -> None:
    """Call this before the script runs, so that ``change_trainers`` works even in the middle of Lightning's import."""
    for name in (*_TRAINERS, *FABRICS):
        watch_import(name)


def change_trainers(change: Callable[[Arguments], Arguments]) -> None:
    """Update each Trainer's arguments with what ``change`` returns for them. It imports no Lightning."""
    for name in _TRAINERS:
        when_imported(name, lambda module: change_arguments(module.Trainer, change))


def change_fabrics(change: Callable[[Arguments], Arguments]) -> None:
    for name in FABRICS:
        when_imported(name, lambda module: change_arguments(module.Fabric, change))


def listed_devices(devices: Any) -> list[Any] | None:
    """Return the devices that an argument names one by one, as in ``[0, 2]`` or ``"0,2"``, and otherwise None."""
    if isinstance(devices, str):
        return [int(part) for part in devices.split(",") if part.strip()] if "," in devices else None
    return list(devices) if isinstance(devices, Sequence) else None


def on_one_device(arguments: Arguments, on_several: Callable[[], None]) -> Arguments:
    """Return the arguments that keep a job on one device, and call ``on_several`` if it would have had more."""
    from lightning_steptime.base.device import count_gpus

    devices = arguments.get("devices", "auto")
    listed = listed_devices(devices)
    stated_count = int(devices) if str(devices).isdigit() else 0  # 0 for "auto" and -1, which take all that there are
    count = len(listed) if listed is not None else stated_count
    if not count and arguments.get("accelerator") != "cpu":
        count = count_gpus()
    if max(1, count) * arguments.get("num_nodes", 1) == 1:
        return {}
    on_several()
    return _ONE_DEVICE | {"devices": listed[:1]} if listed is not None else _ONE_DEVICE


def without_callbacks_and_loggers(arguments: Arguments) -> Arguments:
    return {"callbacks": [], "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
