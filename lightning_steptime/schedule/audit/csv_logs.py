"""Reads logged LRs for ``audit-lr`` from CSV files: Lightning's, TensorBoard's and W&B's.

A spreadsheet may have saved the file since, so the encoding, the delimiter and the number format are all detected. The
digits of the values are noted too, so that an LR which was only rounded is not reported as wrong.
"""

import codecs
import csv
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from itertools import islice
from pathlib import Path
from typing import TextIO

from lightning_steptime.errors import InputError

_STEP_COLUMNS = (
    "trainer/global_step",
    "train/global_step",
    "global_step",
    "step",
    "_step",
    "steps",
    "iteration",
    "iter",
    "epoch",  # only if there is none of the others
)
_HEADER_WITHIN_LINES = 50
_MAX_LINE = 1 << 20
_NO_VALUE = ("", "na", "n/a", "#n/a", "null", "none", "-")
_NOT_FINITE = re.compile(r"nan|[+-]?inf(inity)?", re.IGNORECASE | re.ASCII)
# A number with thousands separators, such as 12,500 or 12.500.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'’\s]\d{3})+")  # noqa: RUF001


@dataclass
class LoggedSeries:
    """Holds one LR curve, as it was read from a log."""

    name: str
    points: dict[int, float] = field(default_factory=dict)  # the LR by step
    remarks: list[str] = field(default_factory=list)
    """Problems with the file that the user should hear of, such as that it is truncated."""
    digits: int = 7
    """Significant digits: float32's, unless the text has fewer."""
    last_place: float = 0.0  # the finest decimal place written, such as 1e-5; 0 if not known
    counts_rows: bool = False
    """Whether the steps count logging calls rather than updates, as W&B's own `Step` does."""
    counts_epochs: bool = False
    total_steps: int | None = None
    """The run's planned length, if the log says."""


def read_csv(path: Path, wanted: Callable[[str], bool]) -> list[LoggedSeries]:
    """Return a series for each column but the step's. Only the ``wanted`` ones have their points read."""
    with path.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace", newline="") as file:
        lines = _lines(file, path)
        try:
            header_line, delimiter, header = _find_header(lines, path)
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            return _read_rows(path, rows, header, header_line, wanted)
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(_MAX_LINE):
        if len(line) == _MAX_LINE or "\0" in line:
            raise InputError(f"{path} is neither a CSV file nor a TensorBoard event file.")
        yield line


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    """Return the header's line number, the delimiter and the header's cells."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), start=1):
        for delimiter in ",;\t|":
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            filled = [cell for cell in cells if cell]
            if len(filled) > 1 and _step_column(cells) is not None:
                return number, delimiter, cells
    raise InputError(f"{path} has no header with a `step` or `epoch` column in its first {_HEADER_WITHIN_LINES} lines.")


def _step_column(header: list[str]) -> int | None:
    names = [cell.casefold().replace(" ", "_") for cell in header]
    return next((names.index(name) for name in _STEP_COLUMNS if name in names), None)


def _read_rows(
    path: Path, rows: Iterator[list[str]], header: list[str], header_line: int, wanted: Callable[[str], bool]
) -> list[LoggedSeries]:
    step_column = _step_column(header) or 0
    found = {column: LoggedSeries(name) for column, name in enumerate(header) if name and column != step_column}
    chosen = [column for column in found if wanted(header[column])]
    if not chosen and "wall_time" in (name.casefold().replace(" ", "_") for name in header):  # TensorBoard's export
        chosen = [column for column in found if header[column].casefold() == "value"]
    cells: dict[int, list[tuple[int, str, str]]] = {column: [] for column in chosen}
    for line, row in enumerate(rows, start=header_line + 1):
        row = [cell.strip() for cell in row]
        if any(row[len(header) :]):
            raise InputError(f"{path}, line {line}: more cells than the header has. Are decimal commas unquoted?")
        repeats_the_header = row[: len(header)] == header
        if len(row) > step_column and row[step_column] and not repeats_the_header:
            for column in chosen:
                if column < len(row):
                    cells[column].append((line, row[step_column], row[column]))
    for column in chosen:
        found[column].counts_epochs = header[step_column].casefold() == "epoch"
        _fill(found[column], _with_a_value(cells[column]), path)
        is_from_wandb = " - " in header[column]  # its export names a column "run - metric"
        found[column].counts_rows = is_from_wandb and header[step_column].casefold() in ("step", "_step")
    return list(found.values())


def _with_a_value(cells: list[tuple[int, str, str]]) -> list[tuple[int, str, str]]:
    """Leave out the cells of rows that logged no LR.

    Some programs write "NaN" in those. It is a logged value only if the column has marked them in another way before.
    """
    values = [value.casefold() for _, _, value in cells]
    first_mark = next((value for value in values if value in (*_NO_VALUE, "nan")), "")
    no_value = {*_NO_VALUE, first_mark}
    return [cell for cell, value in zip(cells, values, strict=True) if value not in no_value]


def _fill(series: LoggedSeries, cells: list[tuple[int, str, str]], path: Path) -> None:
    """Parse cells of (line number, step, value) into the series, and note how many digits the values have."""
    steps = [step for _, step, _ in cells]
    # Steps such as 1.000 and 2.000 could be 1 and 2, or 1000 and 2000.
    if steps and all(re.fullmatch(r"\d{1,3}[.,]000", step) for step in steps) and not steps[0].startswith("0"):
        raise InputError(
            f"{path}, line {cells[0][0]}: step {steps[0]} may or may not have a thousands separator. Remove it."
        )
    # In a step such as 0.000 or 1500.000 the separator can only be a decimal one, so it is that in all steps.
    has_decimals = any(re.fullmatch(r"(0|\d{4,})[.,]000", step) for step in steps)
    # Few digits may be rounding, or just round numbers: assume at least this many.
    digits = 2 if all("e" in value.casefold() for _, _, value in cells) else 3
    last_place = math.inf
    for line, step, value in cells:
        is_grouped = _GROUPED.fullmatch(step) and not has_decimals
        update = _number(re.sub(r"\D", "", step) if is_grouped else step)
        lr = Decimal(value) if _NOT_FINITE.fullmatch(value) else _number(value)
        if update is None or update < 0 or update != update.to_integral_value() or update > 10**12:
            wanted = "a whole epoch" if series.counts_epochs else "a step number"
            raise InputError(f"{path}, line {line}: {step[:40]!r} is not {wanted}.")
        if lr is None:
            raise InputError(f"{path}, line {line}: {value[:40]!r} in column {series.name!r} is not a number.")
        if not (series.counts_epochs and int(update) in series.points):  # an epoch's first row stands for it
            series.points[int(update)] = float(lr)
        digits = max(digits, len(lr.as_tuple().digits))
        if lr.is_finite() and lr:
            last_place = min(last_place, 10.0 ** int(lr.as_tuple().exponent))
    series.digits = min(digits, 7)
    series.last_place = 0.0 if math.isinf(last_place) else last_place


def _number(text: str) -> Decimal | None:
    """Parse a number, or return None. Unlike a float, a ``Decimal`` remembers how many digits were written."""
    try:
        number = Decimal(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except InvalidOperation:
        return None
    return number if number.is_finite() and abs(number.adjusted()) < 100 else None
