"""Represents a stack of function calls, and encodes it as the key under which its time is recorded."""

from typing import NamedTuple

# These methods only pass their input on to parts that the user has put together, such as transforms or layers.
_COMPOSING = ("__call__", "forward", "__getitem__", "__getitems__", "__iter__", "__next__")


class Call(NamedTuple):
    """One function in a stack. ``location`` is "path:line", where it is defined."""

    location: str
    name: str
    is_users: bool

    @property
    def method(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_composing(self) -> bool:
        return self.method in _COMPOSING


Stack = tuple[Call, ...]
"""The outermost call comes first. The empty stack has the time outside any function that is worth naming."""


def stack_key(part: str, stack: Stack) -> str:
    """Return the name of a stack's column. ``part`` is a bucket (a phase), a hook, or a bucket of validation."""
    calls = (f"{'user' if call.is_users else 'library'} {call.location} {call.name}" for call in stack)
    return "\t".join([part, *calls])


def parse_stack(key: str) -> tuple[str, Stack]:
    part, *texts = key.split("\t")
    calls = []
    for text in texts:
        owner, _, place = text.partition(" ")
        location, _, name = place.rpartition(" ")
        calls.append(Call(location, name, owner == "user"))
    return part, tuple(calls)


def without_small(times: dict[Stack, int], least_share: float) -> dict[Stack, int]:
    """Move the time of each stack below ``least_share`` of the total to its caller, so that few are left to store."""
    least = least_share * sum(times.values())
    kept = dict(times)
    for depth in range(max(map(len, kept), default=0), 0, -1):
        for stack in [stack for stack, time in kept.items() if len(stack) == depth and time < least]:
            kept[stack[:-1]] = kept.get(stack[:-1], 0) + kept.pop(stack)
    return kept
