"""Lets our callbacks work with both ``pytorch_lightning`` and ``lightning.pytorch``, without importing either.

Each package's Trainer wants its own ``Callback`` class, so our base class gains each one as it is imported.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_steptime.base.guard import ignoring_errors

_NAMES = ("pytorch_lightning", "lightning.pytorch")

if TYPE_CHECKING:
    import pytorch_lightning as pl
    from pytorch_lightning import LightningModule as LightningModule

    class Trainer(pl.Trainer):
        """Either package's Trainer, with the attributes that its connectors add and its own annotations lack."""

        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        profiler: pl.profilers.Profiler
        log_every_n_steps: int
        reload_dataloaders_every_n_epochs: int
        fast_dev_run: bool | int
        val_check_batch: int | float | None

else:
    Trainer = LightningModule = Any


class _LastBase:
    """A placeholder base, since Python cannot change the bases of a class that derives straight from ``object``."""


LightningCallback: Any = type("LightningCallback", (_LastBase,), {})
"""A base class that derives from the ``Callback`` of each package that the user imports, before us or after.

We import neither: an import sets that package's log level, and takes over the logger that both packages write to.
"""


def _derive_from_imported_callbacks() -> None:
    modules = [sys.modules.get(f"{name}.callbacks.callback") for name in _NAMES]
    bases = (*(module.Callback for module in modules if module and hasattr(module, "Callback")), _LastBase)
    if set(bases) - set(LightningCallback.__bases__):
        LightningCallback.__bases__ = bases


class _ImportListener:
    """An import finder that finds nothing, but updates ``LightningCallback``'s bases as Lightning is imported.

    Python calls it for each of Lightning's modules, and many are imported after the one that defines ``Callback``.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith(_NAMES):
            _derive_from_imported_callbacks()


sys.meta_path.insert(0, _ImportListener())
_derive_from_imported_callbacks()


def import_installed_packages() -> list[ModuleType]:
    """Import each package that works here. It is for our own commands, never for the user's training."""
    packages = []
    for name in _NAMES:
        with ignoring_errors():
            packages.append(import_module(name))
    return packages or [import_module(_NAMES[0])]


def __getattr__(name: str) -> list[ModuleType]:
    """Provide ``PACKAGES`` lazily, so that only code which asks for it imports Lightning."""
    if name == "PACKAGES":
        return import_installed_packages()
    raise AttributeError(name)


def is_a(thing: object, *class_names: str) -> bool:
    """Tell whether ``thing`` is an instance of one of these classes of Lightning's, in either package."""
    return any(cls.__name__ in class_names and _is_lightnings(cls) for cls in type(thing).__mro__)


def is_users(hook: object) -> bool:
    """Tell whether a function or class was written outside Lightning."""
    return not _is_lightnings(hook)


def _is_lightnings(thing: object) -> bool:
    package = (getattr(thing, "__module__", None) or "").partition(".")[0]
    return package in ("pytorch_lightning", "lightning", "lightning_fabric")
