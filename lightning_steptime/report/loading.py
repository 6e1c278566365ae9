"""Reads a record (the files that a timed run has written) into its report, and notes what is damaged or missing."""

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

_SHOWN_FLAWS = 3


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
        digest = record.lead.digest()
        if "rank" not in digest.facts:
            raise InputError(f"{record.location} ends before its first chunk.")
        peers = _read_peers(record, digest.facts)
        report = build_report(digest, list(peers.values()), _flaws(record, digest.facts, peers))
        report.record = record.location
        str(report)  # a stored value of the wrong type fails here, rather than in the caller
        return report


def _read_peers(record: Record, facts: Facts) -> dict[int, RankTotals]:
    """Return the other ranks' totals, by rank.

    Each rank sends its totals to rank 0, which stores them in the fact "peers". A rank's own file replaces those if it
    has more steps, or if it has as many and the sent totals lack findings.
    """
    peers = {totals["rank"]: RankTotals.from_dict(totals) for totals in facts.get("peers", [])}
    for rank in sorted(record.ranks)[1:]:
        sent = peers.get(rank)
        if sent and sent.findings is not None and sent.file_bytes == record.ranks[rank].size:
            continue  # the file would only repeat what its rank has sent
        try:
            read = _read_totals(record, rank)
        except InputError:
            record.ranks[rank].flaw = UNREADABLE
            continue
        if not sent or read.steps > sent.steps or (read.steps == sent.steps and sent.findings is None):
            peers[rank] = read
    return peers


def _flaws(record: Record, facts: Facts, peers: dict[int, RankTotals]) -> list[str]:
    """Return notes on the ranks' files that are damaged, cut short or missing."""
    # A file without an end is normal while the job runs. NO_END's list of possible reasons is needless after a kill.
    no_end = {RUNNING: None, KILLED: "has no end"}.get(ending_of(facts), NO_END)
    by_rank = {rank: no_end if file.flaw == NO_END else file.flaw for rank, file in record.ranks.items()}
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
        with np.errstate(all="ignore"):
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
    digest = record.ranks[rank].digest()
    digest.facts["rank"] = rank
    return replace(diagnose(digest, ending_of(digest.facts)).totals, final="ending" in digest.facts)
