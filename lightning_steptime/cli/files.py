"""Writes the files that a command is asked for."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from lightning_steptime.errors import InputError


def write_whole(path: str, pieces: Iterable[bytes]) -> None:
    """Write a file completely or not at all."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():  # a pipe or a device is not to be replaced; a folder fails here
            with target.open("wb") as file:
                file.writelines(pieces)
            return
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.writelines(pieces)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
