"""Reports where a rank hangs, in the terminal and in the record (the run's saved file), and where the others are.

The watchdog thread detects the hang. Ranks compare their locations through the mailbox, which needs no collective.
A bucket is a phase of the step, such as ``data``. The guard switches off any part of our code that raises.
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
    """Keeps one rank's hangs. Only the watchdog uses it."""

    def __init__(self, run: RunContext, recorder: Recorder) -> None:
        self.current: Hang | None = None
        self.mailbox: mailbox.Mailbox | None = None
        self.on_hang: Callable[[str], None] = lambda text: None
        self._run = run
        self._recorder = recorder
        self._ended: list[Hang] = []
        self._compare_after_s: float | None = None
        self._has_told_of_skip = False

    def begin(self, hang: Hang) -> None:
        """Announce a new hang, and tell the other ranks where this one stands."""
        self.current = hang
        text = describe(hang, self._run.loop.stage)
        say(printable(f"hang: {text} The run is left as it is."))
        self._save(hang)
        self.on_hang(wrap(f"WARNING hang: {text}"))
        # This comes last, since the store may be busy with the training thread's own wait.
        source_line = hang["line"][0]  # without the library function that it calls
        self._post("hang", [hang["bucket"], hang["step"], source_line, hang["collective"]])
        self._compare_after_s = hang["seconds"] + min(_WAIT_FOR_RANKS_S, hang["seconds"])

    def go_on(self, hang: Hang, seconds: float) -> None:
        """Compare the ranks once they have had time to report, and save the hang whenever its length has doubled."""
        if self.mailbox and self._compare_after_s is not None and seconds >= self._compare_after_s:
            self._compare_after_s = None
            hang["seconds"] = seconds
            compare = self._ask_rank_zero if self._run.loop.rank != 0 else self._compare_ranks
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
                self._post("hang", None)

    def tell_of_skipped_exchange(self) -> None:
        """Tell the other ranks that this one skipped a gradient exchange. They may hang only after it has finished."""
        step = self._run.collectives.first_skipped
        if self.mailbox and step is not None and not self._has_told_of_skip:
            self._has_told_of_skip = True
            self._post("skipped", step)

    def _post(self, topic: str, message: object) -> None:
        if self.mailbox:
            self._run.guard.run(mailbox.PART, self.mailbox.post, f"{topic}/{self._run.loop.rank}", message)

    def _ask_rank_zero(self, box: mailbox.Mailbox, hang: Hang) -> None:
        """Find out whether rank 0 skipped an exchange. It may then have finished, and will compare nothing."""
        if (step := box.read("skipped/0")) is not None and self._run.collectives.first_skipped is None:
            hang["skipped"] = {"0": step}
            self._save(hang)

    def _compare_ranks(self, box: mailbox.Mailbox, hang: Hang) -> None:
        """Group the ranks by where they stand. The smallest groups are kept, since the culprit is among them."""
        groups = defaultdict(list)
        not_hanging = ("", 0, "", "")  # no bucket, step, line or collective
        for rank in range(box.world_size):
            groups[tuple(box.read(f"hang/{rank}") or not_hanging)].append(rank)
        smallest = sorted(groups.items(), key=lambda group: len(group[1]))[:_SHOWN_GROUPS]
        keys = ("ranks", "bucket", "step", "line", "collective")
        hang["ranks"] = [dict(zip(keys, (ranks, *place), strict=True)) for place, ranks in smallest]
        steps = {str(rank): box.read(f"skipped/{rank}") for rank in range(box.world_size)}
        if len(set(steps.values())) > 1:  # an exchange that all ranks skip in the same step does no harm
            skipped = [(rank, step) for rank, step in steps.items() if step is not None]
            hang["skipped"] = dict(skipped[:_SHOWN_GROUPS])
        say(printable(f"hang: {describe(hang, self._run.loop.stage, only_ranks=True)}"))
        self._save(hang)

    def _save(self, hang: Hang) -> None:
        self._recorder.update_facts({"hangs": [*self._ended, hang.copy()]})
        self._recorder.save_preview(is_stalled=True, is_urgent=True)
