"""Reads objects and classes without running a property, a ``__getattr__`` or a metaclass's method.

The search for a leak looks at the user's objects, and running their code could change the training. Hence the odd
spellings: ``type.__dict__["__mro__"].__get__(kind)`` is ``kind.__mro__``, read so that no metaclass can step in.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from lightning_steptime.base.guard import ignoring_errors

_MAX_ATTRIBUTES = 2000


def bases_of(kind: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(kind)  # type: ignore[no-any-return]


def namespace_of(kind: type) -> dict[str, Any]:
    return type.__dict__["__dict__"].__get__(kind)  # type: ignore[no-any-return]


def class_name(kind: type) -> str:
    return str(type.__dict__["__name__"].__get__(kind))


def named_by_class(things: Iterable[object]) -> list[tuple[str, object]]:
    return [(class_name(type(thing)), thing) for thing in things if thing is not None]


def module_name(kind: type) -> str:
    name = namespace_of(kind).get("__module__")
    return name if type(name) is str else "builtins"


def attributes(thing: object) -> Iterator[tuple[str, object]]:
    """Yield what an object's dictionary and slots hold."""
    has_read_dictionary = False
    for kind in bases_of(type(thing))[:-1]:  # all but `object`
        namespace = namespace_of(kind)
        descriptor = namespace.get("__dict__")
        if not has_read_dictionary and type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            has_read_dictionary = True
            yield from entries(descriptor.__get__(thing))  # type: ignore[union-attr]
        for name, slot in list(namespace.items()) if "__slots__" in namespace else ():
            if type(slot) is MemberDescriptorType:
                with ignoring_errors(AttributeError):
                    yield name, slot.__get__(thing)


def entries(dictionary: dict[Any, Any]) -> list[tuple[str, object]]:
    return [entry for entry in list(islice(dict.items(dictionary), _MAX_ATTRIBUTES)) if type(entry[0]) is str]
