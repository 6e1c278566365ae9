"""Tells the user where a hung run is stuck and which rank is to blame, in the terminal and in the run's saved file.

Each hanging rank posts its location to the mailbox, a key-value store that works while collectives are stuck. A
location is a bucket (a phase of the step, such as ``data``), a step, a source line and the last collective. Rank 0
groups the ranks by location, since the culprit is usually the rank that is somewhere else than the others.

One cause needs more: a rank that skipped DDP's gradient all-reduce (the "exchange") leaves the others waiting, but may
itself finish without hanging. So a rank posts such a skip at once, whether or not anything hangs.
"""

from collections import defaultdict
from collections.abc import Callable

from lightning_steptime.base import mailbox
from lightning_steptime.base.guard import say
from lightning_steptime.diagnosis.hangs import describe
from lightning_steptime.formatting import printable, wrap
from lightning_steptime.measure.probe import RunContext
from lightning_steptime.measure.recorder import Recorder
from lightning_steptime.record.schema import DescribedHang as Hang

_WAIT_FOR_RANKS_S = 5.0  # the other ranks notice the same hang at about the same time
# These keep the record and the message short.
_MAX_HANGS = 10
_SHOWN_GROUPS = 4


class HangReports:
    """The hangs of one rank, as the watchdog detects them.

    The watchdog calls ``begin`` when the run has stood still for too long, ``go_on`` at each later poll, and ``end``
    when the run moves again or stops. It calls ``tell_of_skipped_exchange`` at every poll. ``TimedRun.start`` sets
    ``mailbox`` (None with a single rank) and ``on_hang``, which shows the warning's text in TensorBoard.
    """

    def __init__(self, run: RunContext, recorder: Recorder) -> None:
        self.current: Hang | None = None
        self.mailbox: mailbox.Mailbox | None = None
        self.on_hang: Callable[[str], None] = lambda text: None
        self._run = run
        self._recorder = recorder
        self._ended: list[Hang] = []
        self._compare_after_s: float | None = None  # the length of the hang at which the ranks are compared, once
        self._has_told_of_skip = False

    def begin(self, hang: Hang) -> None:
        """Announce a new hang, and tell the other ranks where this one stands."""
        self.current = hang
        text = describe(hang, self._run.loop.stage)
        say(printable(f"hang: {text} The run is left as it is."))
        self._save(hang)
        self.on_hang(wrap(f"WARNING hang: {text}"))
        source_line, _library_call = hang["line"]
        # Posting comes last: it may block, if the training thread is itself waiting on the key-value store.
        self._post("hang", [hang["bucket"], hang["step"], source_line, hang["collective"]])
        self._compare_after_s = hang["seconds"] + min(_WAIT_FOR_RANKS_S, hang["seconds"])

    def go_on(self, hang: Hang, seconds: float) -> None:
        """Update a hang that has now lasted ``seconds``. ``hang["seconds"]`` is its length at the last update.

        The ranks are compared once they have had time to post. The hang is saved again each time its length doubles.
        """
        if self.mailbox and self._compare_after_s is not None and seconds >= self._compare_after_s:
            self._compare_after_s = None
            hang["seconds"] = seconds
            compare = self._compare_ranks if self._run.loop.rank == 0 else self._check_if_rank_zero_skipped
            self._run.guard.run(mailbox.PART, compare, self.mailbox, hang)
        elif seconds >= 2 * hang["seconds"]:
            hang["seconds"] = seconds
            self._save(hang)

    def end(self, seconds: float, run_goes_on: bool) -> None:
        """Note that the current hang, if there is one, is over."""
        if hang := self.current:
            self.current = None
            hang.update({"seconds": seconds, "has_ended": True})
            self._ended = [*self._ended, hang][-_MAX_HANGS:]
            self._recorder.update_facts({"hangs": self._ended})
            if run_goes_on:
                self._post("hang", None)  # withdraws this rank's location

    def tell_of_skipped_exchange(self) -> None:
        """Post, once, the first step in which this rank skipped the gradient exchange, if there is such a step."""
        step = self._run.collectives.first_skipped
        if self.mailbox and step is not None and not self._has_told_of_skip:
            self._has_told_of_skip = True
            self._post("skipped", step)

    def _post(self, topic: str, message: object) -> None:
        if self.mailbox:
            self._run.guard.run(mailbox.PART, self.mailbox.post, f"{topic}/{self._run.loop.rank}", message)

    def _check_if_rank_zero_skipped(self, box: mailbox.Mailbox, hang: Hang) -> None:
        """Add to the hang that rank 0 skipped an exchange. Rank 0 may have finished, and then cannot report that."""
        if (step := box.read("skipped/0")) is not None and self._run.collectives.first_skipped is None:
            hang["skipped"] = {"0": step}
            self._save(hang)

    def _compare_ranks(self, box: mailbox.Mailbox, hang: Hang) -> None:
        """On rank 0, add to the hang where the ranks are and which of them skipped an exchange, and print that."""
        groups = defaultdict(list)
        not_hanging = ("", 0, "", "")  # no bucket, step, line or collective
        for rank in range(box.world_size):
            location = tuple(box.read(f"hang/{rank}") or not_hanging)
            groups[location].append(rank)
        # The culprit differs from the majority, so the smallest groups matter most.
        smallest = sorted(groups.items(), key=lambda group: len(group[1]))[:_SHOWN_GROUPS]
        keys = ("ranks", "bucket", "step", "line", "collective")
        hang["ranks"] = [dict(zip(keys, (ranks, *location), strict=True)) for location, ranks in smallest]
        first_skips = {str(rank): box.read(f"skipped/{rank}") for rank in range(box.world_size)}
        if len(set(first_skips.values())) > 1:  # an exchange that all ranks skip in the same step does no harm
            skipped = [(rank, step) for rank, step in first_skips.items() if step is not None]
            hang["skipped"] = dict(skipped[:_SHOWN_GROUPS])
        say(printable(f"hang: {describe(hang, self._run.loop.stage, only_ranks=True)}"))
        self._save(hang)

    def _save(self, hang: Hang) -> None:
        """Have the hang written to the run's file now, since a hung job usually ends by being killed."""
        self._recorder.update_facts({"hangs": [*self._ended, hang.copy()]})
        self._recorder.save_preview(is_stalled=True, is_urgent=True)
