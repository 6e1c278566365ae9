"""Keeps a script that is only being checked or tuned from starting a run in a tracker such as W&B or MLflow."""

import os
from pathlib import Path
from typing import Any

from lightning_steptime.scripts.patching import Function, Replacement, replace_everywhere, when_imported


def disable_trackers(scratch: Path) -> None:
    """Switch the trackers off, or have them write to ``scratch``, for the rest of this process."""
    mlflow_uri = (scratch / "mlruns").as_uri()
    os.environ.update(
        WANDB_MODE="disabled",
        COMET_MODE="offline",
        COMET_START_ONLINE="0",
        NEPTUNE_MODE="debug",
        CLEARML_OFFLINE_MODE="1",
        MLFLOW_TRACKING_URI=mlflow_uri,
        MLFLOW_ALLOW_FILE_STORE="true",
    )
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # the empty store has neither
        os.environ.pop(name, None)

    # What a script passes to these two functions would override the environment.
    def init_disabled(init: Function, /, *args: Any, **kwargs: Any) -> Any:
        return init(*args, **kwargs | {"mode": "disabled"})

    def patch_wandb(wandb: Any) -> None:
        if hasattr(wandb, "init"):  # and not a folder of logs with that name
            replace_everywhere([Replacement(wandb.init, init_disabled)])

    def patch_mlflow(mlflow: Any) -> None:
        if hasattr(mlflow, "set_tracking_uri"):
            mlflow.set_tracking_uri(mlflow_uri)
            replace_everywhere([Replacement(mlflow.set_tracking_uri, lambda original, uri: None)])

    when_imported("wandb", patch_wandb)
    when_imported("mlflow", patch_mlflow)
