"""Finds records under a folder or URL. A record is the files that one timed run has written, one for each rank."""

import os
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import fsspec

from lightning_steptime.errors import InputError
from lightning_steptime.record.buckets import STAGES
from lightning_steptime.record.files import FOLDER, FileName
from lightning_steptime.record.reader import RankFile, Record


class _Key(NamedTuple):
    """Identifies a run. ``number`` counts the runs in a folder, and ``run`` is a name such as "fit3-9f2c01ab"."""

    folder: str
    number: int
    run: str
    stage: str


_Runs = dict[_Key, dict[int, RankFile]]  # each run's files by rank


def find_record(location: str | os.PathLike[str], stage: str | None = None) -> Record:
    """Return the newest run of a stage under a folder, or the run that a file belongs to.

    Without a stage it is the newest fit, or else the newest run of any stage.
    """
    runs = _runs_at(os.fspath(location), stage)
    chosen = sorted(key for key in runs if key.stage == (stage or "fit")) or sorted(runs)
    # Within a folder, the newest run has the highest number. Start times, which must be read from the files, decide
    # between folders, and within a folder whose numbers repeat because records were copied into it.
    numbers = Counter((key.folder, key.number) for key in runs)
    with_repeats = {folder for (folder, _), count in numbers.items() if count > 1}
    # Keep the last run of each folder (``chosen`` is sorted), but every run of a folder with repeats.
    latest = {key if key.folder in with_repeats else key.folder: key for key in chosen}
    runs_found = Counter(key.stage for key in chosen)
    candidates = [_record(runs[key], key.stage, runs_found[key.stage]) for key in latest.values()]
    return max(candidates, key=lambda record: record.lead.started())


def find_records(location: str | os.PathLike[str], stage: str | None = None) -> list[Record]:
    """Return every run under a folder, however deep, in the order of their paths."""
    runs = _runs_at(os.fspath(location), stage)
    return [_record(runs[key], key.stage, runs_found=1) for key in sorted(runs) if stage in (None, key.stage)]


def find_fits(location: str | os.PathLike[str]) -> list[tuple[float, Record]]:
    """Return every fit under a folder, or beside a file, with the time at which it started."""
    filesystem, path = fsspec.core.url_to_fs(os.fspath(location))
    runs = _runs_under(filesystem, path if filesystem.isdir(path) else path.rpartition("/")[0])
    fits = [ranks for key, ranks in runs.items() if key.stage == "fit"]
    records = [_record(ranks, "fit", len(fits)) for ranks in fits]
    return [(record.lead.started(), record) for record in records]


def ranks_beside(file: RankFile) -> dict[int, RankFile]:
    """Return the files of all ranks that now exist for the same run as this file."""
    name = FileName.parse(file.paths[0])
    runs = _run_of(file.filesystem, file.paths[0], name) if name else {}
    return next(iter(runs.values()), {})


def _runs_at(location: str, stage: str | None) -> _Runs:
    """Return the runs under a folder, or that of a file. Raise InputError unless one of them is of the stage."""
    if stage not in (None, *STAGES):
        raise InputError(f"{stage!r} is not a stage. Allowed: {', '.join(STAGES)}.")
    try:
        filesystem, path = fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        raise InputError(f"{location} cannot be opened: {error}") from error
    if not location or not filesystem.exists(path):
        raise InputError(f"{location!r} does not exist.")
    if filesystem.isdir(path):
        if not (runs := _runs_under(filesystem, path)):
            raise InputError(f"{location} holds no run record (steptime/fit*-rank*.jsonl.gz).")
    elif name := FileName.parse(path):
        runs = _run_of(filesystem, path, name)
    else:  # renamed, perhaps, on its way to a colleague
        file = RankFile(filesystem, [path])
        file.started()  # reads the facts, which name the stage
        runs = {_Key(folder="", number=0, run="", stage=str(file.facts.get("stage", "fit"))): {0: file}}
    stages = dict.fromkeys(key.stage for key in runs)
    if stage and stage not in stages:
        raise InputError(f"{location} holds no record of {stage}, only of {' and '.join(stages)}.")
    return runs


def _run_of(filesystem: Any, path: str, name: FileName) -> _Runs:
    siblings = filesystem.ls(path.rpartition("/")[0], detail=False)
    return {key: ranks for key, ranks in _group(filesystem, siblings).items() if key.run == name.run}


def _record(ranks: dict[int, RankFile], stage: str, runs_found: int) -> Record:
    return Record(ranks[min(ranks)].paths[0], ranks, stage, runs_found)


def _runs_under(filesystem: Any, folder: str) -> _Runs:
    runs = _group(filesystem, filesystem.find(folder))
    # ``find`` does not follow links, so look inside the records' subfolder directly in case it is one.
    return runs or _group(filesystem, filesystem.find(f"{folder}/{FOLDER}", maxdepth=1))


def _group(filesystem: Any, paths: list[str]) -> _Runs:
    """Sort the paths that are records' files by run and by rank."""
    runs: _Runs = defaultdict(dict)
    for name, path in sorted((name, path) for path in paths if (name := FileName.parse(path))):
        key = _Key(path.rpartition("/")[0], name.number, name.run, name.stage)
        file = runs[key].setdefault(name.rank, RankFile(filesystem))
        # A remote file is in numbered parts, and nothing after a missing part can be decoded.
        if name.part == len(file.paths) or not file.paths:
            file.paths.append(path)
    return runs
