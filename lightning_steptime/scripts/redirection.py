"""Keeps a script from changing the user's files, by sending this process's file operations through an ``Overlay``.

`tune` and `check-lr` run the user's training script only to look at it, so it must not overwrite a checkpoint or a log.
``pathlib``, ``shutil``, ``tempfile``, NumPy and most other libraries end in ``open`` and the functions of ``os``, which
are replaced here. Native code opens files itself, so it is reached only if it is listed in ``_NATIVE_FUNCTIONS``.

The overlay is a copy-on-write view. When the script writes /runs/last.ckpt, the data goes to
<scratch>/files/runs/last.ckpt, and later reads of /runs/last.ckpt come from there. The first name is the file's *path*,
and the second is its *location*. Most replacements resolve their argument to a path, ask the overlay for the location,
and call the original function on that. The overlay has three ways to give a location:

- ``locate`` is for reading. It gives the copy if there is one, and otherwise the user's file.
- ``for_writing`` gives the copy, and first makes the copy if need be.
- ``for_creating`` does the same, but raises FileExistsError if the script can already see a file at that path.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from lightning_steptime.scripts.overlay import Overlay
from lightning_steptime.scripts.patching import Function, Replacement, replace_everywhere, when_imported

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# With either flag, `os.open` fails on a symbolic link, and does not go on to the link's target.
_NO_FOLLOW_FLAGS = getattr(os, "O_NOFOLLOW", 0) | os.O_EXCL

# For each module: the function, what it does with the file, and the position and name of that argument.
# To "update" a file needs a copy of its content, and to "overwrite" it does not.
_NATIVE_FUNCTIONS = {
    "torch": [
        ("save", "overwrite", 1, "f"),
        ("load", "read", 0, "f"),
        ("jit.save", "overwrite", 1, "f"),
        ("jit.load", "read", 0, "f"),
    ],
    "safetensors": [("serialize_file", "overwrite", 1, "filename"), ("safe_open", "read", 0, "filename")],
    # These keep their own reference to the real `open`.
    "numpy": [
        ("savetxt", "overwrite", 0, "fname"),
        ("loadtxt", "read", 0, "fname"),
        ("genfromtxt", "read", 0, "fname"),
    ],
    "sqlite3": [("connect", "update", 0, "database")],
    "tokenizers": [("Tokenizer.from_file", "read", 0, "path")],
}
# Python's own import system, and the overlay, work on the real files.
_SPARED_MODULES = ("posix", "nt", Overlay.__module__)


def redirect_files(overlay: Overlay) -> None:
    """Make all later file operations of this process, and of its forks, act on the overlay. It cannot be undone."""
    files = _FileFunctions(overlay)
    # By its name in `os`, what to call in place of each function.
    functions: dict[str, Function] = {
        "open": files.open_descriptor,
        "listdir": files.listdir,
        "scandir": files.scandir,
        "chdir": files.chdir,
        "getcwd": lambda original: overlay.getcwd(),  # the real working folder may be in the scratch folder
        "link": files.link,
        "symlink": files.symlink,
        "fchmod": lambda original, fd, mode: os.chmod(fd, mode),
        "fchown": lambda original, fd, uid, gid: os.chown(fd, uid, gid),
        "rmdir": partial(files.remove, True),
    }
    functions |= dict.fromkeys(("remove", "unlink"), partial(files.remove, False))
    functions |= dict.fromkeys(("rename", "replace"), files.move)
    # These take one path, as their first argument. They differ only in which location they need, and in whether they
    # act on a symbolic link's target by default.
    for names, locate, follows_symlinks in (
        (("stat", "access", "statvfs", "getxattr", "listxattr"), overlay.locate, True),
        (("lstat", "readlink"), overlay.locate, False),
        (("truncate", "utime", "chmod", "chown", "chflags", "setxattr", "removexattr"), overlay.for_writing, True),
        (("lchmod", "lchown"), overlay.for_writing, False),
        (("mkdir", "mkfifo", "mknod"), overlay.for_creating, False),
    ):
        functions |= dict.fromkeys(names, partial(files.call_at, locate, follows_symlinks))
    # A `Replacement(original, function)` is a callable that calls `function(original, ...)`.
    replacements = [Replacement(getattr(os, name), functions[name]) for name in functions if hasattr(os, name)]
    # `shutil` and others look functions up in these sets, so each replacement must be wherever its original is.
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([each for each in replacements if each.original in supported])
    # This rebinds the names in all loaded modules, so it also reaches an earlier `from os import stat`.
    replace_everywhere([*replacements, Replacement(open, _open)], _SPARED_MODULES)
    for module in _NATIVE_FUNCTIONS:
        when_imported(module, files.redirect_native_functions)
    # Hugging Face's hub then downloads in Python, and not with its native client.
    when_imported("huggingface_hub.constants", lambda constants: setattr(constants, "HF_HUB_DISABLE_XET", True))


def _open(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Replace the built-in ``open``, which by itself would go straight to the system and not through ``os.open``.

    Giving it an ``opener``, rather than another path, lets the file object keep the name that the script gave. An
    opener of the script's own is left in place.
    """
    position_of_opener = 7
    if len(args) <= position_of_opener and not kwargs.get("opener"):
        kwargs["opener"] = lambda name, flags: os.open(name, flags, 0o666)
    return original(*args, **kwargs)


class _FileFunctions:
    """The replacements for the functions of ``os``, and for the native functions.

    Each takes any arguments that ``partial`` has bound, then the original function, then the script's arguments.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        # The path of each descriptor that was opened, since `shutil.rmtree` names files relative to a folder's.
        # Closing is not watched. An entry is overwritten when `os.open` returns its number again.
        self._open_paths: dict[int, str] = {}
        self._is_read_only: dict[int, bool] = {}  # by descriptor; such a one may point at the user's own file

    def _path(self, name: Any, dir_fd: int | None = None, follow_symlinks: bool = True) -> str:
        """Return the absolute path, as the script sees it, for a file's name or descriptor."""
        if isinstance(name, int):
            if name not in self._open_paths:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            return self._open_paths[name]
        name = os.fsdecode(name)
        if not name:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        folder = "" if dir_fd is None else self._path(dir_fd)
        return self._overlay.resolve(os.path.join(folder, name), follow_symlinks)

    def call_at(
        self, locate: Callable[[str], str], follows: bool, original: Function, /, path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a function whose first argument is a path, with the real location that ``locate`` gives for it."""
        if isinstance(path, int):
            # A descriptor was redirected when it was opened. But `chmod` and the like also take a read-only one.
            needs_a_copy = locate == self._overlay.for_writing and self._is_read_only.get(path)
            return original(locate(self._path(path)) if needs_a_copy else path, *args, **kwargs)
        resolved = self._path(path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", follows))
        try:
            location = locate(resolved)
            return original(os.fsencode(location) if isinstance(path, bytes) else location, *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(path)  # the script's own name for the file, in place of the location
            raise

    def open_descriptor(
        self, original: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        """Replace ``os.open``. The flags say whether the file is to be read, written or newly created."""
        follows = not flags & _NO_FOLLOW_FLAGS
        resolved = self._path(path, dir_fd, follows)
        locate: Callable[[str], str] = self._overlay.locate
        if flags & os.O_CREAT and flags & os.O_EXCL:
            locate = self._overlay.for_creating
        elif flags & _WRITING_FLAGS:
            locate = partial(self._overlay.for_writing, keep_content=not flags & os.O_TRUNC)
        try:
            descriptor: int = original(locate(resolved), flags, mode)
        except OSError as error:
            error.filename = os.fspath(path)
            raise
        self._open_paths[descriptor] = resolved
        self._is_read_only[descriptor] = not flags & _WRITING_FLAGS
        return descriptor

    def scandir(self, original: Function, path: Any = None) -> "_Listing":
        """List a folder as the script sees it: the user's files that it has not removed, and those it has written."""
        path = os.curdir if path is None else path
        folder = self._path(path)
        prefix = "" if isinstance(path, int) else os.fspath(path)  # what each entry's `path` begins with
        return _Listing(iter([_Entry(entry, folder, prefix) for entry in self._overlay.entries(folder)]))

    def listdir(self, original: Function, path: Any = None) -> list[Any]:
        return [entry.name for entry in self.scandir(original, path)]

    def chdir(self, original: Function, path: Any) -> None:
        self._overlay.chdir(self._path(path))

    def remove(self, is_folder: bool, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._path(path, dir_fd, follow_symlinks=False), is_folder)

    def move(
        self, original: Function, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source = self._path(src, src_dir_fd, follow_symlinks=False)
        target = self._path(dst, dst_dir_fd, follow_symlinks=False)
        self._overlay.move(source, target)

    def link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        source = self._path(src, options.get("src_dir_fd"), options.get("follow_symlinks", True))
        target = self._path(dst, options.get("dst_dir_fd"), follow_symlinks=False)
        # Link to a copy of the source. Writing through a hard link to the user's file would change that file.
        original(self._overlay.for_writing(source), self._overlay.for_creating(target))

    def symlink(
        self, original: Function, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        # `src` is stored as the script gave it, since the overlay follows symbolic links itself in `resolve`.
        link = self._path(dst, dir_fd, follow_symlinks=False)
        original(src, self._overlay.for_creating(link), target_is_directory)

    def redirect_native_functions(self, module: Any) -> None:
        """Replace the functions that ``_NATIVE_FUNCTIONS`` lists for a module that has been imported."""
        replacements = []
        for name, use, position, keyword in _NATIVE_FUNCTIONS[module.__name__]:
            *owners, attribute = name.split(".")  # "jit.save" is the attribute "save" of `module.jit`
            owner = reduce(lambda outer, inner: getattr(outer, inner, None), owners, module)
            if hasattr(owner, attribute):  # the module may be a namesake, such as a folder of saved tokenizers
                redirected = partial(self._call_native, use, position, keyword)
                replacement = Replacement(getattr(owner, attribute), redirected)
                setattr(owner, attribute, replacement)
                replacements.append(replacement)
        replace_everywhere(replacements)

    def _call_native(
        self, use: str, position: int, keyword: str, original: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a native function with its file argument redirected, whether that came by position or by keyword."""
        arguments = list(args)
        if position < len(arguments):
            arguments[position] = self._native_location(arguments[position], use)
        elif keyword in kwargs:
            kwargs[keyword] = self._native_location(kwargs[keyword], use)
        return original(*arguments, **kwargs)

    def _native_location(self, file: Any, use: str) -> Any:
        """Return the real location for a file argument. File objects, URLs and in-memory databases pass unchanged."""
        if not isinstance(file, str | bytes | os.PathLike) or file in ("", ":memory:"):
            return file
        name = os.fsdecode(file)
        if name.startswith("file:"):  # SQLite's URI, such as "file:runs.db?mode=ro"
            name, mark, query = name.removeprefix("file:").partition("?")
            return f"file:{self._native_location(name, 'read' if 'mode=ro' in query else use)}{mark}{query}"
        if "://" in name:
            return file
        if use == "read":
            return self._overlay.locate(self._path(name))
        return self._overlay.for_writing(self._path(name), keep_content=use == "update")


class _Entry:
    """An ``os.DirEntry`` with the path that the script expects, wherever the file really is.

    The real entry would follow a symbolic link on the real disk, where the target may be missing or out of date. So
    whatever follows a link goes through ``os.stat``, which is redirected.
    """

    def __init__(self, entry: os.DirEntry[str], folder: str, prefix: Any) -> None:
        self._entry = entry
        self._folder = folder
        self.name = os.fsencode(entry.name) if isinstance(prefix, bytes) else entry.name
        self.path = os.path.join(prefix, self.name)
        self.is_symlink = entry.is_symlink
        self.inode = entry.inode

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(os.path.join(self._folder, self._entry.name), follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return self._links_to(stat.S_ISDIR)
        return self._entry.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return self._links_to(stat.S_ISREG)
        return self._entry.is_file(follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _links_to(self, has_type: Callable[[int], bool]) -> bool:
        try:
            return has_type(self.stat().st_mode)
        except OSError:
            return False


class _Listing:
    """What ``os.scandir`` returns: an iterator that is also a context manager."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
