"""Appends our rows to a CSVLogger's ``metrics.csv``, so that a write which fails leaves the user's rows whole.

The logger's own ``save`` empties the file and writes it anew whenever a row has a new key.
"""

import csv
import os
import shutil
from collections.abc import Iterable
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


def append_row(writer: Any, row: dict[str, float]) -> None:
    """Append a row to the file of ``CSVLogger.experiment``. The user's unsaved rows stay where they are."""
    add_columns(writer, row)
    filesystem, path = url_to_fs(writer.metrics_file_path)
    size = os.path.getsize(path) if isinstance(filesystem, LocalFileSystem) else None
    try:
        with filesystem.open(path, "a", newline="") as file:
            csv.DictWriter(file, writer.metrics_keys).writerow(row)
    except BaseException:
        if size is not None:  # the user's next row would continue our unfinished line
            os.truncate(path, size)
        raise


def add_columns(writer: Any, keys: Iterable[str]) -> None:
    """Give the file a column for each key. A wider copy takes its place only once that copy is complete."""
    filesystem, path = url_to_fs(writer.metrics_file_path)
    columns = sorted({*writer.metrics_keys, *keys})  # the order in which the logger writes its own rows
    exists = filesystem.isfile(path)
    if exists and len(columns) == len(writer.metrics_keys):
        return
    is_local = isinstance(filesystem, LocalFileSystem)
    if is_local:
        path = os.path.realpath(path)  # a link stays a link
    copy = f"{path}.steptime-tmp"
    try:
        with filesystem.open(copy, "w", newline="") as target:
            rows = csv.DictWriter(target, columns)
            rows.writeheader()
            if exists:
                with filesystem.open(path, "r", newline="") as source:
                    rows.writerows(csv.DictReader(source))
        if is_local and exists:
            shutil.copymode(path, copy)
        replace = os.replace if is_local else filesystem.mv
        replace(copy, path)
        writer.metrics_keys[:] = columns
    finally:
        if filesystem.exists(copy):
            filesystem.rm_file(copy)
