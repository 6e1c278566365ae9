"""Judges an LR curve by its shape alone, whether it was predicted, used or logged.

This finds mistakes in a hand-written schedule without knowing what was intended. A rule warns only of what no sane
schedule does, so restarts, cycles, step drops and plateaus pass. ``judge_shape`` applies the rules in ``_RULES``, and
returns at most one finding. The other public functions help its callers to prepare, rank and add to such findings.

The rules see a curve as "levels". A level is a stretch of consecutive updates at one LR, and ``at`` is a level's index.
Six updates at the LRs 0.1, 0.2, 0.3, 0.3, 0.3, 0.1 make four levels::

    at         0     1     2     3
    lrs       0.1   0.2   0.3   0.1
    starts     0     1     2     5      the level's first update
    lengths    1     1     3     1      its number of updates
    changes    0   +0.1  +0.1  -0.2     its LR minus that of the level before

A curve may be incomplete in two ways, and neither must be taken for a jump:

- Of a long curve only some levels are kept. A rule that compares neighbours first checks that none was left out.
- A logged curve may have a point only every 50 updates, say. Its ``resolution`` is then 50, and otherwise 1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_steptime.findings import Finding, Severity
from lightning_steptime.record.lr_curve import LRCurve

JUDGED_CURVES = 8  # the most curves of one optimizer's parameter groups that callers judge

# These thresholds serve several rules.
_SUDDEN = 5  # a change is sudden if it is this many times as large as the next one
_LONG_RUN = 200  # updates; a shorter run may be a trial, whose schedule need not fit
_AS_GOOD_AS_ZERO = 1e-6  # of the peak
_ABOUT_EQUAL = 1.25  # LRs within this factor of each other count as about the same

# These name flaws by their causes.
_MADE_BY_SPARSE_POINTS = {"starts_high", "jump", "climbs_late"}  # a sparse log of a fast cycle can fake these flaws
_FEW_TURNS = 2  # changes of direction; a warm-up with a decay has one, and a curve with more than this may be a cycle
# A wrong length cannot cause these flaws, so they are reported beside it.
_APART_FROM_LENGTH = {"starts_high", "spike", "repeated_warmup"}

# An LR has exploded if it is above both this value and this multiple of its start.
_EXPLODED_LR = 15.0  # no optimizer is meant to run above this
_EXPLODED_FACTOR = 150  # an LR range test, which sweeps upwards on purpose, may end at 10, and at 100 times its start
# A warm-up that begins again drops from near the highest LR so far, and loses at least this share of the LR.
_NEAR_THE_TOP = 0.95
_RESTART_DROP = 0.6
# The share of the LR that a drop at the end of a warm-up must lose for a note, and for a warning.
_DROP_FOR_A_NOTE = 0.1
_DROP_FOR_A_WARNING = 0.15
_REACHES_BASE_LR = 0.995  # a warm-up that gets to this share of the base LR has reached it
_SPIKE_DROP = 0.5  # the LR loses at least this share on the way down from a spike, or into a dip
_STEADY_UPDATES = 3  # a level that is held this long is steady by itself
# The multiple of the earlier peak that a late climb must reach for a note, and for a warning.
_CLIMB_FOR_A_NOTE = 3
_CLIMB_FOR_A_WARNING = 10
_LEAST_FLAT_UPDATES = 20  # a climb after a shorter flat start is not late, however short the run
# A warm-up is instant if it gets to this share of the peak within both this many updates and this share of the run.
_AT_THE_PEAK = 0.99
_INSTANT_WARMUP_UPDATES = 10
_INSTANT_WARMUP_SHARE = 0.001


@dataclass(frozen=True)
class Circumstances:
    """What is known of a curve besides its numbers."""

    updates: int | None = None
    """The number of updates in the whole run."""
    base_lr: float | None = None
    """The LR that the user has set as the peak; see ``base_lr_of``."""
    author: str = ""
    """The scheduler or the hook that sets the LR."""
    by_hand: bool = False  # whether the author is a hook
    is_resumed: bool = False
    restored_lr: float | None = None
    """The checkpoint's LR, if nothing else checks that the schedule goes on from there."""
    judges_length: bool = False
    """Whether the curve is whole, and no other rule compares it with the run's length."""
    gamma: float | None = None  # the scheduler's attribute of that name


@dataclass(frozen=True)
class _Flaw:
    """One thing that is wrong with a curve."""

    causes: tuple[str, ...]  # short names for the finding's evidence, such as "spike"
    severity: Severity
    update: int
    message: str
    fix: str
    code: str = "lr-shape"


class _Levels:
    """A curve's levels as arrays, with the questions that the rules ask about them."""

    def __init__(self, curve: LRCurve, known: Circumstances) -> None:
        self.curve = curve
        self.known = known
        self.lrs = np.array(curve.lrs)
        self.starts = curve.starts
        self.lengths = np.diff([*curve.starts, curve.end])
        self.changes = np.diff(self.lrs, prepend=self.lrs[0])
        self.peak = float(self.lrs.max())
        # Whether the curve shows the start of training. A log's first point may come one logging interval late.
        self.begins_run = not known.is_resumed and curve.starts[0] <= curve.resolution

    def are_whole(self, first: int, last: int) -> bool:
        """Tell whether the levels from ``first`` through ``last`` exist, with none left out between them."""
        return first >= 0 and last < len(self.lrs) and all(self.curve.follows[first + 1 : last + 1])

    def rise(self, first: int, last: int) -> bool:
        """Tell whether these levels are whole, and each after the first is higher than the one before."""
        return self.are_whole(first, last) and bool((self.changes[first + 1 : last + 1] > 0).all())

    def drops(self, share: float) -> list[int]:
        """Return the levels that lie below the one before by at least this share of it."""
        found = np.flatnonzero(self.lrs[1:] <= (1 - share) * self.lrs[:-1]) + 1
        return [at for at in found.tolist() if self.curve.follows[at]]  # with no level left out before it

    def is_sudden(self, at: int) -> bool:
        """Tell whether the LR moves far faster into this level than out of it.

        The speed of a change is its size over the length of the level that it ends. So with levels of equal length,
        1.0, 0.7, 0.69 is sudden at 0.7, and the steep but even decay 1.0, 0.7, 0.5 is not.
        """
        if not self.are_whole(at, at + 1):
            # There is no next change to compare with. But if the last level is held for long, the LR has stopped there.
            return at == len(self.lrs) - 1 and bool(self.lengths[at] > 3 * self.lengths[at - 1])
        change_in = abs(self.changes[at])
        change_out = abs(self.changes[at + 1])
        return bool(change_in >= _SUDDEN * change_out * self.lengths[at - 1] / self.lengths[at])


def base_lr_of(group: dict[str, Any]) -> float | None:
    """Return the LR that a scheduler takes for a parameter group's peak.

    Return None if the group has none, or if it is a tensor, since reading that may wait for a GPU.
    """
    lr = group.get("max_lr", group.get("initial_lr"))
    return float(lr) if isinstance(lr, int | float) else None


def judge_shape(curve: LRCurve, known: Circumstances) -> Finding | None:
    """Return a finding on the curve's first serious flaw, or else on its first slight one."""
    if len(curve.lrs) < 2 or not np.isfinite(curve.lrs).all():
        return _not_finite(curve, known)  # None for a constant LR, which has no shape to judge
    levels = _Levels(curve, known)
    flaws = [flaw for rule in _RULES for flaw in rule(levels)]
    changes_direction = levels.changes[1:] * levels.changes[:-1] < 0
    may_be_undersampled_cycle = curve.resolution > 1 and np.count_nonzero(changes_direction) > _FEW_TURNS
    if may_be_undersampled_cycle:
        flaws = [flaw for flaw in flaws if not _MADE_BY_SPARSE_POINTS.intersection(flaw.causes)]
    flaw = next((flaw for flaw in flaws if flaw.severity != "note"), flaws[0] if flaws else None)
    return _finding(flaw, known, levels.peak) if flaw else None


def is_apart_from_length(finding: Finding) -> bool:
    """Tell whether this is a serious flaw of shape that a wrong schedule length cannot have caused."""
    return finding.code == "lr-shape" and finding.serious and bool(_APART_FROM_LENGTH.intersection(finding.causes))


def _finding(flaw: _Flaw, known: Circumstances, peak: float | None) -> Finding:
    evidence: dict[str, Any] = {"causes": list(flaw.causes), "update": flaw.update, "peak_lr": peak}
    evidence["set_by"] = known.author or None
    who = f" The LR is set {'in' if known.by_hand else 'by'} {known.author}." if known.author else ""
    return Finding(flaw.code, flaw.severity, flaw.message + who, flaw.fix, evidence)


def _not_finite(curve: LRCurve, known: Circumstances) -> Finding | None:
    for update, lr in zip(curve.starts, curve.lrs, strict=True):
        if not np.isfinite(lr):
            message = f"Update {update:,} is at LR {lr}, which destroys the weights."
            fix = "Make the schedule give a number there: keep a divisor above 0, and a power's base too."
            return _finding(_Flaw((), "error", update, message, fix, "lr-explodes"), known, None)
    return None


def _explodes(levels: _Levels) -> Iterator[_Flaw]:
    """Find an LR that grows to an absurd value, as under an ExponentialLR with a gamma above 1."""
    known = levels.known
    first = max(known.base_lr or 0, levels.lrs[0])  # a warm-up starts far below the base LR, and may rise to it
    limit = max(_EXPLODED_LR, _EXPLODED_FACTOR * first)
    if first and levels.peak > limit:
        update = levels.starts[int(np.argmax(levels.lrs > limit))]
        message = f"The LR explodes: from {first:.3g} it is over {limit:.3g} by update {update:,}"
        message += f", and reaches {levels.peak:.3g}."
        fix = "Check the schedule's factor: it multiplies the optimizer's base LR."
        if known.gamma and known.gamma > 1:
            fix = f"gamma is {known.gamma:g}, and the LR is multiplied by it: set it below 1."
        yield _Flaw((), "warning", update, message, fix, "lr-explodes")


def _negative(levels: _Levels) -> Iterator[_Flaw]:
    """Find a decay that runs on below 0. A rounding error, or a single update below 0, is let pass."""
    below = np.flatnonzero(levels.lrs < -_AS_GOOD_AS_ZERO * abs(levels.peak))
    if len(below) and levels.lengths[below].sum() > 1:
        update = levels.starts[below[0]]
        message = f"From update {update:,} the LR is negative, down to {levels.lrs.min():.3g}, which raises the loss."
        yield _Flaw(("negative",), "warning", update, message, "Make the decay as long as the run, and stop it at 0.")


def _jumps_at_resume(levels: _Levels) -> Iterator[_Flaw]:
    """Find a schedule that starts again at a resume.

    After a checkpoint at LR 0.5, the LRs 0.01, 0.02, 0.03 are a new warm-up, and 1.0, 0.99, 0.98 are a new decay.
    """
    restored = levels.known.restored_lr
    # The first update may still have the checkpoint's LR, until the scheduler's first step.
    at = 1 if levels.lrs[0] == restored else 0  # the first level that the resumed schedule has set
    if not restored or not levels.are_whole(at, at + 2):
        return
    # If the checkpoint's LR is held for longer than the next level, the scheduler has stepped and kept that LR.
    # The schedule has then gone on from the checkpoint, and the later change is its own.
    if at == 1 and levels.lengths[0] > levels.lengths[1] + 1:
        return
    lr = levels.lrs[at]
    warms_up_again = lr <= restored / 2 and levels.rise(at, at + 2)
    next_fall = -levels.changes[at + 1]
    decays_again = lr >= _ABOUT_EQUAL * restored and next_fall >= 0 and lr - restored >= _SUDDEN * next_fall
    if warms_up_again or decays_again:
        message = (
            f"The LR jumps at the resume: the checkpoint has {restored:.3g}, and update {levels.starts[at]:,} has "
            f"{lr:.3g}. The schedule starts again."
        )
        fix = "Keep the schedule's count in its state_dict, or compute the LR from trainer.global_step."
        yield _Flaw(("resume_jump",), "warning", levels.starts[at], message, fix)


def _starts_high(levels: _Levels) -> Iterator[_Flaw]:
    """Find a first update at the optimizer's own, high LR, with the warm-up beginning only after it.

    An example is 0.1, 0.002, 0.004, 0.006: the user's code sets the LR after each update, so the first one is missed.
    """
    lrs = levels.lrs
    is_brief = len(lrs) > 3 and levels.lengths[0] <= levels.lengths[1] + 1  # about as long as a level of the warm-up
    # The first LR is at least twice the warm-up's first level, and about as high as its third level or higher.
    is_above_the_warm_up = is_brief and lrs[0] >= 2 * lrs[1] and lrs[0] >= 0.9 * lrs[3]
    if levels.begins_run and is_above_the_warm_up and levels.rise(1, 3):
        message = (
            f"Update {levels.starts[0]:,} is at LR {lrs[0]:.3g}. Only then does the warm-up begin, with {lrs[1]:.3g} "
            f"at update {levels.starts[1]:,}."
        )
        fix = "Set the warm-up's LR before the optimizer's step, not after it."
        yield _Flaw(("starts_high",), "warning", levels.starts[1], message, fix)


def _warms_up_again(levels: _Levels) -> Iterator[_Flaw]:
    """Find a warm-up that repeats, as in 0.2, 0.4, 0.6, 0.8, 1.0, 0.2, 0.4, 0.6, 0.8.

    Here the LR drops from its top. An intended restart comes only after a decay, and so drops from far below the top.
    """
    lrs = levels.lrs
    for at in levels.drops(_RESTART_DROP):
        lr_before_drop = lrs[at - 1]
        had_warmed_up = at > 2 and lrs[: at - 1].min() < lr_before_drop / 2
        is_from_top = lr_before_drop >= _NEAR_THE_TOP * lrs[:at].max()
        # The second level must still be well below the old LR. An LR that is back at once has only dipped.
        climbs_gradually = levels.rise(at, at + 3) and _ABOUT_EQUAL * lrs[at + 1] < lr_before_drop
        if had_warmed_up and is_from_top and climbs_gradually:
            message = (
                f"The warm-up comes again: at update {levels.starts[at]:,} the LR drops from {lr_before_drop:.3g} to "
                f"{lrs[at]:.3g}, and climbs once more."
            )
            fix = "Count the warm-up by the run's updates, such as global_step. A batch's index restarts in each epoch."
            # A sparse log of a fast cycle can look the same, but it would not stay at its top for several points.
            is_sure = levels.curve.resolution == 1 or levels.lengths[at - 1] > 2 * levels.curve.resolution
            yield _Flaw(("repeated_warmup",), "warning" if is_sure else "note", levels.starts[at], message, fix)
            return


def _drops_after_warm_up(levels: _Levels) -> Iterator[_Flaw]:
    """Find a decay that begins well below the LR at which the warm-up ended, as if it had been running since step 0.

    An example is 0.25, 0.5, 0.75, 1.0, 0.7, 0.69, 0.68. Only the curve's first drop can be the end of its warm-up.
    """
    lrs = levels.lrs
    for at in levels.drops(_DROP_FOR_A_NOTE)[:1]:
        has_only_risen = bool((levels.changes[1:at] > 0).all())
        ends_warm_up = levels.rise(at - 3, at - 1) and has_only_risen
        # The peak must last about as long as the level before it. A peak that is held and then dropped is a step decay.
        is_at_once = ends_warm_up and levels.lengths[at - 1] <= 1.5 * levels.lengths[at - 2]
        keeps_falling = at == len(lrs) - 1 or levels.changes[at + 1] < 0
        if is_at_once and keeps_falling and levels.is_sudden(at):
            message = (
                f"The warm-up ends in a drop: at update {levels.starts[at]:,} the LR goes from {lrs[at - 1]:.3g} to "
                f"{lrs[at]:.3g}."
            )
            base = levels.known.base_lr
            misses_peak = base is not None and levels.peak < _REACHES_BASE_LR * base
            if misses_peak:
                message += f" It never reaches its peak of {base:.3g}."
            fix = "Start the decay where the warm-up ends."
            fix += " With timm, pass warmup_prefix=True, and take the warm-up off t_initial."
            causes = ("jump", "peak_not_reached") if misses_peak else ("jump",)
            severity: Severity = "warning" if lrs[at] <= (1 - _DROP_FOR_A_WARNING) * lrs[at - 1] else "note"
            yield _Flaw(causes, severity, levels.starts[at], message, fix)


def _spikes(levels: _Levels) -> Iterator[_Flaw]:
    """Find a single update whose LR is far off a curve that is steady on both sides.

    An example is 0.5, 0.5, 0.5, 2.0, 0.5, 0.5, 0.5.
    """
    lrs = levels.lrs
    # An upward spike is the level before a drop, and a downward one is the level after it.
    for at in sorted({index for drop in levels.drops(_SPIKE_DROP) for index in (drop - 1, drop)}):
        is_single_update = levels.lengths[at] <= 1 and levels.curve.resolution <= 1  # a sparse log cannot show that
        if not (levels.are_whole(at - 1, at + 1) and is_single_update):
            continue
        around = [at - 1, at + 1]
        # A neighbour that is held only briefly does not show a steady curve, so the level beyond it must agree too.
        around += [far for near, far in ((at - 1, at - 2), (at + 1, at + 2)) if levels.lengths[near] < _STEADY_UPDATES]
        if levels.are_whole(min(around), max(around)) and 0 < lrs[around].max() <= _ABOUT_EQUAL * lrs[around].min():
            message = f"Update {levels.starts[at]:,} alone is at LR {lrs[at]:.3g}"
            message += f", between {lrs[at - 1]:.3g} and {lrs[at + 1]:.3g}."
            fix = "Look for a second place that sets the LR, or a boundary that the schedule's formula misses."
            yield _Flaw(("spike",), "warning", levels.starts[at], message, fix)
            return


def _climbs_late(levels: _Levels) -> Iterator[_Flaw]:
    """Find an LR that climbs far above its earlier peak, as when weight averaging begins with too high an LR.

    A warm-up climbs too, so the curve's early part must be over first. That part ends when the LR has fallen twice,
    which counts as a decay. Without a decay, it is the first level, if that is held for half of the run.
    """
    lrs = levels.lrs
    falls = np.flatnonzero(levels.changes < 0)
    # If the run's length is unknown, no level can be said to last for half of it.
    updates = levels.known.updates or (levels.curve.end if levels.known.judges_length else np.inf)
    is_flat_for_long = levels.lengths[0] >= max(_LEAST_FLAT_UPDATES, updates / 2)
    has_decay = len(falls) > 1
    if not levels.begins_run or not (has_decay or is_flat_for_long):
        return
    last_early_level = int(falls[1]) if has_decay else 0
    early_peak = lrs[: last_early_level + 1].max()
    if early_peak <= 0 or levels.peak < _CLIMB_FOR_A_NOTE * early_peak:
        return
    update = levels.starts[int(np.argmax(lrs > early_peak))]
    factor = levels.peak / early_peak
    message = f"From update {update:,} the LR climbs to {levels.peak:.3g}, {factor:.0f} times its earlier peak."
    fix = "Check the LR of the later phase, such as swa_lrs or a restart's factor."
    severity: Severity = "warning" if levels.peak >= _CLIMB_FOR_A_WARNING * early_peak else "note"
    yield _Flaw(("climbs_late",), severity, update, message, fix)


def _warms_up_at_once(levels: _Levels) -> Iterator[_Flaw]:
    """Find a warm-up of only a few updates in a long run, as when its length was given as a ratio or in epochs."""
    lrs = levels.lrs
    updates = levels.known.updates or levels.curve.end
    top = int(np.argmax(lrs >= _AT_THE_PEAK * levels.peak))  # the first level at the peak
    # A warm-up rises from a third of the peak or less. A sparse log cannot show how few updates that took.
    is_warm_up = top and levels.rise(0, top) and lrs[0] <= levels.peak / 3 and levels.curve.resolution == 1
    # The curve must go on after the top, or hold it for longer than the rise took. Otherwise it may still be rising.
    is_over = top < len(lrs) - 1 or levels.lengths[top] > levels.starts[top]
    is_instant = levels.starts[top] <= max(1, min(_INSTANT_WARMUP_UPDATES, _INSTANT_WARMUP_SHARE * updates))
    if levels.begins_run and is_warm_up and is_over and updates >= _LONG_RUN and is_instant:
        message = f"The warm-up is over at once: the LR is at its peak by update {levels.starts[top]:,} of {updates:,}."
        fix = "Give its length in updates, and not as a ratio or in epochs."
        yield _Flaw(("instant_warmup",), "note", levels.starts[top], message, fix)


def _misfits_the_run(levels: _Levels) -> Iterator[_Flaw]:
    """Find an LR that is next to 0 for the last third of the run, or is still rising at its end."""
    lrs = levels.lrs
    updates = levels.curve.end - levels.starts[0]
    if not levels.known.judges_length or updates < _LONG_RUN / 4:
        return
    last_useful = int(np.flatnonzero(np.abs(lrs) >= _AS_GOOD_AS_ZERO * levels.peak)[-1])
    collapses = last_useful < len(lrs) - 1 and levels.lengths[last_useful + 1 :].sum() >= updates / 3
    only_rises = len(lrs) > 4 and (levels.changes[1:] > 0).all()
    # A warm-up that has finished holds its last level for much longer than the level before.
    is_still_rising = only_rises and levels.lengths[-1] <= 2 * levels.lengths[-2]
    if collapses:
        update = levels.starts[last_useful + 1]
        message = f"From update {update:,} of {levels.curve.end:,} the LR is under a millionth of its peak."
        fix = "Make the decay as long as the run. Compute each LR from the base LR, and not from the one before."
        yield _Flaw(("collapses",), "warning", update, message, fix)
    elif is_still_rising and levels.begins_run:
        message = f"The LR is still rising when the run ends, at {lrs[-1]:.3g}, so the warm-up never reaches its peak."
        fix = "Shorten the warm-up, unless this was a trial."
        yield _Flaw(("peak_not_reached",), "note", levels.curve.end - 1, message, fix)


# The order decides which flaw is reported if a curve has several.
_RULES: tuple[Callable[[_Levels], Iterator[_Flaw]], ...] = (
    _explodes,
    _negative,
    _jumps_at_resume,
    _starts_high,
    _warms_up_again,
    _drops_after_warm_up,
    _spikes,
    _climbs_late,
    _misfits_the_run,
    _warms_up_at_once,
)


def never_moves(lr: float, reason: str, fix: str, severity: Severity) -> Finding:
    """Return the finding for a flat curve. No rule here gives it: only the scheduler shows that the LR should move."""
    message = f"The LR never moves from {lr:.3g}: {reason}."
    return _finding(_Flaw(("never_moves",), severity, 0, message, fix), Circumstances(), lr)
