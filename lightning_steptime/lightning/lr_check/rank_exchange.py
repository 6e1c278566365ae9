"""Compares the ranks' LRs, and lets all ranks stop at the same step.

The ranks talk through a mailbox in ``torch.distributed``'s key-value store, since a collective could hang. A "check" is
one of the numbered points, the same on every rank, at which they look for a request to stop.
"""

import math
from collections import deque

from lightning_steptime.base.mailbox import Mailbox
from lightning_steptime.findings import Finding

EVERY_N_STEPS = 20
_START_PATIENCE_S = 60.0

_StopState = tuple[int, str | None]
"""The latest check that any rank has passed, with None; or the check at which all ranks stop, with the reason."""


class Ranks:
    """Exchanges this rank's LRs, and requests to stop, with the other ranks.

    Every rank calls ``join`` once, and ``compare`` every ``EVERY_N_STEPS`` steps. To stop, any rank calls
    ``ask_to_stop``; all ranks then get the reason from the same call of ``pass_check`` or ``agree``.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._recent_lrs: deque[tuple[int, dict[str, float]]] = deque(maxlen=3)  # other ranks may lag behind
        self._checks = -1  # the number of the last check that this rank passed

    def join(self) -> None:
        self._mailbox.join()

    def compare(self, step: int, lrs: dict[str, float], final: bool = False) -> Finding | None:
        """Post this rank's LRs. On rank 0, return a finding if another rank's differ at the same step."""
        self._mailbox.share([step, lrs])
        self._recent_lrs.append((step, lrs))
        if final:
            self._mailbox.count("ended", 1)
        if self._mailbox.rank:
            return None
        if final:
            self._mailbox.wait_at_the_end("ended")
        own = dict(self._recent_lrs)
        for rank, (at, theirs) in self._mailbox.shared().items():
            for name, lr in own.get(at, {}).items():
                if not math.isclose(lr, theirs.get(name, lr), rel_tol=1e-6):
                    return Finding(
                        "lr-rank-divergence",
                        "warning",
                        f"At step {at:,} {name} uses LR {lr:.4g} on rank 0 and {theirs[name]:.4g} on rank {rank}, "
                        "so the ranks' weights drift apart.",
                        "Give every rank's scheduler the same input: log a monitored metric with sync_dist=True, "
                        "and set the LR on all ranks, not only on rank 0.",
                        {"causes": [], "step": at, "rank": rank, "lrs": [lr, theirs[name]]},
                    )
        return None

    def ask_to_stop(self, message: str) -> None:
        """Ask all ranks to stop at the first check that none has passed: on GPUs one can be many steps ahead."""

        def with_request(state: _StopState | None) -> _StopState:
            last_check, reason = state or (-1, None)
            return (last_check, reason) if reason else (last_check + 1, message)

        self._mailbox.update("stop", with_request)

    def pass_check(self) -> str | None:
        """Return the reason to stop, if any. Every rank calls it at the same steps, and all get the same answer."""
        self._checks += 1
        check = self._checks

        def with_this_check(state: _StopState | None) -> _StopState:
            last_check, reason = state or (-1, None)
            return (last_check, reason) if reason else (max(last_check, check), None)

        stop_at, message = self._mailbox.update("stop", with_this_check)
        return message if stop_at <= check else None

    def agree(self, moment: str) -> str | None:
        """Wait for every rank to reach the named point of the fit, such as "start". Return any reason to stop."""
        self._mailbox.count(moment, 1)
        if moment == "start":
            self._mailbox.wait_for_all(moment, _START_PATIENCE_S)
        else:
            self._mailbox.wait_at_the_end(moment)
        return self.pass_check()
