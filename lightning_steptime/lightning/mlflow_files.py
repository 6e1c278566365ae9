"""MLflow's file store keeps each key as a file, so the user's ``lr`` and our ``lr/Adam`` cannot both exist.

Whichever comes second fails, and if that is the user's, so does the training. Ours are moved. A list in the run's
folder says which keys are ours, so that no other file is ever moved, in this fit or in one that resumes the run.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning_steptime.base import internals
from lightning_steptime.base.guard import Guard
from lightning_steptime.base.patches import Function, Patches
from lightning_steptime.lightning.namespaces import Trainer, is_a

PART = "the sharing of MLflow's files"

_OUR_KEYS = "steptime-keys.txt"
_DROPPED_BY_LIGHTNING = re.compile(r"[^a-zA-Z0-9_/. -]+")


def avoid_mlflow_key_clashes(trainer: Trainer, patches: Patches, guard: Guard) -> None:
    """Wrap the store of each MLflow logger, rather than the logger, since users also write through its client."""

    def freeing(original: Function) -> Function:
        def metric_path(experiment_id: str, run_uuid: str, metric_key: str) -> Any:
            path = original(experiment_id, run_uuid, metric_key)
            return guard.run(PART, _free_path, Path(path), Path(metric_key)) or path

        return metric_path

    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        if store := _file_store(logger):
            patches.wrap(store, internals.MLFLOW_METRIC_PATH.name, freeing)


def claim_keys(logger: Any, keys: Iterable[str]) -> None:
    """List as ours the keys that we are about to write, except those that already have a file."""
    if store := _file_store(logger):
        run = Path(store.root_directory, logger.experiment_id, logger.run_id)
        names = {_DROPPED_BY_LIGHTNING.sub("", key) for key in keys}
        with open(run / _OUR_KEYS, "a") as file:
            file.writelines(f"{name}\n" for name in sorted(names) if not (run / "metrics" / name).is_file())


def _file_store(logger: Any) -> Any:
    if not is_a(logger, "MLFlowLogger"):
        return None
    store = internals.MLFLOW_STORE.of(logger.experiment)
    return store if any(kind.__name__ == "FileStore" for kind in type(store).__mro__) else None


def _free_path(file: Path, key: Path) -> str:
    """Return where a key is to be written, after moving any files of ours that are in its way."""
    metrics = file.parents[len(key.parts) - 1]
    in_the_way = [metrics / parent for parent in key.parents if (metrics / parent).is_file()]
    if file.is_dir():
        in_the_way = [path for path in file.rglob("*") if path.is_file()]
    listing = metrics.parent / _OUR_KEYS
    if not in_the_way or not listing.exists():
        return str(file)
    ours = {metrics / name for name in listing.read_text().splitlines()}
    if file in ours:
        return str(_aside(metrics, key))
    if ours.issuperset(in_the_way):
        for path in in_the_way:
            path.rename(_aside(metrics, path.relative_to(metrics)))
        if file.is_dir():
            shutil.rmtree(file)
    return str(file)


def _aside(metrics: Path, key: Path) -> Path:
    folder = metrics / "steptime-moved"
    folder.mkdir(exist_ok=True)
    return folder / ".".join(key.parts)
