"""A line tracer, which divides a step's time among the user's lines, so that a report can name the slow ones.

It uses ``sys.setprofile`` for calls and returns, and ``sys.settrace`` for lines, since an operator or a plain loop
makes no call. A sampling thread would get the GIL only when torch releases it, and so blame the tensor operation after
slow Python.

Time is cut into samples. The first event after ``INTERVAL_NS`` or more ends the open sample, and all of it is charged
to the line that ran just before that event (see ``_line_before``). Five things add to this:

- Submodules and stacks. The handlers track the running submodule and the call stack, and each sample carries both.
- GPU launches. Queuing a kernel is quick, so the sample would usually end on a later line, which would get the kernel's
  time. Hence any call long enough to have queued one is noted in ``_launch_line``, and the sample is ended early, when
  the user's next line begins or a submodule's call begins or ends.
- Autograd. It numbers its nodes as it makes them, and the tracer notes the line, submodule and stack at each number.
  In backward, hooks from autograd_graph.py pass those to ``enter_node``, and the node's time is charged to them.
- The tracer's own cost. It is estimated from the count of events, subtracted from the samples, and summed.
- The budget. That sum is checked after each sample, and the trace stops permanently near the limit. It is then "cut
  short", and remainder.py times the calls that were still running. Python is slower under any trace function, so a
  library's frames get line events too: otherwise a loop in one could run on without a check.

The handlers (``_on_*``) run at every event, so they leave all rare work to ``_slow_path``.
"""

import math
import os
import pprint
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Patches, never_compiled
from lightning_steptime.base.signals import from_signal_handler
from lightning_steptime.measure.clock.event_clock import EventClock
from lightning_steptime.measure.clock.samples import INTERVAL_NS, Sample
from lightning_steptime.measure.tracing.call_tree import CallTree
from lightning_steptime.measure.tracing.frames import (
    COMPILED_AUTOGRAD,
    FRAMEWORK,
    NOT_TRACEABLE,
    USERS,
    CodeLine,
    UserCode,
)
from lightning_steptime.measure.tracing.remainder import Remainder, running_calls
from lightning_steptime.measure.tracing.sampler import LONG_CALL_NS, MARGIN_IN_PYTHON, Sampler
from lightning_steptime.record.lines import NO_LINE, Line
from lightning_steptime.record.stacks import Stack

_PLAIN_PYTHON_NS = 15_000  # plain Python takes no longer between two events, apart from their own cost
_SHORTEST_LAUNCH_NS = 2_500  # a quicker call cannot have gone through the driver
_INTERVAL_IN_COSTS = 10  # so that taking samples adds a tenth at most
# What a line event costs, in units of a call's or a return's, as measured on Python 3.11.
_COST_OF_A_USERS_LINE = 2.4
_COST_OF_A_LIBRARYS_LINE = 0.6
_USABLE_BUDGET = 0.9  # the other tenth is for the last sample, and for turning the samples into a row
_LATEST_SAMPLES = 50  # enough to tell whether the loop in which a trace ends is tensor work


def is_thread_free() -> bool:
    """Tell whether no debugger, coverage tool or profiler is at work."""
    monitoring = getattr(sys, "monitoring", None)
    is_monitored = monitoring is not None and any(monitoring.get_tool(tool) for tool in range(6))  # all tool ids
    return sys.getprofile() is None and sys.gettrace() is None and not is_monitored


class Node(NamedTuple):
    """An autograd node that is about to run, with the line, the submodule and the stack that made it."""

    line: Line
    module: str
    stack: Stack
    is_in_python: bool
    """Whether it is a custom autograd function, whose own lines count as the node."""


class Tracer:
    """One trace, of a step, a part of a validation or a worker's batch.

    Its owner (``TracedSteps`` or ``WorkerLoop``) calls ``start``, then ``take`` at the end of each phase, and ``stop``.
    The tracer also stops by itself: near ``budget_ns``, at code that cannot be traced, or after an error of its own,
    which goes to ``on_fault``. ``event_ns`` is the cost of one event. ``clock`` is given only on a GPU.
    """

    def __init__(
        self,
        now: Callable[[], int],
        user_code: UserCode,
        event_ns: float,
        budget_ns: float,
        on_fault: Callable[[Exception], None],
        clock: EventClock | None = None,
        module_paths: dict[int, str] | None = None,
        call_tree: CallTree | None = None,
    ) -> None:
        self._now = now
        self._user_code = user_code
        self._event_ns = event_ns
        self._budget_ns = budget_ns
        self._clock = clock
        self._pid = os.getpid()
        self._sampler = Sampler(now, event_ns, clock)
        self._launch_ns = _SHORTEST_LAUNCH_NS + event_ns if clock else math.inf
        self._plain_python_ns = _PLAIN_PYTHON_NS + MARGIN_IN_PYTHON * _COST_OF_A_USERS_LINE * event_ns
        self._kinds = user_code.kinds  # by the id of a function's code: FRAMEWORK, USERS and so on
        self._running: dict[int, CodeLine] = {}  # by frame id, the current line of each user's frame, outermost first
        self._adopted: set[int] = set()  # the ids of the user's frames that were running before the trace
        self._remainder: Remainder | None = None  # times the calls that outlast the trace
        self._revisable_samples: list[Sample] = []  # already handed out, but `take` may yet clear their submodule
        self._event_at = now()  # the time of the last event
        self._next_sample: float = self._event_at + INTERVAL_NS  # the time at which the open sample is due to end
        self.events = 0.0  # their count so far, weighted by their cost
        self.is_stopped = False
        self.origins: dict[int, tuple[CodeLine | None, int]] = {}
        """By autograd's node number, the user's line and the module's id that made the nodes from that one on."""
        self.stack_origins: dict[int, CallTree] = {}
        """By autograd's node number, the stack that made the nodes from that one on."""
        self._root = CallTree() if call_tree is None else call_tree
        self._stacks: dict[int, CallTree] = {}  # by the id of each frame that has begun during the trace
        self._stack_now = self._root
        self.runs: dict[tuple[CodeLine, int], int] = {}
        """How often each of the user's lines has run within each submodule, which is given by its id."""
        self.node_hooks = Patches()
        """The hooks on autograd nodes. They are removed when the trace stops, or before compiled autograd runs."""
        self.has_met_compiled_autograd = False
        self.module_paths = module_paths or {}
        self._module_code = internals.MODULE_RUN.get().__code__ if module_paths else None
        self._modules = [0]  # the ids of the running submodules, outermost first, after a 0 that stands for none
        self._node: Node | None = None  # the autograd node that is running
        self._frames_around_node = 0  # how many of the user's frames were running when that node began
        self._launch_line: Line | None = None  # the line that may have queued a kernel in the open sample
        self._launch_stack = self._root  # the stack at that launch
        self._next_node_number = internals.NEXT_NODE_NUMBER.get()

        def guarded(method: Callable[..., None], *arguments: Any) -> None:
            try:
                method(self, *arguments)
            except Exception as error:  # it would surface in the user's code
                self.stop()
                if from_signal_handler(error):
                    raise
                on_fault(error)

        # The handlers call no other Python function, since torch.compile would try to compile it.
        self._slow_path = guarded
        if "torch._dynamo" in sys.modules:  # a spawned loader worker need not import it
            self._slow_path = never_compiled(guarded)
            for handler in (self._on_call, self._on_line, self._on_library_line, self._on_new_frame):
                internals.DYNAMO_SKIP_CODE.get()(handler.__code__)
        self._profile = self._on_call
        self._trace = self._on_new_frame
        self._users_trace = self._on_line
        self._library_trace = self._on_library_line

    @property
    def spent_ns(self) -> float:
        """The most that the tracing can have cost so far."""
        return self._sampler.spent_ns

    def runs_by_line(self) -> Counter[CodeLine]:
        runs: Counter[CodeLine] = Counter()
        for (line, _), count in self.runs.items():
            runs[line] += count
        return runs

    def start(self) -> None:
        """Trace the calling thread. Autograd's thread may be traced as well, since the training thread waits for it."""
        if not self.is_stopped and is_thread_free():
            sys.settrace(self._trace)
            sys.setprofile(self._profile)

    def adopt_running_calls(self) -> None:
        """Follow the lines of the user's functions that are running already, such as a plain training loop."""
        frames = []
        for frame, _ in traceback.walk_stack(None):
            function = self._user_code.function_of(frame)
            if function.is_loop:  # a framework's loop: the user's frames above it only wait for it
                break
            if function.is_users and frame.f_trace is None:
                frames.append(frame)
        for frame in reversed(frames):
            self._user_code.classify(frame)
            if self._kinds[id(frame.f_code)] == USERS:
                frame.f_trace = self._users_trace
                self._running[id(frame)] = (id(frame.f_code), frame.f_lineno)
                self._adopted.add(id(frame))

    def release_running_calls(self) -> None:
        """Remove our handler from the adopted frames, which may run for as long as the script does."""
        for frame, _ in traceback.walk_stack(None) if self._adopted else ():
            if id(frame) in self._adopted and getattr(frame.f_trace, "__module__", "").startswith(__package__):
                frame.f_trace = None
        self._adopted.clear()

    def leave_thread(self) -> None:
        """Stop tracing the calling thread. Whatever has taken our place meanwhile, such as a debugger, stays."""
        if sys.getprofile() is self._profile:
            sys.setprofile(None)
        if sys.gettrace() is self._trace:
            sys.settrace(None)

    def stop(self) -> None:
        """Stop permanently. A handler that the user's code puts back later removes itself at its first event."""
        self.is_stopped = True
        self._next_sample = -math.inf
        self.leave_thread()
        self.node_hooks.close()

    def take(self) -> list[Sample]:
        """End the open sample, and return the samples since the last call. Call it from a traced thread.

        A trace that is cut short has seen only the model's first layers, which would look like the costliest. So its
        samples lose their submodule. That includes samples returned earlier, which are changed in place, if a function
        that the user's code entered during the trace has been running ever since.
        """
        if not self.is_stopped:
            self._charge(self._launch_line or (self._node.line if self._node else NO_LINE), self._now())
        samples = self._sampler.take()
        self._revisable_samples += samples
        if self.is_stopped:
            for sample in self._revisable_samples:
                sample.module = None
            samples += self._samples_after_stop()
            self.release_running_calls()
        if self.is_stopped or self._running.keys() <= self._adopted:  # or every call begun in the trace has returned
            self._revisable_samples = []
        return samples

    def _samples_after_stop(self) -> list[Sample]:
        """Return the samples for the time since the trace stopped."""
        self._remainder = self._remainder or Remainder(self._now, self._sampler.began)
        samples = self._remainder.take()
        if self._clock:  # the host's time says nothing of what tensor work takes on a device
            return [sample for sample in samples if not sample.line.is_tensor_work]
        return samples

    def discount(self, since: int, *most_ns: int) -> None:
        """Leave the time from ``since`` until now out of the open sample. See ``Sampler.discount`` for ``most_ns``."""
        self._sampler.discount(since, *most_ns)
        self._event_at = self._now()

    def enter_node(self, node: Node | None) -> None:
        """End the sample of the autograd node that has been running, and begin ``node``'s. None ends the pass."""
        self._slow_path(Tracer._enter_node, node)

    def _enter_node(self, node: Node | None) -> None:
        at = self._now()
        events = self.events
        if self._may_go_on():
            # This method is itself traced. Its time is left out whole, so its events must not count as well.
            self.events = events
            self._charge(self._node.line if self._node else NO_LINE, at, at - self._event_at, is_torch_call=True)
            self.events = events
        self._node = node
        self._frames_around_node = len(self._running)

    def _pass_module(self, frame: FrameType, event: str) -> None:
        """Note that a module's call begins or ends. A module that is no part of the model counts as its caller."""
        began = self._now()
        self._end_launch()
        if event == "call":
            module = id(frame.f_locals["self"])
            self._modules.append(module if module in self.module_paths else self._modules[-1])
        elif len(self._modules) > 1:
            self._modules.pop()
        line = next(reversed(self._running.values()), None)
        self.origins[self._next_node_number()] = (line, self._modules[-1])
        self.discount(max(began, self._event_at))

    def _end_launch(self) -> None:
        """End the sample if it may have queued a kernel, whose time must not go to the next line or submodule."""
        if self._launch_line and self._may_go_on():
            self._charge(self._launch_line, self._now())

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle a call or a return, as the ``sys.setprofile`` function."""
        self.events += 1
        at = self._now()
        # A sample is due, or code outside a framework has run long enough since the last event to have made a launch.
        if at >= self._next_sample or (
            at - self._event_at >= self._launch_ns
            and self._kinds.get(id(((frame.f_back or frame) if event == "call" else frame).f_code)) != FRAMEWORK
        ):
            self._slow_path(Tracer._sample, frame, event, argument, at)
        else:
            self._event_at = at
        # FRAMEWORK and LIBRARY, the kinds below USERS, need nothing. The default sends an unclassified function to
        # `_enter_function`, which classifies it.
        if event == "call" and (kind := self._kinds.get(id(frame.f_code), NOT_TRACEABLE)) >= USERS:
            if kind != USERS:
                self._slow_path(Tracer._enter_function, frame)
            elif frame.f_trace is self._library_trace:
                frame.f_trace = self._users_trace
        elif frame.f_code is self._module_code and event in ("call", "return"):
            self._slow_path(Tracer._pass_module, frame, event)
        if event == "call":  # from here on, keep track of the current stack
            caller = self._stacks.get(id(frame.f_back), self._root)
            if id(frame.f_code) not in caller:
                self._slow_path(Tracer._add_call, caller, frame)
            current = self._stacks[id(frame)] = caller.get(id(frame.f_code), caller)
        elif event == "return":
            self._stacks.pop(id(frame), None)
            current = self._stacks.get(id(frame.f_back), self._root)
        else:
            return
        if current is not self._stack_now:
            self._stack_now = self.stack_origins[self._next_node_number()] = current

    def _add_call(self, caller: CallTree, frame: FrameType) -> None:
        began = self._now()
        caller.add(frame, self._user_code)
        self.discount(began)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle a line, a return or an exception in one of the user's frames, as its ``f_trace``."""
        if self.is_stopped:
            frame.f_trace = None
            self._slow_path(Tracer.leave_thread)
            return
        self.events += _COST_OF_A_USERS_LINE
        if event == "return":  # `_on_call` gets the same return just after this, and times it
            self._running.pop(id(frame), None)
            self.origins[self._next_node_number()] = (next(reversed(self._running.values()), None), self._modules[-1])
            return
        if event == "line":
            at = self._now()
            if at >= self._next_sample or at - self._event_at >= self._launch_ns:
                self._slow_path(Tracer._sample, frame, event, argument, at)
            else:
                self._event_at = at
            if self._launch_line is not None:
                self._slow_path(Tracer._end_launch)
        self._running[id(frame)] = line = (id(frame.f_code), frame.f_lineno or 0)  # some instructions have no line
        self.origins[self._next_node_number()] = origin = (line, self._modules[-1])
        self.runs[origin] = self.runs.get(origin, 0) + 1

    def _on_library_line(self, frame: FrameType, event: str, argument: Any) -> None:
        self.events += _COST_OF_A_LIBRARYS_LINE
        if event == "line" and (at := self._now()) >= self._next_sample:
            self._slow_path(Tracer._sample, frame, event, argument, at)

    def _on_new_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Return the handler for the frame's lines. ``_on_call`` comes next, and replaces it in the user's frames."""
        if self.is_stopped:
            self._slow_path(Tracer.leave_thread)
            return None
        return self._library_trace

    def _enter_function(self, frame: FrameType) -> None:
        """Classify a function at its first call, and stop or adjust the trace if its kind requires that."""
        code = frame.f_code
        if id(code) not in self._kinds:
            began = self._now()
            self._user_code.classify(frame)
            self.discount(began)
        kind = self._kinds[id(code)]
        if kind == NOT_TRACEABLE:
            self.stop()
        elif kind == COMPILED_AUTOGRAD:
            self.has_met_compiled_autograd = True
            self.node_hooks.close()
        elif kind == USERS and frame.f_trace is self._library_trace:
            frame.f_trace = self._users_trace
        elif code is self._module_code:
            self._pass_module(frame, "call")

    def _charge(self, line: Line, until: int, call_ns: int = 0, is_torch_call: bool = False) -> None:
        """End the open sample at ``until``, charge it to ``line``, set when the next is due, and check the budget."""
        stack = (self._launch_stack if line is self._launch_line else self._stack_now).stack
        if self._node and line is self._node.line:
            stack = self._node.stack
        self._sampler.charge(line, self._module_path(), stack, until, self.events, call_ns, is_torch_call)
        self._launch_line = None
        self._event_at = self._now()
        interval = max(INTERVAL_NS, _INTERVAL_IN_COSTS * (self._event_at - until))
        self._next_sample = self._event_at + min(interval, LONG_CALL_NS)
        if self.spent_ns > _USABLE_BUDGET * self._budget_ns:
            self._stop_at_budget()

    def _stop_at_budget(self) -> None:
        """Stop, and let the calls that are running be timed to their ends."""
        self.stop()
        latest = self._sampler.samples[-_LATEST_SAMPLES:]
        calls = list(running_calls(_traced_frame(), self._user_code, self.runs_by_line(), latest))
        now = self._now()
        latest[-1].tracing_ns += now - self._sampler.began
        self._remainder = Remainder(self._now, now)
        for frame, call in calls:
            self._remainder.watch(frame, call._replace(stack=self._stacks.get(id(frame), self._root).stack))

    def _module_path(self) -> str:
        """Return the submodule to charge. In backward that is the node's, unless checkpointing reruns a forward."""
        if self._node and len(self._modules) == 1:
            return self._node.module
        return self.module_paths.get(self._modules[-1], "")

    def _may_go_on(self) -> bool:
        """Tell whether to keep tracing. Stop under a debugger, in a forked child, or when CUDA events run short."""
        must_stop = self.is_stopped or os.getpid() != self._pid or sys.gettrace() is not self._trace
        if must_stop or (self._clock and self._clock.is_short_of_events()):
            self.stop()
        return not self.is_stopped

    def _sample(self, frame: FrameType, event: str, argument: Any, at: int) -> None:
        """End the sample if it is due. Otherwise only note the line that may have queued a kernel."""
        if self.is_stopped:
            self.leave_thread()
        if self.is_stopped or not self._may_go_on():
            return
        call_ns = at - self._event_at
        line, is_torch_call = self._line_before(frame, event, argument, call_ns)
        if at < self._next_sample:  # not due, so we are here for a possible launch
            self._sampler.follow_queue()
            if line.is_tensor_work or not self._launch_line:
                self._launch_line = line
                self._launch_stack = self._stack_now
            self.discount(at)
            return
        if self._launch_line and self._launch_line.place == line.place and call_ns < INTERVAL_NS:
            line = self._launch_line  # the same source line: name its launch, and not the short call that came after
        self._charge(line, at, call_ns, is_torch_call)

    def _line_before(self, frame: FrameType, event: str, argument: Any, call_ns: int) -> tuple[Line, bool]:
        """Return the line to charge for the ``call_ns`` since the last event, and whether they were spent inside torch.

        Outside backward, the time is charged:
        - to the user's innermost line on the stack, because that is the line that the user can change;
        - to no line, if the user has no frame there, or inside ``GradScaler``, whose work is not its caller's fault.

        While an autograd node runs, the time is charged:
        - to the forward line that made the node, because the line that calls ``backward`` explains nothing;
        - to that forward line also inside the user's custom autograd function, because its code is the node's work;
        - but to the custom function's own line for a long torch call on a GPU, because that line may be waiting for
          the device, and also if the forward line is unknown;
        - to the user's own line in any other code that the node calls, such as a hook, because that is extra work.
        """
        busy = (frame.f_back or frame) if event == "call" else frame  # before a call, the caller was running
        running = self._running.get(id(frame)) if event == "line" else None
        previous_line_number = running[1] if running else None  # at a line event, the frame is on the next line already
        place, call = self._user_code.line_in(busy, previous_line_number)
        if event in ("c_return", "c_exception"):
            package = _package_of(argument)
            call = call or f"{package.lstrip('_')}.{argument.__name__}"
            is_torch_call = is_tensor_work = package == "torch"
        else:
            # An operator such as `a @ b` makes no event, and shows only as a long gap between two. Take it for tensor
            # work in the user's own code (where `call` is empty), and in a module that imports torch.
            is_torch_call = False
            is_tensor_work = call_ns > self._plain_python_ns and (not call or "torch" in busy.f_globals)
        if str(busy.f_globals.get("__name__")).startswith("torch"):
            is_torch_call = True
        if node := self._node:
            is_in_hook = len(self._running) > self._frames_around_node or self._kinds.get(id(frame.f_code)) == USERS
            may_wait = self._clock is not None and is_torch_call and call_ns >= LONG_CALL_NS
            if not (place and is_in_hook):
                return node.line, True
            if node.is_in_python and node.line.place and not may_wait:
                return node.line, is_torch_call
        if not place or "grad_scaler" in frame.f_code.co_filename:
            return NO_LINE, is_torch_call
        return Line(place, call, is_tensor_work or is_torch_call or call.startswith("torch")), is_torch_call


def _traced_frame() -> FrameType | None:
    """Return the frame whose event is being handled: the caller of the outermost frame of this file.

    The first frame outside this file will not do, since ``never_compiled`` puts a wrapper of torch's among ours.
    """
    traced = None
    # From the caller on: a frame that referred to itself would keep the user's frames, and their tensors, alive.
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals is globals():
            traced = frame.f_back
    return traced


def _package_of(function: Any) -> str:
    """Return the package of a built-in function, or of the class that has the built-in method."""
    if module := function.__module__:
        return str(module).partition(".")[0]
    owner = getattr(function, "__self__", None)
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    defining = [kind for kind in kinds if function.__name__ in vars(kind)] or kinds[:1]
    return str(defining[-1].__module__).partition(".")[0]


def cost_of_an_event(now: Callable[[], int]) -> float:
    """Measure the nanoseconds that one tracer event costs, by running some library code untraced and then traced.

    Calls of an empty function would give too low a figure.
    """

    def calls() -> int:
        began = now()
        pprint.saferepr([{"numbers": [1, 2, 3]}] * 3)
        return now() - began

    plain = min(calls() for _ in range(5))
    tracer = Tracer(now, UserCode([]), event_ns=0, budget_ns=math.inf, on_fault=lambda error: None)
    try:
        tracer.start()
        # The median of three runs, each without the time for taking samples. `tracer.events` counts all three.
        traced = sorted(calls() - sum(sample.tracing_ns for sample in tracer.take()) for _ in range(3))[1]
    finally:
        tracer.stop()
    return max(0, traced - plain) / max(1, tracer.events / 3)
