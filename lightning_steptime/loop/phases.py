"""Marks where set-up, the forward pass and validation begin and end, none of which is one call in a plain loop.

A mark is a timestamped event. A boundary often shows only later: a batch was the first of training if a backward pass
follows it. So each candidate gets a provisional ``_MAYBE_`` mark, which has no effect unless ``Timeline.replace_last``
later turns it into a real mark with the same time. That returns False if the provisional mark is no longer there.
"""

from typing import Any

from lightning_steptime.base import internals
from lightning_steptime.measure.clock.marks import ENTER, LEAVE, NOTE, ON_HOST, ROW_END, STEP_LOOP, Mark, Span
from lightning_steptime.measure.clock.timeline import Timeline

_SETUP = Span("setup")
_FORWARD = Span("forward")
_VALIDATION = Span("validation")
_ENTER_FORWARD = Mark(ENTER, _FORWARD)
_LEAVE_FORWARD = Mark(LEAVE, _FORWARD)

_MAYBE_SETUP_ENDS = Mark(NOTE, "set-up may end", ON_HOST)
_MAYBE_STEPS_BEGIN = Mark(NOTE, "the steps may begin", ON_HOST)
_MAYBE_FORWARD_BEGINS = Mark(NOTE, "forward may begin", ON_HOST)
_MAYBE_FORWARD_ENDS = Mark(NOTE, "forward may end")
_MAYBE_EPOCH_ENDS = Mark(NOTE, "an epoch may end, or a validation begin")

# What loops do to a loss that the model has returned: they scale it, add others to it, and average it.
_SCALING_NODES = ("MulBackward", "DivBackward", "AddBackward", "SubBackward", "NegBackward", "ToCopyBackward")
_MAX_SCALING_NODES = 8
_LONGEST_PAUSE_NS = 1_000_000_000  # with more between a batch and its use, that batch was only looked at


class Phases:
    """Tracks whether a run is in set-up, a forward pass or a validation, and marks each change.

    The ``StepFinder`` and ``Loaders`` drive it. For each batch they call ``after_phase`` (the fetch has ended),
    ``enter_forward``, ``after_model`` and ``before_backward``. The middle two are missing if no module call is seen.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.is_training = False
        """Whether set-up is over. It stays True during a validation."""
        self.is_in_forward = False
        self.is_validating = False
        self._timeline = timeline
        self._next_node_number = internals.NEXT_NODE_NUMBER.get()
        self._node_at_return: int | None = None  # autograd numbers its nodes; those from here on came after the model
        self._candidate_active_ns: int | None = None  # if there is a candidate for set-up's end: the latest activity
        self._has_called_model = False
        self._timeline.mark(Mark(ENTER, _SETUP))

    def may_begin_training(self, discard_earlier: bool) -> None:
        """Mark a candidate for the end of set-up. An earlier one is kept, unless discarded or followed by a pause."""
        if self.is_training:
            return
        now = self._timeline.clock.now()
        if discard_earlier or self._candidate_active_ns is None or now - self._candidate_active_ns > _LONGEST_PAUSE_NS:
            self.leave_forward()
            self._timeline.mark(_MAYBE_SETUP_ENDS)
            self._timeline.mark(_MAYBE_STEPS_BEGIN)
        self._candidate_active_ns = now

    def begin_training(self) -> None:
        """End set-up at the latest candidate, or now if there is none."""
        if self.is_training:
            return
        self.is_training = True
        for provisional, mark in (
            (_MAYBE_SETUP_ENDS, Mark(LEAVE, _SETUP)),
            (_MAYBE_STEPS_BEGIN, Mark(ENTER, STEP_LOOP)),
        ):
            if self._candidate_active_ns is None or not self._timeline.replace_last(provisional, mark):
                self._timeline.mark(mark)

    def after_phase(self) -> None:
        """Note that a forward pass begins here, unless a module is seen to be called."""
        self._has_called_model = False
        if self._candidate_active_ns is not None and not self.is_training:
            self._candidate_active_ns = self._timeline.clock.now()
        self._timeline.mark(_MAYBE_FORWARD_BEGINS)

    def enter_forward(self) -> None:
        self._has_called_model = True
        self._node_at_return = None
        if not self.is_in_forward:
            self.is_in_forward = True
            self._timeline.mark(_ENTER_FORWARD)

    def after_model(self) -> None:
        """Note the return of the outermost module. The forward pass ends here if that has computed the loss too."""
        self._node_at_return = self._next_node_number()
        if self._candidate_active_ns is not None and not self.is_training:
            self._candidate_active_ns = self._timeline.clock.now()
        self._timeline.mark(_MAYBE_FORWARD_ENDS)

    def leave_forward(self) -> None:
        if self.is_in_forward:
            self.is_in_forward = False
            self._timeline.mark(_LEAVE_FORWARD)

    def before_backward(self, loss: Any) -> None:
        """End the forward pass, which includes the loss, and correct its bounds.

        If no module call was seen, as with a compiled function, it began where the phase before it ended. If the model
        has returned the loss itself, it ended at that return. Otherwise it ends now.
        """
        timeline = self._timeline
        returned_at = self._node_at_return
        self._node_at_return = None
        if not self._has_called_model:
            self.is_in_forward = timeline.replace_last(_MAYBE_FORWARD_BEGINS, _ENTER_FORWARD)
        elif self.is_in_forward and returned_at is not None and _is_only_scaled(loss, returned_at):
            self.is_in_forward = not timeline.replace_last(_MAYBE_FORWARD_ENDS, _LEAVE_FORWARD)
        self.leave_forward()

    def before_loader_start(self) -> None:
        """Note the start of a loader whose first batch will show whether it begins an epoch or a validation."""
        self._timeline.mark(_MAYBE_EPOCH_ENDS)

    def end_epoch(self) -> None:
        """End the epoch at the latest start of a loader."""
        if not self._timeline.replace_last(_MAYBE_EPOCH_ENDS, ROW_END, {"epoch_end": 1}):
            self._timeline.mark(ROW_END, {"epoch_end": 1})

    def enter_validation(self, since_loader_start: bool = False) -> None:
        if self.is_validating:
            return
        self.leave_forward()
        self.is_validating = True
        if not self.is_training:
            self._candidate_active_ns = None
            self._timeline.mark(Mark(LEAVE, _SETUP))
        enter = Mark(ENTER, _VALIDATION)
        if not (since_loader_start and self._timeline.replace_last(_MAYBE_EPOCH_ENDS, enter)):
            self._timeline.mark(enter)

    def leave_validation(self) -> None:
        if not self.is_validating:
            return
        self.leave_forward()
        self.is_validating = False
        self._timeline.mark(Mark(LEAVE, _VALIDATION))
        if not self.is_training:
            self._timeline.mark(Mark(ENTER, _SETUP))


def _is_only_scaled(loss: Any, first_node_number: int) -> bool:
    """Tell whether all autograd nodes made since the model returned merely scale the loss, so the model computed it."""
    nodes = [loss.grad_fn if loss is not None else None]
    for node in nodes:  # the list grows as the graph is walked
        if node is not None and internals.NODE_NUMBER.of(node)() >= first_node_number:
            if len(nodes) > _MAX_SCALING_NODES or not node.name().startswith(_SCALING_NODES):
                return False
            nodes += [following for following, _ in node.next_functions]
    return True
