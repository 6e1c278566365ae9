"""Notices the first module call of a forward pass in a plain loop, at no cost for the modules inside it."""

from contextlib import suppress

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, Observer, Patches, observed


class ModuleHook:
    """A global forward pre-hook that is registered only while a forward pass is awaited.

    A global hook costs microseconds for each submodule, and ``torch.compile`` compiles differently while there is one.
    So the ``StepFinder`` calls ``expect_call`` after each phase, and ``remove`` at the first module call that follows.
    The hook also removes itself before any compiling. ``install`` comes first, and ``switch_off`` is final.
    """

    def __init__(self) -> None:
        self.is_awaited = True
        """Whether the next call of a module would begin a phase."""
        self._hooks: dict[object, Function] = {}
        self._hook: Function | None = None
        self._is_optional = False

    def install(self, before_module: Observer, before_compiled_module: Observer, patches: Patches) -> None:
        self._hooks = internals.GLOBAL_FORWARD_PRE_HOOKS.get()
        self._hook = observed(_no_hook, before_module)
        patches.callback(self.switch_off)
        compiled_module = internals.COMPILED_MODULE.get()
        # A compiled module's own `__call__` warns if there is a global hook, so we must get in ahead and remove ours.
        if "__call__" in vars(compiled_module):
            patches.observe(compiled_module, "__call__", before_compiled_module)
        self._dynamo_callbacks = internals.DYNAMO_CALLBACKS.get()
        patches.callback(self._remove_callback)
        self.expect_call()

    def expect_call(self, is_optional: bool = False) -> None:
        """Register the hook. ``is_optional`` means that a phase is under way, and no further call need come in it."""
        self.is_awaited = True
        self._is_optional = is_optional
        if self._hook and id(self) not in self._hooks:
            self._hooks[id(self)] = self._hook
            if self._before_compiling not in self._dynamo_callbacks.start_callbacks:  # `torch.compiler.reset` clears it
                self._dynamo_callbacks.register_start_callback(self._before_compiling)

    def remove(self) -> None:
        self.is_awaited = False
        self._hooks.pop(id(self), None)

    def switch_off(self) -> None:
        self._hook = None
        self._hooks.pop(id(self), None)

    def _before_compiling(self, *arguments: object) -> None:
        """Remove the hook before compiling, and permanently if the forward pass begins with a compiled function.

        That function's guards would fail once the hook was registered again.
        """
        if self._is_optional:
            self.remove()
        elif self.is_awaited:
            self.switch_off()

    def _remove_callback(self) -> None:
        with suppress(ValueError):  # `torch.compiler.reset()` has cleared it already
            self._dynamo_callbacks.remove_start_callback(self._before_compiling)


def _no_hook(module: object, args: object) -> None:
    """Leave a module's arguments as they are. This is all that the compiler sees of the hook."""
