"""How the record names the time after a trace has ended."""

from lightning_steptime.record.lines import Line

NOT_TRACED = Line("", "(not traced)", False)
"""Time of which nothing is known. It is kept so that the traced part is not taken for the whole."""

AND_AFTER = "(and after)"
"""The ``call`` of a line whose time includes all the later lines of its function."""
