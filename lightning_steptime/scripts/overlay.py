"""A copy-on-write view of the file system: what is changed goes to a scratch folder, and is read back from there.

It lets `tune` and `check-lr` run a training script without changing any file of the user's.
"""

import errno
import os
import stat
from builtins import open as real_open
from contextlib import suppress
from os import chdir, chmod, getcwd, lstat, mkdir, readlink, rename, replace, rmdir, scandir, symlink, unlink
from shutil import copyfileobj, disk_usage

# `redirection.py` replaces the functions of `os`. The names imported above stay the real ones.

_MAX_SYMLINKS = 40  # in one path, as on Linux
_MAX_SHARE_OF_FREE_SPACE = 0.5  # for the copy of one file, since other programs need that disk too


class Overlay:
    """Maps each path that a script names to the place where that file really is, and never changes an original.

    A *path* is absolute and free of symbolic links, as ``resolve`` returns it. A *location* is where the file is on
    disk: the path itself for an original, or its counterpart in the scratch folder for a new or changed file.
    """

    def __init__(self, scratch: str) -> None:
        self._scratch = os.path.realpath(scratch)
        self._copies = os.path.join(self._scratch, "files")
        self._removed: set[str] = set()  # originals that the script no longer sees, with all that is in them
        self._working_folders: dict[str, str] = {}  # the path of each location that has been the working folder

    def resolve(self, name: str, follow_symlinks: bool = True) -> str:
        """Do what ``os.path.realpath`` does, but with the working folder and the symbolic links of this view."""
        path, pending = _split(name if os.path.isabs(name) else os.path.join(self.getcwd(), name))
        links = 0
        while pending:
            part = pending.pop(0)
            if part == os.pardir:
                path = os.path.dirname(path)
                continue
            path = os.path.join(path, part)
            if _is_dev_or_proc(path):
                return os.path.join(path, *pending)
            if (pending or follow_symlinks) and stat.S_ISLNK(_mode(location := self.locate(path))):
                links += 1
                if links > _MAX_SYMLINKS:
                    raise _error(errno.ELOOP, name)
                path, pending = _split(os.path.join(os.path.dirname(path), readlink(location), *pending))
        return path

    def locate(self, path: str) -> str:
        """Return the location to read from. Nothing exists there if the script has removed the file."""
        copy = self._copy_of(path)
        if self._is_removed(path):
            return copy
        mode = _mode(copy)
        # The copy of an original folder holds only the changed files, so the folder itself is read from the original.
        is_original_folder = stat.S_ISDIR(mode) and stat.S_ISDIR(_mode(path))
        return copy if mode and not is_original_folder else path

    def for_writing(self, path: str, keep_content: bool = True) -> str:
        """Return the location to write to. An original file is copied there first."""
        copy = self._copy_of(path)
        if copy == path:
            return path
        if not stat.S_ISDIR(_mode(self.locate(os.path.dirname(path)))):
            raise _error(errno.ENOENT, path)
        _make_folders(os.path.dirname(copy))
        mode = _mode(self.locate(path))
        if not mode or _mode(copy):  # a new file, or one that has been copied already
            return copy
        if stat.S_ISDIR(mode):
            _make_folders(copy)
        elif stat.S_ISLNK(mode):
            symlink(readlink(path), copy)
        elif stat.S_ISREG(mode):
            self._copy_file(path, copy, keep_content)
        else:
            raise PermissionError(errno.EACCES, "A pipe, socket or device has no throwaway copy", path)
        return copy

    def for_creating(self, path: str) -> str:
        """Return the location for a file, folder or link that must not exist yet."""
        if _mode(self.locate(path)):
            raise _error(errno.EEXIST, path)
        return self.for_writing(path)

    def entries(self, path: str) -> list[os.DirEntry[str]]:
        """Return what a folder holds: the originals that are left, and the new and changed files."""
        location = self.locate(path)
        entries = {entry.name: entry for entry in scandir(location)}
        copy = self._copy_of(path)
        if location != copy:
            entries = {name: entry for name, entry in entries.items() if entry.path not in self._removed}
            if _mode(copy):
                entries |= {entry.name: entry for entry in scandir(copy)}
        return list(entries.values())

    def remove(self, path: str, is_folder: bool) -> None:
        mode = lstat(self.locate(path)).st_mode
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.entries(path):
            raise _error(errno.ENOTEMPTY, path)
        copy = self._copy_of(path)
        if _mode(copy):
            (rmdir if is_folder else unlink)(copy)
        self._hide_original(path)

    def move(self, source: str, target: str) -> None:
        is_folder = stat.S_ISDIR(lstat(self.locate(source)).st_mode)
        if source == target:
            return
        if is_folder and stat.S_ISDIR(_mode(self.locate(target))) and self.entries(target):
            raise _error(errno.ENOTEMPTY, target)
        self._copy_tree(source)
        replace(self._copy_of(source), self.for_writing(target, keep_content=False))
        self._hide_original(source)
        self._hide_original(target)

    def chdir(self, path: str) -> None:
        chdir(self.locate(path))
        self._working_folders[getcwd()] = path

    def getcwd(self) -> str:
        location = getcwd()
        return self._working_folders.get(location, location)

    def _copy_of(self, path: str) -> str:
        """Return the path's counterpart in the scratch folder, or the path itself if it needs no redirecting."""
        if _is_dev_or_proc(path) or (path + os.sep).startswith(self._scratch + os.sep):
            return path
        drive, rest = os.path.splitdrive(path)
        return self._copies + drive.replace(":", "") + rest

    def _is_removed(self, path: str) -> bool:
        while self._removed and path != (parent := os.path.dirname(path)):
            if path in self._removed:
                return True
            path = parent
        return False

    def _hide_original(self, path: str) -> None:
        if self._copy_of(path) != path and _mode(path):
            self._removed.add(path)

    def _copy_tree(self, path: str) -> None:
        if stat.S_ISDIR(_mode(self.for_writing(path))):
            for entry in self.entries(path):
                self._copy_tree(os.path.join(path, entry.name))

    def _copy_file(self, path: str, copy: str, keep_content: bool) -> None:
        original = lstat(path)
        if keep_content and original.st_size > _MAX_SHARE_OF_FREE_SPACE * disk_usage(self._scratch).free:
            raise OSError(errno.ENOSPC, "The temporary folder has no room for a throwaway copy of this file", path)
        draft = f"{copy}.{os.urandom(4).hex()}"  # so that no other thread reads half a copy
        with real_open(draft, "wb") as target:
            if keep_content:
                with real_open(path, "rb") as source:
                    copyfileobj(source, target)
        chmod(draft, stat.S_IMODE(original.st_mode))
        rename(draft, copy)


def _is_dev_or_proc(path: str) -> bool:
    """Tell whether a path names a device or a process. /dev/shm holds ordinary files."""
    return path.startswith(("/dev/", "/proc/")) and not (path + "/").startswith("/dev/shm/")


def _split(absolute_name: str) -> tuple[str, list[str]]:
    """Return the root, and the names below it."""
    drive, rest = os.path.splitdrive(absolute_name)
    return drive + os.sep, [part for part in rest.replace("/", os.sep).split(os.sep) if part not in ("", os.curdir)]


def _mode(location: str) -> int:
    """Return a file's type and permissions, or 0 if it does not exist."""
    try:
        return lstat(location).st_mode
    except OSError:
        return 0


def _make_folders(location: str) -> None:
    if not _mode(location):
        _make_folders(os.path.dirname(location))
        with suppress(FileExistsError):  # another thread was quicker
            mkdir(location)


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
