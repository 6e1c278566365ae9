"""Replaces functions permanently, so that `run`, `tune` and `check-lr` can change what a script does without an edit.

Unlike ``base/patches.py`` it has no undo, since the process is ours, and it can patch a module that is imported later.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

_waiting: dict[str, list[Callable[[Any], None]]] = {}  # the patches for each module whose import has not ended


class Replacement:
    """Calls ``function(original, ...)`` in place of ``original``. Like a built-in, it does not bind as a method."""

    def __init__(self, original: Function, function: Function) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original = original
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self.original.__name__  # pickled by name, like the function that it replaces


def replace_everywhere(replacements: Collection[Replacement], spared: Collection[str] = ()) -> None:
    """Replace functions in every loaded module but the ``spared``, under whatever name they were imported."""
    by_id = {id(replacement.original): replacement for replacement in replacements}
    modules = {name: module for name, module in list(sys.modules.items()) if issubclass(type(module), ModuleType)}
    for module_name in modules.keys() - spared:
        names = object.__getattribute__(modules[module_name], "__dict__")  # `vars` would load a lazy module
        for name, value in list(names.items()):
            if id(value) in by_id:
                names[name] = by_id[id(value)]
            elif module_name.startswith(("pathlib", "glob", "tempfile")) and type(value) is type:
                _replace_in_class(value, by_id)  # in some versions of Python, their classes hold functions of `os`


def _replace_in_class(owner: type, by_id: dict[int, Replacement]) -> None:
    for name, value in list(vars(owner).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if id(function) in by_id:
            setattr(owner, name, by_id[id(function)])
        elif isinstance(function, FunctionType) and function.__defaults__:
            function.__defaults__ = tuple(by_id.get(id(default), default) for default in function.__defaults__)


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call ``patch(module)`` now if the module is loaded, and otherwise as soon as it has been imported."""
    watch_import(name)
    if name in _waiting:
        _waiting[name].append(patch)
    else:
        patch(sys.modules[name])


def watch_import(name: str) -> None:
    """Watch for the named module's import, so that a ``when_imported`` during that import waits until it has ended."""
    if not sys.modules.get(name) and name not in _waiting:
        _waiting[name] = []
        sys.meta_path.insert(0, _PatchingFinder(name))


class _PatchingFinder:
    """Finds one module as Python would, and has it patched after its code has run."""

    def __init__(self, name: str) -> None:
        self._name = name

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # one of them may be ours too
        finders = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for patch in _waiting.pop(name, ()):
                    patch(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def change_arguments(kind: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Patch a class's constructor. ``change`` gets each call's arguments by name, and returns those to override."""
    constructor = kind.__init__
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def changed(*args: Any, **kwargs: Any) -> None:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # the arguments do not fit, so let the constructor raise its own error
            constructor(*args, **kwargs)
            return
        bound.arguments.update(change(dict(bound.arguments)))
        constructor(*bound.args, **bound.kwargs)

    kind.__init__ = changed
