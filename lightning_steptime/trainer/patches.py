"""Wraps that can always be undone, and that a copy or a pickle of their owner does not carry along."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

Function = Callable[..., Any]


class _Wrap(functools.partial[Any]):
    __wrapped__: Function
    owned: bool  # whether the owner itself had the attribute, rather than its class

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)

    # `self.log` keeps `strategy.reduce` and refuses a later call, even in another fit, that has an unequal one.
    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, _Wrap) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def disarm(self) -> None:
        """Whoever still holds this wrap, or has wrapped it in turn, now reaches the original."""
        self.__setstate__((self.__wrapped__, (), {}, vars(self)))  # type: ignore[attr-defined]


class Patches(ExitStack):
    """Undoes its wraps, and runs its callbacks, on ``close``."""

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        wrap = _Wrap(make_wrapper(original))
        functools.update_wrapper(wrap, original, updated=())
        wrap.owned = name in vars(owner)
        setattr(owner, name, wrap)
        self.callback(_undo, owner, name, wrap)


def _undo(owner: object, name: str, wrap: _Wrap) -> None:
    wrap.disarm()
    while isinstance(top := vars(owner).get(name), _Wrap) and top.func is top.__wrapped__:
        if top.owned:
            setattr(owner, name, top.__wrapped__)
        else:
            delattr(owner, name)
