"""Turns a record (the files that a timed run has written, one for each rank) into a report.

The run may have crashed or may still be running, so files can be cut short, damaged or missing. The report is built
from what can be read, and its notes say what could not. If no report can be built, ``reading`` turns the failure into
an ``InputError`` that names the record.

The lead file, which is the lowest rank's, gives the report's details. Each other rank, or peer, adds only its totals.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from lightning_steptime.diagnosis import diagnose
from lightning_steptime.errors import InputError
from lightning_steptime.formatting import counted, name_ranks
from lightning_steptime.record.decoder import NO_END
from lightning_steptime.record.endings import KILLED, RUNNING, ending_of
from lightning_steptime.record.reader import UNREADABLE, Record
from lightning_steptime.record.schema import Facts, RankTotals
from lightning_steptime.record.search import find_record
from lightning_steptime.report.building import build_report
from lightning_steptime.report.model import Report

_SHOWN_FLAWS = 3  # this many ranks' faulty files get a note each, and the rest are only counted


def load_report(path: str | os.PathLike[str], stage: str | None = None) -> Report:
    """Return the report of a finished, crashed or running job from its record. It needs no torch or Lightning.

    Args:
        path: A folder, in which the newest run is taken, or one file of a record.
        stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``. ``None`` is the last fit, or else the last stage
            that ran.

    Raises:
        InputError: If there is no readable record.
    """
    return read_report(find_record(path, stage))


def read_report(record: Record) -> Report:
    """Return a record's report, or raise InputError if it cannot be read."""
    with reading(record):
        # The digest sums up the file's step times. Its `facts` are the values that hold for the whole run.
        digest = record.lead.digest()
        if "rank" not in digest.facts:  # the file has a header, but no chunk (batch of data) has followed
            raise InputError(f"{record.location} ends before its first chunk.")
        peers = _read_peers(record, digest.facts)
        report = build_report(digest, list(peers.values()), _flaws(record, digest.facts, peers))
        report.record = record.location
        str(report)  # a stored value of the wrong type fails here, rather than in the caller
        return report


def _read_peers(record: Record, facts: Facts) -> dict[int, RankTotals]:
    """Return the other ranks' totals, by rank, and mark their files that cannot be read.

    There are two sources. During the run each rank sends its totals to rank 0, which stores them in the fact "peers".
    Those are there even if the rank's file is on another machine, but they are out of date if the run was killed.
    So a rank's own file wins if it has more steps. With as many steps, the file wins if the sent totals have
    ``findings`` of None, which means that the rank had not yet diagnosed itself.
    """
    peers = {totals["rank"]: RankTotals.from_dict(totals) for totals in facts.get("peers", [])}
    for rank in sorted(record.ranks)[1:]:
        sent = peers.get(rank)
        # A rank's final totals give the size of its file. If the size still fits, reading the file would add nothing.
        if sent and sent.findings is not None and sent.file_bytes == record.ranks[rank].size:
            continue
        try:
            with reading(record):
                from_file = _read_totals(record, rank)
        except InputError:
            record.ranks[rank].flaw = UNREADABLE
            continue
        if not sent or from_file.steps > sent.steps or (from_file.steps == sent.steps and sent.findings is None):
            peers[rank] = from_file
    return peers


def _flaws(record: Record, facts: Facts, peers: dict[int, RankTotals]) -> list[str]:
    """Return notes on the ranks' files that are damaged, cut short or missing.

    Reading a file sets its ``flaw`` to None or to a phrase such as "is damaged", so call this after the reading.
    """
    # NO_END is the phrase for a file that stops early, and lists the possible reasons: still running, killed or cut
    # short. If the run is known to be running, that is normal and gets no note. If it was killed, the list is needless.
    no_end_phrase = {RUNNING: None, KILLED: "has no end"}.get(ending_of(facts), NO_END)
    by_rank = {rank: no_end_phrase if file.flaw == NO_END else file.flaw for rank, file in record.ranks.items()}
    flaws = [f"The record of rank {rank} {flaw}." for rank, flaw in by_rank.items() if flaw]
    if len(flaws) > _SHOWN_FLAWS:
        flaws = [*flaws[:_SHOWN_FLAWS], f"So it is with {counted(len(flaws) - _SHOWN_FLAWS, 'more rank')}."]
    if missing := sorted(peers.keys() - record.ranks.keys()):
        flaws.append(f"The record of {name_ranks(missing)} is missing here; the totals are those sent to rank 0.")
    return flaws


@contextmanager
def reading(record: Record) -> Iterator[None]:
    """Turn whatever reading a record raises into an InputError, since well-formed JSON can still hold anything."""
    try:
        with np.errstate(all="ignore"):  # absurd stored numbers must not make numpy warn
            yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{record.location} cannot be read: {error.strerror or error}") from error
    except MemoryError as error:
        raise InputError(f"{record.location} needs more memory to read than is free.") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{record.location} is damaged ({type(error).__name__}: {error}).") from error


def _read_totals(record: Record, rank: int) -> RankTotals:
    """Read and diagnose a rank's own file. The totals are ``final`` if the rank lived to write how its run ended."""
    digest = record.ranks[rank].digest()
    digest.facts["rank"] = rank
    return replace(diagnose(digest, ending_of(digest.facts)).totals, final="ending" in digest.facts)
