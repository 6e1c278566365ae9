"""Monkey-patches functions and methods so that we can time them, without lasting effects on the user's program.

The user's code may copy or pickle a patched object, compile a patched function, or put its own patch around ours.
A ``Patches`` object offers two kinds of patch that allow for this, and undoes both when it is closed:

- ``wrap`` replaces a function by any wrapper. A copy or a pickle of the patched object gets the original back.
  ``preceded_by`` and ``followed_by`` make the two most common wrappers.
- ``observe`` only tells an observer of each call, and does not change the graphs that ``torch.compile`` builds.

Patches are not always undone in reverse order. Say that runs A and B have patched ``f``, which gives ``B(A(f))``, and
that A ends first. A's wrapper cannot be taken out, since B's holds it. So it is disarmed: from then on it only calls
``f``. When B ends, both wrappers are removed. Beneath another library's wrapper, a disarmed one stays permanently.

Two smaller tools are here too. ``never_compiled`` and ``passed_through`` hide any function of ours from the compiler,
and ``patch_permanently`` is for commands that own their process and so need no undo.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType, SimpleNamespace
from typing import Any

import torch

from lightning_steptime.base.internals import DYNAMO_SKIP_CODE, FRAME_CALLBACK, Private

Function = Callable[..., Any]
AfterCall = Callable[[], object] | None
Observer = Callable[..., AfterCall]
"""Is given a call's arguments before the call. It may return a function to run after the call, even a failed one."""


class WithResult(functools.partial[object]):
    """An observer's after-call function that is also given the call's result, or None if the call has raised."""


def never_compiled(function: Function) -> Function:
    """Keep our code out of the graph of a compiled function of the user's that calls it."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def passed_through(function: Function) -> Function:
    """Keep a wrapper out of the user's graph, and let the compiler still compile what the wrapper calls."""
    return torch.compiler.disable(function, recursive=False)  # type: ignore[no-any-return]


def _finish(after: Function, result: object) -> object:
    """Call the function that an observer has returned, with the result if it has asked for that."""
    return after(result) if type(after) is WithResult else after()


class _Observation:
    """The link from a wrapper to its observer, which is cut to disarm the wrapper.

    The wrapper calls the observer only while this object has ``parts``. Undoing the patch deletes that attribute.
    A copy or a pickle lacks it too, so a patched class that is pickled by value leaves the observer behind.
    """

    def __init__(self, observer: Observer) -> None:
        # The observer must be hidden from the compiler while a compiled function is running, but hiding it makes each
        # call slower. So there is a plain and a hidden pair of functions, and the wrapper chooses at each call.
        # torch's `frame_callback()` is None unless a compiled function is running. Older torch lacks that function,
        # and `object` stands in: `object()` is never None, so there the wrapper always takes the hidden pair.
        frame_callback = getattr(FRAME_CALLBACK.owner(torch), FRAME_CALLBACK.name, object)
        # A single attribute, so that a call in another thread sees all of these or none while the patch is undone.
        self.parts = (frame_callback, (observer, _finish), (never_compiled(observer), never_compiled(_finish)))

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, ()


def observed(original: Function, observer: Observer) -> Function:
    """Return a wrapper that tells the observer of each call, and that leaves ``torch.compile`` the same graphs.

    Unlike ``Patches.observe``, this installs the wrapper nowhere, and has no undo.
    """
    return _with_observation(original, _Observation(observer))


def _with_observation(original: Function, observation: _Observation) -> Function:
    """Build the wrapper, which can be called in three situations.

    - The compiler is tracing it into a graph. It goes straight to the original, and the observer misses the call.
    - A compiled function calls it as plain Python, after a graph break. It calls the observer hidden from the compiler,
      which can still compile what the original calls.
    - No compiled function is running. It calls the observer directly.
    """

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        parts = None if torch.compiler.is_dynamo_compiling() else getattr(observation, "parts", None)
        if parts is None:  # it is being traced, or has been disarmed
            return original(*args, **kwargs)
        frame_callback, directly, outside_the_compiler = parts
        before, finish = directly if frame_callback() is None else outside_the_compiler
        after = before(*args, **kwargs)
        if after is None:
            return original(*args, **kwargs)
        result = None
        try:
            result = original(*args, **kwargs)
        finally:
            finish(after, result)
        return result

    # Have the compiler skip the wrapper's own frame, but not the functions that it calls.
    DYNAMO_SKIP_CODE.get()(wrapper.__code__)  # type: ignore[attr-defined]
    return wrapper


def followed_by(after: Function, *arguments: Any) -> Callable[[Function], Function]:
    """Return a wrapper for ``Patches.wrap`` that calls ``after`` each time the function has returned."""

    def following(function: Function) -> Function:
        def both(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            after(*arguments)
            return result

        return both

    return following


def preceded_by(before: Function, *arguments: Any) -> Callable[[Function], Function]:
    """Return a wrapper for ``Patches.wrap`` that calls ``before`` ahead of each call of the function."""

    def preceding(function: Function) -> Function:
        def both(*args: Any, **kwargs: Any) -> Any:
            before(*arguments)
            return function(*args, **kwargs)

        return both

    return preceding


def patch_permanently(owner: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """Wrap a function with no undo, in a process that will not train. Keep its signature, which LightningCLI reads."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(make_wrapper(original)))


class _Wrap(functools.partial[Any]):
    """The callable that ``Patches.wrap`` puts in place of a function or a method.

    It is a ``partial`` without arguments, whose ``func`` is the wrapper, or the original once it is disarmed.
    Unlike a plain function, it can define how it is copied and pickled, which is as the original.
    """

    __wrapped__: Function  # the original
    owner: object  # the patched object, class or module
    attribute: str  # the patched name
    owned: bool  # whether the original was in the owner's own `__dict__`, and not inherited from a class

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """Bind like a plain function, so that a wrap on a class is given the instance."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.owned or isinstance(self.owner, type):
            return operator.getitem, ([self.__wrapped__], 0)  # loads as `[original][0]`, with no code of ours
        # The original is a method of the instance's class, and the copy needs that method bound to the copy.
        # This is loaded before the copy's `__dict__` is restored, so `getattr` finds the class's unwrapped method.
        return getattr, (self.owner, self.attribute)

    def disarm(self) -> None:
        """Send whoever still holds this wrap, or has wrapped it in turn, straight to the original."""
        # A partial's `func` is read-only, except through its state: (func, args, keywords, __dict__).
        self.__setstate__((self.__wrapped__, (), {}, vars(self)))  # type: ignore[attr-defined]


class _ExceptInSubclasses:
    """A wrapped method of a C++ class, which subclasses do not inherit.

    C++ would take an inherited wrapper for a Python subclass's override, and the two would call each other endlessly.
    """

    def __init__(self, owner: type, wrapper: Any) -> None:
        self._owner = owner
        self._wrapper = wrapper
        DYNAMO_SKIP_CODE.get()(_ExceptInSubclasses.__get__.__code__)  # the compiler must skip this frame of ours too

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        """Bind the wrapper if the lookup is on the patched class itself, and the original if it is on a subclass."""
        return (self._wrapper if kind is self._owner else self._wrapper.__wrapped__).__get__(instance, kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)


class Patches(ExitStack):
    """A set of wraps and clean-up callbacks. ``close`` undoes the wraps and runs the callbacks."""

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """Replace the owner's function by ``make_wrapper(original)`` until ``close``."""
        original = getattr(owner, name)
        if isinstance(owner, type):  # take the raw descriptor: a native method that `getattr` gave no longer binds
            original = vars(owner).get(name, original)
        wrap = _Wrap(make_wrapper(original))
        functools.update_wrapper(wrap, original, updated=())  # sets `__wrapped__`, and copies no `__dict__`
        wrap.owner = owner
        wrap.attribute = name
        wrap.owned = name in vars(owner)
        # The undo is registered first, so that no patch is left behind if a signal handler raises between these lines.
        self.callback(_undo, owner, name, wrap)
        _set(owner, name, wrap)

    def wrap_private(self, private: Private, root: object, make_wrapper: Callable[[Function], Function]) -> None:
        """Wrap a private function of another library. ``private`` has its name and the path to it from ``root``."""
        self.wrap(private.owner(root), private.name, make_wrapper)

    def observe_private(self, private: Private, observer: Observer) -> None:
        """Observe a private function of another library. ``private`` also names the module to start from."""
        self.observe(private.owner(private.module()), private.name, observer)

    def observe(self, owner: object, name: str, observer: Observer) -> None:
        """Put an ``observed`` wrapper in place of a function that the owner itself holds, such as a class's method.

        Use it for whatever is process-wide, since the user's compiled code may call that. Never use it on a function
        that ``torch.compile`` knows by its identity, such as ``torch.distributed.all_reduce``: the compiler would not
        recognise the wrapper as that function.
        """
        original = vars(owner)[name]
        observation = _Observation(observer)
        wrapper: Any = _with_observation(original, observation)
        if isinstance(owner, type) and not inspect.isfunction(original):  # a method that is written in C++
            wrapper = _ExceptInSubclasses(owner, wrapper)

        def undo() -> None:
            vars(observation).clear()  # disarms the wrapper, which others may keep or have wrapped in turn
            wrapper.undone = (wrapper, original)  # marks the wrapper as removable, and says what to put back
            # Runs may end in any order, so remove every undone wrapper that is now the outermost.
            while undone := getattr(outermost := vars(owner).get(name), "undone", None):
                undone_wrapper, its_original = undone
                if undone_wrapper is not outermost:  # a live wrapper, to which `functools.wraps` has copied `undone`
                    break
                _set(owner, name, its_original)

        self.callback(undo)
        _set(owner, name, wrapper)


def _undo(owner: object, name: str, wrap: _Wrap) -> None:
    """Disarm the wrap, and remove all disarmed wraps that no other wrapper has been put around."""
    wrap.disarm()
    while isinstance(top := vars(owner).get(name), _Wrap) and top.func is top.__wrapped__:  # it is disarmed
        if top.owned:
            _set(owner, name, top.__wrapped__)
        elif isinstance(owner, type):  # the original was inherited, so deleting the wrap uncovers it
            delattr(owner, name)
        else:
            del vars(owner)[name]


def _set(owner: object, name: str, value: object) -> None:
    """Set an attribute without the object's own ``__setattr__``, which may remember it, as a Mock's does."""
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value
