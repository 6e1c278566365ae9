"""Notices when a forward pass begins in a plain PyTorch loop, where no framework announces it.

A global forward pre-hook sees the call of any module, so the first call that it sees is the start of the pass. But such
a hook costs microseconds for each submodule, and ``torch.compile`` compiles differently while there is one. So the hook
is registered only between the phases of a step, and is taken away as soon as the model is called:

    batch = next(loader)  # the fetch ends: expect_call() registers the hook
    loss = model(batch)   # the hook fires for `model`: remove(), so the submodules run without it
    loss.backward()       # the backward pass ends: expect_call() again

The hook also gets out of the way whenever the compiler starts.
"""

from contextlib import suppress

from lightning_steptime.base import internals
from lightning_steptime.base.patches import Function, Observer, Patches, observed


class ModuleHook:
    """A global forward pre-hook that is registered only while a forward pass is awaited.

    ``install`` comes first. The ``StepFinder``, which works out the loop's steps, then alternates ``expect_call`` and
    ``remove``. After ``switch_off`` the hook is never registered again.
    """

    def __init__(self) -> None:
        self.is_awaited = True
        """Whether the next call of a model would begin a forward pass. It is kept up even after ``switch_off``, since
        compiled modules are noticed without the hook."""
        self._hooks: dict[object, Function] = {}  # torch's own dictionary of global pre-hooks; our key is `id(self)`
        self._hook: Function | None = None  # None before `install` and after `switch_off`
        self._is_optional = False  # the argument of the latest `expect_call`

    def install(self, before_module: Observer, before_compiled_module: Observer, patches: Patches) -> None:
        """Begin to await a forward pass. Closing ``patches`` undoes everything.

        ``before_module`` is called by the hook, with the module and its arguments. ``before_compiled_module`` is called
        before every call of a module that ``torch.compile`` has wrapped, whether or not the hook is registered.
        """
        self._hooks = internals.GLOBAL_FORWARD_PRE_HOOKS.get()
        # `observed` calls `before_module` and then `_no_hook`. In code that is being compiled it calls only `_no_hook`.
        self._hook = observed(_no_hook, before_module)
        patches.callback(self.switch_off)
        compiled_module = internals.COMPILED_MODULE.get()
        # A compiled module's own `__call__` warns if there is a global hook, so we must get in ahead and remove ours.
        if "__call__" in vars(compiled_module):
            patches.observe(compiled_module, "__call__", before_compiled_module)
        # Dynamo, the front end of `torch.compile`, calls the start callbacks in here each time it begins to compile.
        self._dynamo_callbacks = internals.DYNAMO_CALLBACKS.get()
        patches.callback(self._remove_callback)
        self.expect_call()

    def expect_call(self, is_optional: bool = False) -> None:
        """Register the hook, to see the next call of a module.

        ``is_optional`` means that a phase is still under way, in which a model may or may not be called. One case is
        ``optimizer.step()``, whose closure may call the model. The other is the rest of the first forward pass, which
        is watched to learn whether there are further models.
        """
        self.is_awaited = True
        self._is_optional = is_optional
        if self._hook and id(self) not in self._hooks:
            self._hooks[id(self)] = self._hook
            if self._before_compiling not in self._dynamo_callbacks.start_callbacks:  # `torch.compiler.reset` clears it
                self._dynamo_callbacks.register_start_callback(self._before_compiling)

    def remove(self) -> None:
        """Take the hook away until the next ``expect_call``."""
        self.is_awaited = False
        self._hooks.pop(id(self), None)

    def switch_off(self) -> None:
        """Take the hook away for the rest of the run."""
        self._hook = None
        self._hooks.pop(id(self), None)

    def _before_compiling(self, *arguments: object) -> None:
        """Make sure that nothing is compiled while the hook is registered."""
        if self._is_optional:
            # The compiled code is in the middle of a phase, as a compiled optimizer step is. It is not what begins
            # the forward pass, so the hook can come back for the next pass.
            self.remove()
        elif self.is_awaited:
            # The forward pass begins with a compiled function, so the hook would be registered at each of its calls.
            # Compiled code has guards, which check that its assumptions still hold, and those would fail on the hook.
            self.switch_off()
        # Otherwise a module call has already begun the pass, and the hook is gone.

    def _remove_callback(self) -> None:
        with suppress(ValueError):  # `torch.compiler.reset()` has cleared it already
            self._dynamo_callbacks.remove_start_callback(self._before_compiling)


def _no_hook(module: object, args: object) -> None:
    """Leave a module's arguments as they are. This is all that the compiler sees of the hook."""
