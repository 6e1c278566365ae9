"""Implements `report --follow`: shows a running job's progress by polling its record, the files that it writes.

The lead is the file of the lowest rank. Facts are the record's values for the whole run, such as its last write's time.
"""

import math
import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from typing import TextIO

from lightning_steptime.errors import InputError
from lightning_steptime.record.decoder import NO_END
from lightning_steptime.record.endings import RUNNING, UNKNOWN, ending_of
from lightning_steptime.record.growing import GrowingFile
from lightning_steptime.record.reader import Record
from lightning_steptime.record.schema import Facts
from lightning_steptime.record.search import ranks_beside
from lightning_steptime.report.loading import read_report, reading
from lightning_steptime.report.progress import Progress, progress_of
from lightning_steptime.report.render.progress_text import screen_text, update_line

_POLL_S = 0.5
_LAST_WRITE_S = 3  # the wait after a run has died, since a shared file system can show its last write late
_SILENCE_S = 600  # a run on another machine cannot be seen to die, so it counts as over after this long a silence
_FOLLOWED_RANKS = 16  # the others count with the totals that they send to rank 0


class _Terminal:
    """A display for a terminal, which redraws the progress in place."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lines: list[str] = []

    def show(self, progress: Progress) -> None:
        columns, rows = shutil.get_terminal_size()
        lines = screen_text(progress).splitlines()
        if len(lines) >= rows:  # what has scrolled off cannot be drawn over
            lines = [line for line in lines if line]
        if len(lines) >= rows:
            lines = [*lines[: max(1, rows - 2)], "..."]
        self._draw([line[:columns] for line in lines])

    def clear(self) -> None:
        self._draw([])

    def _draw(self, lines: list[str]) -> None:
        # The terminal's codes: "<n>A" goes up n lines, "2K" erases a line, and "J" erases all below.
        up = f"\x1b[{len(self._lines)}A" if self._lines else ""
        text = "".join(f"\x1b[2K{line}\n" for line in lines)
        print(f"\r{up}{text}\x1b[J", end="", file=self._stream, flush=True)
        self._lines = lines


class _Log:
    """A display for a file or pipe, which adds a line for each update and prints each finding once."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._line = ""
        self._subjects: set[str] = set()

    def show(self, progress: Progress) -> None:
        if (line := update_line(progress)) != self._line:
            self._line = line
            print(line, file=self._stream, flush=True)
        for finding in progress.findings:
            if finding.subject not in self._subjects:
                self._subjects.add(finding.subject)
                print(finding, file=self._stream, flush=True)

    def clear(self) -> None:
        if self._line:
            print(file=self._stream, flush=True)


def follow(record: Record, stream: TextIO) -> Record:
    """Show the run until it ends, and return its record, which keeps what has already been read."""
    display = _Terminal(stream) if stream.isatty() and os.environ.get("TERM") != "dumb" else _Log(stream)
    lead = GrowingFile(record.lead)
    files = {min(record.ranks): lead}
    grew_at = time.monotonic()
    while True:
        with reading(record):
            # Ask whether the run is alive before reading, so that a dying run's last write is not missed.
            allowed_silence_s = _allowed_silence_s(lead.facts)
            has_grown = _read_on(record, files)
            if has_grown:
                grew_at = time.monotonic()
            may_go_on = lead.flaw == NO_END  # otherwise the file is complete or damaged
            if not may_go_on or time.monotonic() - grew_at > allowed_silence_s:
                break
            is_news = has_grown and "rank" in lead.facts  # a file with only its header has no report yet
            report = read_report(replace(record, ranks={**files})) if is_news else None
            progress = report and progress_of(report, lead.digest(), lead.recent)
        if progress:
            display.show(progress)
        time.sleep(_POLL_S)
    display.clear()
    return replace(record, ranks=record.ranks | files)


def _allowed_silence_s(facts: Facts) -> float:
    """Return the seconds without a write after which the run counts as over."""
    ending = ending_of(facts)
    if ending == RUNNING:
        return math.inf
    is_old = time.time() - facts.get("written", math.inf) > _SILENCE_S
    return _SILENCE_S if ending == UNKNOWN and not is_old else _LAST_WRITE_S


def _read_on(record: Record, files: dict[int, GrowingFile]) -> bool:
    """Read what is new, also in the files of ranks that had not written yet. Tell whether the lead has grown."""
    lead = next(iter(files.values()))
    has_grown = False
    with suppress(FileNotFoundError):  # if the file was deleted, the running job will create it again
        has_grown = lead.read_on()
        if has_grown and len(record.ranks) < lead.facts.get("world_size", 1):
            record.ranks.update(ranks_beside(lead) | record.ranks)
        for rank in sorted(record.ranks)[1:_FOLLOWED_RANKS]:
            if rank not in files:
                files[rank] = GrowingFile(record.ranks[rank])
            with suppress(InputError):  # another rank's file cannot be read, which the report will say
                files[rank].read_on()
    return has_grown
