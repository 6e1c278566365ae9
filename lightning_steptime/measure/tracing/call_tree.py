"""Caches the call stacks that the tracer has seen, without the functions that would tell a user nothing.

The tracer needs the current stack at every call, and building it anew would cost too much.
"""

from types import FrameType

from lightning_steptime.measure.tracing.frames import Function, UserCode
from lightning_steptime.record.stacks import Call, Stack

_MAX_DEPTH = 16
# These modules run the loop, or lie between a call and the function that it is meant for.
_PLUMBING = (
    *("lightning.", "lightning_", "pytorch_lightning", "accelerate", "transformers.modeling_layers"),
    *("torch._", "torch.amp", "torch.autograd", "torch.distributed", "torch.optim", "torch.utils.checkpoint"),
    *("torch.nn.modules.module", "torch.nn.modules.container", "torch.nn.parallel"),
    *("torch.utils.data._utils.fetch", "torch.utils.data.dataloader", "contextlib", "functools"),
)
_LOGGING = ("LightningModule.log", "LightningModule.log_dict")


class CallTree(dict[int, "CallTree"]):
    """One call stack, as a node in the tree of all stacks seen so far.

    ``tree[id(code)]`` is the node after a call of that function: a longer stack, the same node if the function is not
    worth naming, or the empty root if the function is a Trainer's or a loader's own loop.
    """

    def __init__(self, stack: Stack = (), root: "CallTree | None" = None) -> None:
        self.stack = stack
        self._root = self if root is None else root

    def add(self, frame: FrameType, user_code: UserCode) -> None:
        """Add the entry for this frame's function. ``user_code`` keeps the code alive, so that its id is not reused."""
        function = user_code.function_of(frame)
        call = Call(f"{function.path}:{frame.f_code.co_firstlineno}", function.name, function.is_users)
        tree = self
        if function.is_loop:
            tree = self._root
        elif self._is_worth_naming(call, function, str(frame.f_globals.get("__name__"))):
            tree = CallTree((*self.stack, call), self._root)
        self[id(frame.f_code)] = tree

    def _is_worth_naming(self, call: Call, function: Function, module: str) -> bool:
        is_expression = call.method.startswith("<") and call.method != "<lambda>"
        if is_expression or len(self.stack) >= _MAX_DEPTH or call in self.stack:
            return False
        if call.is_users:
            return True
        caller = self.stack[-1] if self.stack else None
        if caller and not (caller.is_users or caller.is_composing):  # leave out a library's inner calls
            return False
        is_private = call.method.startswith("_") and not call.method.endswith("__")
        is_plumbing = module.startswith(_PLUMBING) and call.name not in _LOGGING
        return bool(function.call) and not (is_private or is_plumbing)
