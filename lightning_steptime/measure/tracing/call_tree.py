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
    """Stands for one stack, and maps the id of a function's code to the stack that a call of it gives."""

    def __init__(self, stack: Stack = (), root: "CallTree | None" = None) -> None:
        self.stack = stack
        self._root = self if root is None else root

    def add(self, frame: FrameType, user_code: UserCode) -> None:
        """Cache the stack that a call of this frame's function gives. ``user_code`` keeps its code's id valid."""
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
