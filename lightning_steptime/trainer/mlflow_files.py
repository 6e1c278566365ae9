"""MLflow's file store keeps each key as a file, so the user's ``lr`` and our ``lr/Adam`` cannot both exist.

Whichever comes second fails, and if that is the user's, so does the training. Ours give way.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname


def metrics_folder(logger: Any) -> Path | None:
    """None if the run is in a database or on a server."""
    folder = Path(url2pathname(urlparse(logger._tracking_uri).path), logger.experiment_id, logger.run_id, "metrics")
    return folder if folder.is_dir() else None


class FileKeys:
    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._names: dict[str, str] = {}

    def renamed(self, ours: dict[str, float]) -> dict[str, float]:
        """Our metrics, under names that are free."""
        for key in sorted(ours.keys() - self._names.keys()):
            file = self._file(key)
            is_taken = file.is_dir() or any(map(Path.is_file, file.parents)) or self._in_the_way_of(key)
            self._names[key] = _aside(key) if is_taken else key
        return {self._names[key]: value for key, value in ours.items()}

    def make_way(self, keys: Iterable[str]) -> None:
        """For keys that are about to be written. The points that we have logged so far move with their key."""
        for ours in {ours for key in keys if key not in self._names for ours in self._in_the_way_of(key)}:
            self._names[ours] = _aside(ours)
            with suppress(FileNotFoundError):
                self._file(_aside(ours)).parent.mkdir(exist_ok=True)
                self._file(ours).rename(self._file(_aside(ours)))
            for parent in Path(ours).parents[:-1]:
                with suppress(OSError):  # not empty yet
                    self._file(str(parent)).rmdir()

    def _in_the_way_of(self, key: str) -> list[str]:
        return [name for name in self._names.values() if name in self._names and _clash(name, key)]

    def _file(self, key: str) -> Path:
        return self._folder / (self._prefix + key)


def _clash(one: str, other: str) -> bool:
    return one.startswith(f"{other}/") or other.startswith(f"{one}/")


def _aside(key: str) -> str:
    return f"steptime-moved/{key.replace('/', '.')}"
