"""Finds the LR series in a log: TensorBoard events, a CSV file, or Hugging Face's trainer_state.json.

`audit-lr` judges a past run by them, without needing its script.
"""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_steptime.errors import InputError
from lightning_steptime.schedule.audit.csv_logs import LoggedSeries, read_csv

MAX_BYTES = 2 * 10**9

_LR = re.compile(r"(?<![a-z])(lrs?|learning[ _-]?rate)(?![a-z])", re.IGNORECASE)
_NOT_LR = re.compile(r"lr_expected|momentum|weight_decay|__(min|max)$|^steptime/", re.IGNORECASE)
_MAX_SCALAR_EVENT_BYTES = 1 << 20
_MAX_JSON_BYTES = 200 * 10**6  # it is parsed whole
_TRAINER_STATE = "trainer_state.json"
_FLOAT_DTYPES = (1, 2)  # TensorFlow's DT_FLOAT and DT_DOUBLE


def read_lrs(location: str, tag: str | None) -> LoggedSeries:
    """Return the log's one LR series, or the one named ``tag``. Raise ``InputError`` if there is none or several."""

    def wanted(name: str) -> bool:
        if tag is not None:
            return tag.casefold() in (name.casefold(), name.partition(" - ")[2].casefold())  # W&B prefixes the run
        return bool(_LR.search(name)) and not _NOT_LR.search(name)

    try:
        files = _files(Path(location))
        size = sum(file.stat().st_size for file in files)
        if size > MAX_BYTES:
            raise InputError(f"{location} has {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB.")
        if "tfevents" in files[0].name:
            found = _read_events(files, wanted)
        elif files[0].suffix.lower() == ".json":
            found = _read_trainer_state(files[0], wanted)
        else:
            found = read_csv(files[0], wanted)
    except OSError as error:
        raise InputError(f"{location} cannot be read: {error.strerror}.") from error
    candidates = [series for series in found if series.points]
    if len(candidates) > 1 and any(series.points != candidates[0].points for series in candidates):
        raise InputError(f"{location} has several LR series. Choose one with --tag: {_listed(candidates)}.")
    if not candidates:
        what = "LR series" if tag is None else f"values for {tag!r}"
        raise InputError(f"{location} has no {what}." + (f" Choose one with --tag: {_listed(found)}." if found else ""))
    return candidates[0]


def _files(path: Path) -> list[Path]:
    """Return the files of the one run at this path, or raise ``InputError`` if it holds none or several.

    A run is a folder of event files or, if there are none, one CSV file. In order of preference: events in this very
    folder, the only TensorBoard run below it, Hugging Face's trainer state, and the only CSV file.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_file():
        return [path]
    runs: dict[Path, list[Path]] = defaultdict(list)
    for pattern in ("*tfevents*", "metrics.csv", "*.csv"):
        for file in sorted(path.rglob(pattern), key=_with_numbers_in_order):
            if file.is_file() and file.parent.name != "steptime-charts":
                run = file.parent if "tfevents" in pattern else file
                runs[run].append(file)
        if runs:
            break
    states = [*path.glob(_TRAINER_STATE), *path.glob(f"checkpoint-*/{_TRAINER_STATE}")]
    has_one_tensorboard_run = len(runs) == 1 and "tfevents" in pattern  # the pattern that found the runs
    if states and path not in runs and not has_one_tensorboard_run:
        return [max(states, key=lambda state: state.stat().st_size)]  # the latest has the whole history
    if not runs:
        raise InputError(f"{path} holds no TensorBoard events, no CSV file and no {_TRAINER_STATE}.")
    if path not in runs and len(runs) > 1:
        raise InputError(f"{path} holds {len(runs)} runs. Name one: {', '.join(map(str, list(runs)[:8]))}.")
    return runs.get(path) or next(iter(runs.values()))


def _with_numbers_in_order(path: Path) -> str:
    """Return a key by which event file 10 comes after event file 9 of the same second."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), str(path))


def _read_trainer_state(path: Path, wanted: Callable[[str], bool]) -> list[LoggedSeries]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit for JSON, {_MAX_JSON_BYTES / 1e6:.0f} MB.")
    try:
        state = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    history = state.get("log_history") if isinstance(state, dict) else state
    if not isinstance(history, list):
        raise InputError(f"{path} has no `log_history`, so it is not the {_TRAINER_STATE} of Hugging Face's Trainer.")
    planned = state.get("max_steps") if isinstance(state, dict) else None
    found: dict[str, LoggedSeries] = {}
    for entry in history:
        step = entry.get("step") if isinstance(entry, dict) else None
        if type(step) is not int or not 0 <= step < 10**12:
            continue
        for name, value in entry.items():
            if name != "step" and type(value) in (int, float):
                series = found.setdefault(name, LoggedSeries(name))
                series.total_steps = planned if type(planned) is int and planned > 0 else None
                if wanted(name):
                    series.points[entry["step"]] = float(value)
    return list(found.values())


def _read_events(files: list[Path], wanted: Callable[[str], bool]) -> list[LoggedSeries]:
    from tensorboard.util.tensor_util import make_ndarray

    found: dict[str, LoggedSeries] = {}
    chosen: set[str] = set()
    flaws: list[str] = []
    for file in files:  # by name, which is by time: after a restart the later value of a step counts
        for event in _events(file, flaws):
            for value in event.summary.value:
                is_simple = value.HasField("simple_value")  # otherwise a scalar is a float tensor with no dimensions
                if not is_simple and (value.tensor.dtype not in _FLOAT_DTYPES or value.tensor.tensor_shape.dim):
                    continue
                if value.tag not in found:
                    found[value.tag] = LoggedSeries(value.tag, remarks=flaws)
                    if wanted(value.tag):
                        chosen.add(value.tag)
                if value.tag in chosen:
                    found[value.tag].points[event.step] = (
                        value.simple_value if is_simple else float(make_ndarray(value.tensor))
                    )
    if not found:
        raise InputError(f"{files[0]} holds no scalars{', or is no TensorBoard event file' if flaws else ''}.")
    return list(found.values())


def _events(file: Path, flaws: list[str]) -> Iterator[Any]:
    """Yield a file's events, and add to ``flaws`` if it is damaged.

    TensorBoard's own loader does not tell a cut-off file from a whole one, and is slowed by checksums in pure Python.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size = file.stat().st_size
    with file.open("rb") as stream:
        # A TFRecord has 8 bytes of length, 4 of checksum, the event, and 4 more of checksum. No checksum is verified.
        while header := stream.read(12):
            length = struct.unpack("<Q", header[:8])[0] if len(header) == 12 else 0
            try:
                if not 0 < length <= size - stream.tell() - 4:
                    raise DecodeError
                if length > _MAX_SCALAR_EVENT_BYTES:  # such as an image: skip it and its 4 bytes of checksum
                    stream.seek(length + 4, 1)
                else:
                    yield Event.FromString(stream.read(length + 4)[:-4])
            except DecodeError:
                flaws.append(f"{file.name} is truncated or damaged; it was read as far as it goes")
                return


def _listed(found: list[LoggedSeries]) -> str:
    names = ", ".join(series.name for series in found[:12])
    return f"{names} and {len(found) - 12} more" if len(found) > 12 else names
