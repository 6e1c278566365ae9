"""Turns our keys into keys that MLflow accepts, and that leave every name of the user's free.

MLflow refuses a whole point for one bad key. Its file store keeps each key as a file, so ``lr`` and ``lr/Adam`` cannot
both exist there, and whichever comes second fails.
"""

import re
import zlib
from collections.abc import Iterable
from urllib.parse import urlparse

_OUR_FOLDER = "steptime/"
_MAX_KEY_LENGTH = 250  # MLflow's limit
# Lightning drops these characters with a warning.
_BAD_CHARACTERS = re.compile(r"[^a-zA-Z0-9_/. -]+")
# A part of a path must not be empty, or end in a dot or a space.
_BAD_ENDINGS = re.compile(r"[/. ]+(?=/|$)")
# A server may have a file store behind it, and does not say so.
_SCHEMES_WITH_FILES = ("", "file", "http", "https")


def may_use_files(tracking_uri: str) -> bool:
    """Tell whether the store at this URI may keep each key as a file."""
    if tracking_uri == "databricks":
        return False
    scheme = urlparse(tracking_uri).scheme
    return scheme in _SCHEMES_WITH_FILES or len(scheme) == 1  # one letter is a drive on Windows


class MLflowKeys:
    """Names our metrics in one MLflow run."""

    def __init__(self, prefix: str, uses_files: bool, existing_keys: Iterable[str]) -> None:
        """``prefix`` is what the logger will put before each key. The run's ``existing_keys`` have it already."""
        self._max_length = _MAX_KEY_LENGTH - len(prefix)
        self._uses_files = uses_files
        self._taken = {key.removeprefix(prefix) for key in existing_keys}
        self._names: dict[str, str] = {}

    def name_of(self, key: str) -> str:
        if key not in self._names:
            self._names[key] = self._new_name(key)
            self._taken.add(self._names[key])
        return self._names[key]

    def _new_name(self, key: str) -> str:
        if not self._uses_files:
            return self._valid(key)
        path = key.removeprefix(_OUR_FOLDER)
        name = self._valid(_OUR_FOLDER + path)
        # When an optimizer gains a second group, `lr/Adam` is a file, and `lr/Adam/pg2` would need it as a folder.
        if any(name.startswith(f"{other}/") or other.startswith(f"{name}/") for other in self._taken):
            return self._valid(_OUR_FOLDER + path.replace("/", "."))
        return name

    def _valid(self, key: str) -> str:
        """Return the key if MLflow accepts it. Otherwise it is mended, and a checksum keeps it apart from others."""
        name = _BAD_ENDINGS.sub("", _BAD_CHARACTERS.sub("_", key))
        if name == key and len(name) <= self._max_length:
            return key
        checksum = f"-{zlib.crc32(key.encode(errors='backslashreplace')):08x}"
        return name[: self._max_length - len(checksum)] + checksum
