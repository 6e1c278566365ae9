"""Marks where set-up, the forward pass, an epoch and validation begin and end in a plain PyTorch loop.

A mark is a timestamped event on the run's timeline, such as "enter forward". In a plain loop none of these phases is
one call that could be wrapped, and a boundary often shows only later. Take this script:

    next(iter(loader))      # a look at one batch, which is still set-up
    for batch in loader:    # set-up ends here...
        loss = model(batch)
        loss.backward()     # ...but only this shows it

So each moment that may be a boundary gets a provisional ``_MAYBE_`` mark, which has no effect. Once the boundary is
certain, ``Timeline.replace_last`` turns the latest such mark into a real one with the same time. The timeline is
emptied from time to time, so the provisional mark may be gone, and ``replace_last`` then returns False.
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

# On a GPU, an ON_HOST mark reads only the host's clock, which is cheaper than the default of recording a CUDA event.
_MAYBE_SETUP_ENDS = Mark(NOTE, "set-up may end", ON_HOST)
_MAYBE_STEPS_BEGIN = Mark(NOTE, "the steps may begin", ON_HOST)
_MAYBE_FORWARD_BEGINS = Mark(NOTE, "forward may begin", ON_HOST)
_MAYBE_FORWARD_ENDS = Mark(NOTE, "forward may end")
_MAYBE_EPOCH_ENDS = Mark(NOTE, "an epoch may end, or a validation begin")

# What loops do to a loss that the model has returned: they scale it, add others to it, and average it.
_SCALING_NODES = ("MulBackward", "DivBackward", "AddBackward", "SubBackward", "NegBackward", "ToCopyBackward")
_MAX_SCALING_NODES = 8  # with more autograd nodes than this to look at, the loop is taken to compute the loss
_LONGEST_PAUSE_NS = 1_000_000_000  # see `may_begin_training`


class Phases:
    """Tracks whether a run is in set-up, a forward pass or a validation, and marks each change.

    The ``StepFinder`` and ``Loaders`` drive it. For each batch they call ``after_phase`` (the fetch has ended),
    ``enter_forward``, ``after_model`` and ``before_backward``. The middle two are missing if no module call is seen.
    During set-up they also call ``may_begin_training`` at each loader start, fetch and model call that could open the
    first step, and ``begin_training`` once training is certain.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.is_training = False
        """Whether set-up is over. It stays True during a validation."""
        self.is_in_forward = False
        self.is_validating = False
        self._timeline = timeline
        # Autograd numbers its nodes as it makes them. This function returns the number that the next node will get.
        self._next_node_number = internals.NEXT_NODE_NUMBER.get()
        self._node_at_return: int | None = None  # that number when the model returned, or None if it has not
        # The candidate is the moment at which set-up is now thought to have ended. This is the time of the latest fetch
        # or model call since then, or None if there is no candidate.
        self._candidate_active_ns: int | None = None
        self._has_called_model = False  # since the last `after_phase`
        self._timeline.mark(Mark(ENTER, _SETUP))

    def may_begin_training(self, discard_earlier: bool) -> None:
        """Make this moment the candidate for the end of set-up, unless it continues what an earlier candidate began.

        A first step is a chain, such as a loader's start, a fetch and a model call, and set-up ends at the first link.
        So an earlier candidate stays, with two exceptions. The caller may know that a new chain begins, as at a new
        pass over a loader, and set ``discard_earlier``. Or nothing has happened for over a second, which suggests that
        the earlier batch was only looked at.
        """
        if self.is_training:
            return
        now = self._timeline.clock.now()
        if discard_earlier or self._candidate_active_ns is None or now - self._candidate_active_ns > _LONGEST_PAUSE_NS:
            self.leave_forward()
            # Two real marks will be needed: one leaves set-up, and one enters STEP_LOOP, the span around all steps.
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
        """Note that a fetch, backward pass, update, validation or checkpoint has ended.

        If no module call is seen before the next backward pass, the forward pass is taken to have begun here.
        """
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
        # `is_in_forward` becomes True here if the forward pass is still open, and `leave_forward` then ends it now.
        if not self._has_called_model:
            self.is_in_forward = timeline.replace_last(_MAYBE_FORWARD_BEGINS, _ENTER_FORWARD)
        elif self.is_in_forward and returned_at is not None and _is_only_scaled(loss, returned_at):
            self.is_in_forward = not timeline.replace_last(_MAYBE_FORWARD_ENDS, _LEAVE_FORWARD)
        self.leave_forward()

    def before_loader_start(self) -> None:
        """Note the start of a loader whose first batch will show whether it begins an epoch or a validation."""
        self._timeline.mark(_MAYBE_EPOCH_ENDS)

    def end_epoch(self) -> None:
        """End the epoch at the latest start of a loader, or now if that mark is gone.

        ``ROW_END`` closes the current row of the record, and the dict is a column that flags the row as an epoch's end.
        """
        if not self._timeline.replace_last(_MAYBE_EPOCH_ENDS, ROW_END, {"epoch_end": 1}):
            self._timeline.mark(ROW_END, {"epoch_end": 1})

    def enter_validation(self, since_loader_start: bool = False) -> None:
        """Begin a validation: now, or with ``since_loader_start`` back at the latest ``before_loader_start``."""
        if self.is_validating:
            return
        self.leave_forward()
        self.is_validating = True
        if not self.is_training:
            # Set-up keeps the time of every span inside it, so it is interrupted until `leave_validation`. What looked
            # like the start of training has led to a validation, so the candidate is dropped.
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
    """Tell whether the model computed the loss, and the loop has at most scaled it since the model returned.

    The nodes from ``first_node_number`` on were made after that return. ``model(batch) / 4`` has made only a
    DivBackward node since, and gives True. ``cross_entropy(model(x), y)`` has made other nodes, and gives False.
    """
    nodes = [loss.grad_fn if loss is not None else None]
    for node in nodes:  # the list grows as the graph is walked
        if node is not None and internals.NODE_NUMBER.of(node)() >= first_node_number:
            if len(nodes) > _MAX_SCALING_NODES or not node.name().startswith(_SCALING_NODES):
                return False
            nodes += [following for following, _ in node.next_functions]
    return True
