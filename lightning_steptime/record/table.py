"""A table of rows in one numpy array, the form in which measurements go to the loggers, the files and the report.

A row holds the measurements of one step, or of a stretch between steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_steptime.record.buckets import Row

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of one length. NaN stands where a row lacks the column."""

    names: tuple[str, ...]
    values: Floats
    """Its shape is (columns, rows)."""

    @classmethod
    def of_columns(cls, columns: Mapping[str, Sequence[float | None] | Floats]) -> "Table":
        length = len(next(iter(columns.values()), ()))
        return cls(tuple(columns), np.array(list(columns.values()), dtype=float).reshape(len(columns), length))

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """Return one table with the rows of all, in order."""
        names = tuple(dict.fromkeys(name for table in tables for name in table.names))
        places = {name: place for place, name in enumerate(names)}
        values = np.full((len(names), sum(map(len, tables))), np.nan)
        start = 0
        for table in tables:
            values[[places[name] for name in table.names], start : start + len(table)] = table.values
            start += len(table)
        return cls(names, values)

    def __len__(self) -> int:
        return int(self.values.shape[1])

    def get(self, name: str) -> Floats:
        """Return a column, which is all NaN if the table lacks it."""
        return self.values[self.names.index(name)] if name in self.names else np.full(len(self), np.nan)

    def columns(self) -> dict[str, Floats]:
        return dict(zip(self.names, self.values, strict=True))

    def row(self, index: int) -> Row:
        values = zip(self.names, self.values[:, index].tolist(), strict=True)
        return {name: value for name, value in values if value == value}  # only NaN differs from itself


EMPTY = Table((), np.empty((0, 0)))
