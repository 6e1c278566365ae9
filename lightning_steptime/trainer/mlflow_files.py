"""MLflow's file store keeps each key as a file, so the user's ``lr`` and our ``lr/Adam`` cannot both exist.

Whichever comes second fails, and if that is the user's, so does the training. Ours are moved.
"""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

from lightning_steptime import internals
from lightning_steptime.faults import Guard
from lightning_steptime.measure.patches import Function, Patches
from lightning_steptime.measure.probe import Probe
from lightning_steptime.trainer.namespaces import Trainer, is_a

PART = "the sharing of MLflow's files"

_OUR_FOLDER = re.compile(r"(.*-)?(lr|lr_expected|steptime)")  # after the logger's prefix, if it has one


def avoid_mlflow_key_clashes(trainer: Trainer, patches: Patches, guard: Guard) -> None:
    """In the store itself, since users also write through MLflow's own client."""

    def freeing(original: Function) -> Function:
        def metric_path(store: Any, experiment_id: str, run_uuid: str, metric_key: str) -> Any:
            path = original(store, experiment_id, run_uuid, metric_key)
            return guard.run(PART, _free_path, Path(path), Path(metric_key)) or path

        return metric_path

    store = sys.modules.get(internals.MLFLOW_METRIC_PATH.root)
    if store and any(is_a(logger, "MLFlowLogger") for logger in trainer.loggers):
        patches.wrap_private(internals.MLFLOW_METRIC_PATH, store, freeing)


class MLflowKeys(Probe):
    """Measures nothing: it keeps our keys from clashing with the user's for as long as a run lasts."""

    name = PART

    def on_setup(self) -> None:
        avoid_mlflow_key_clashes(self.run.trainer, self.patches, self.run.guard)


def _free_path(file: Path, key: Path) -> str:
    metrics = file.parents[len(key.parts) - 1]
    is_taken = file.is_dir() or any((metrics / parent).is_file() for parent in key.parents)
    if is_taken and _OUR_FOLDER.fullmatch(key.parts[0]):
        if len(key.parts) > 1:
            return str(_aside(metrics, key))
        for ours in filter(Path.is_file, list(file.rglob("*"))):
            ours.rename(_aside(metrics, ours.relative_to(metrics)))
        shutil.rmtree(file)
    return str(file)


def _aside(metrics: Path, key: Path) -> Path:
    folder = metrics / "steptime-moved"
    folder.mkdir(exist_ok=True)
    return folder / ".".join(key.parts)
