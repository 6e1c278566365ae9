"""Replaces functions permanently, so that `run`, `tune` and `check-lr` can change what a script does without an edit.

The process is ours, so unlike ``base/patches.py`` this has no undo. It has three tools:

- ``replace_everywhere`` replaces a function under all its names. Setting ``os.remove`` alone would miss a module that
  has already run ``from os import remove``.
- ``when_imported`` patches a module once the script has imported it, so that we need not import it ourselves.
- ``change_arguments`` overrides arguments of a class's constructor, such as a Trainer's ``devices``.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

# The patches to apply, by module name. A name is a key from `watch_import` until that module's import has ended.
_waiting: dict[str, list[Callable[[Any], None]]] = {}


class Replacement:
    """A stand-in for ``original`` that calls ``function(original, *args, **kwargs)``.

    It is an object and not a function, because a class may hold a built-in such as ``os.unlink`` as an attribute.
    A built-in is not given ``self`` when it is called through an instance, and a Python function in its place would be.
    """

    def __init__(self, original: Function, function: Function) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original = original
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self.original.__name__  # pickled by name, like the function that it replaces


def replace_everywhere(replacements: Collection[Replacement], spared: Collection[str] = ()) -> None:
    """Replace functions in the globals of every loaded module, under whatever name they were imported.

    ``spared`` names the modules that must keep the originals. A module that is imported later gets the replacement
    from the function's home module, which is patched like any other.
    """
    # By id, since a module's globals may be unhashable, or have an `__eq__` of their own.
    by_id = {id(replacement.original): replacement for replacement in replacements}
    # `sys.modules` may hold any object. `isinstance` could read its `__class__`, and so load a lazy module.
    modules = {name: module for name, module in list(sys.modules.items()) if issubclass(type(module), ModuleType)}
    for module_name in modules.keys() - spared:
        names = object.__getattribute__(modules[module_name], "__dict__")  # `vars` would load a lazy module
        for name, value in list(names.items()):
            if id(value) in by_id:
                names[name] = by_id[id(value)]
            elif module_name.startswith(("pathlib", "glob", "tempfile")) and type(value) is type:
                _replace_in_class(value, by_id)  # in some versions of Python, their classes hold functions of `os`


def _replace_in_class(owner: type, by_id: dict[int, Replacement]) -> None:
    """Replace the functions that a class holds as attributes, as static methods, or as its methods' defaults."""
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
    """Start to watch for a module's import, unless it has been imported already.

    Python puts a module into ``sys.modules`` before it runs the module's code. So a ``when_imported`` in the middle of
    that import would take the half-run module for a loaded one. Calling this before the import prevents that.
    For example, importing Lightning imports torch, and a patch that waits for torch goes on to patch the Trainer.
    """
    if not sys.modules.get(name) and name not in _waiting:
        _waiting[name] = []
        sys.meta_path.insert(0, _PatchingFinder(name))


class _PatchingFinder:
    """An import hook that has one module patched as soon as its code has run.

    It lets the other finders find the module, and only adds a step to the loader that they return.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        # Ask only the finders after this one. An earlier one may be a hook like this, and the two would ask each other
        # without end.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                is_wanted = module.__name__ == name  # the modules of a zip file share one loader
                execute(module)
                if is_wanted:
                    for patch in _waiting.pop(name, ()):
                        patch(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def change_arguments(kind: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Patch the constructor of the class ``kind``, so that ``change`` can override its arguments.

    ``change`` gets the arguments that a call has passed, by name and without the defaults. If it returns
    ``{"devices": 1}``, then ``Trainer(devices=8, max_epochs=3)`` runs as ``Trainer(devices=1, max_epochs=3)``.
    """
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
