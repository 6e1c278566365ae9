"""Identifies one of the user's source lines, and encodes it as the key under which its time is recorded."""

from typing import NamedTuple


class Line(NamedTuple):
    """A source line. ``place`` is "path:line function", and ``call`` the library function that it called, if known."""

    place: str
    call: str
    is_tensor_work: bool

    def key(self, part: str) -> str:
        """Return the key for this line's time in ``part``: a bucket (a phase), a hook, or a bucket of validation."""
        return f"{part}\t{'tensor' if self.is_tensor_work else 'python'}\t{self.call}\t{self.place}"

    @classmethod
    def parse(cls, key: str) -> tuple[str, "Line"]:
        part, kind, call, place = [*key.split("\t", 3), "", "", ""][:4]
        return part, cls(place, call, kind == "tensor")


NO_LINE = Line("", "", False)
"""For time outside the user's code."""

NOT_TRACED = Line("", "(not traced)", False)
"""For the time after a trace has ended. It is kept so that the traced part is not taken for the whole."""

AND_AFTER = "(and after)"
"""The ``call`` of a line whose time includes all the later lines of its function."""
