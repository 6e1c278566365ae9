"""Lists every name of torch, torchmetrics and a few other libraries that we rely on and that is not their public API.

Any release may remove such a name. Each is looked up only when it is used, so its removal switches off only the feature
that needs it. `tests/test_internals.py` looks up each ``Private``, and fails on a private name elsewhere in the
package. Lightning's private names are in `lightning/internals.py`.

An entry is a ``Private`` if we read or patch the attribute. It is a plain string if we only need its name.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any


class Private:
    """A private attribute of another library, given by a root and the dotted path from there.

    The root is either a module's name, or a label for the kind of object that has the attribute::

        Private("torch", "_C.DisableTorchFunction").get()    # torch._C.DisableTorchFunction
        Private("Node", "_sequence_nr").of(node)             # node._sequence_nr

    A patch needs the attribute's holder and its last name. For the path "DataLoader._get_iterator", ``owner(module)``
    is ``module.DataLoader``, and ``name`` is "_get_iterator".
    """

    def __init__(self, root: str, path: str) -> None:
        self.root = root
        self.path = path
        parents, _, self.name = path.rpartition(".")
        self.of = attrgetter(path)
        self.owner: Callable[[Any], Any] = attrgetter(parents) if parents else lambda root: root

    def module(self) -> Any:
        # A garbage collection can run our code in the middle of the user's import. Before Python 3.12, entering the
        # import system again at that moment can break its lock. So a loaded module is taken from `sys.modules`.
        return sys.modules.get(self.root) or import_module(self.root)

    def get(self) -> Any:
        return self.of(self.module())

    def __repr__(self) -> str:
        return f"{self.root}.{self.path}"


# Data loaders

# We wrap these to time the wait for a batch, and to see worker processes start and stop.
NEXT_BATCH = Private("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
START_WORKERS = Private("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter.__init__")
SHUT_DOWN_WORKERS = Private("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter._shutdown_workers")
WORKER_PROCESSES = Private("WorkersIterator", "_workers")  # the processes of a loader's iterator
WORKER_LOOP = Private("torch.utils.data._utils.worker", "_worker_loop")  # a worker process's main function
# The methods that load and collate one batch, in a worker or else in the training process.
FETCHES = [Private("torch.utils.data._utils.fetch", f"_{kind}DatasetFetcher.fetch") for kind in ("Map", "Iterable")]
# `check-lr` wraps this method to read a loader without workers.
MAKE_LOADER_ITERATOR = Private("torch.utils.data", "DataLoader._get_iterator")

# Autograd

# `torch.compile` recognizes `torch.autograd.backward` by identity, so we wrap this function, which it calls, instead.
RUN_BACKWARD = Private("torch.autograd", "_engine_run_backward")
# Has a function called when the running backward pass ends.
QUEUE_AFTER_BACKWARD = Private("torch.autograd", "Variable._execution_engine.queue_callback")
GRAPH_TASK_ID = Private("torch", "_C._current_graph_task_id")  # gives -1 in a thread that runs no backward pass
# Autograd numbers its nodes in the order of their making, which tells in what part of the forward pass a node was made.
NEXT_NODE_NUMBER = Private("torch", "_C._autograd._get_sequence_nr")
NODE_NUMBER = Private("Node", "_sequence_nr")
NODE_INPUTS = Private("Node", "_input_metadata")  # the shapes of the gradients that a node receives
IS_SPARSE_LOOKUP = Private("EmbeddingNode", "_saved_sparse")  # whether the embedding has `sparse=True`
TENSOR_HOOKS = Private("Tensor", "_backward_hooks")  # those of `Tensor.register_hook`, or None

# Modules

# `module(x)` enters MODULE_CALL. That calls MODULE_CALL_OVERRIDE if it is set, or else MODULE_RUN, which runs the hooks
# and `forward`. `Module.compile` sets the override, and a copy or a pickle of the module leaves it out.
MODULE_CALL = Private("Module", "_wrapped_call_impl")
MODULE_CALL_OVERRIDE = Private("Module", "_compiled_call_impl")
MODULE_RUN = Private("torch.nn", "Module._call_impl")
# The dictionaries of one module's hooks, and the dictionary of the hooks that run before the call of any module.
MODULE_HOOKS = [Private("Module", f"_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")]
GLOBAL_FORWARD_PRE_HOOKS = Private("torch.nn.modules.module", "_global_forward_pre_hooks")
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")  # where a module keeps its children and its tensors
# Where the wrappers of `torch.compile`, FSDP and activation checkpointing keep the user's module.
WRAPPED_MODULES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# torch.compile, whose front end is Dynamo

COMPILED_MODULE = Private("torch._dynamo.eval_frame", "OptimizedModule")  # what `torch.compile(module)` returns
DYNAMO_CALLBACKS = Private("torch._dynamo.callback", "callback_handler")  # reports a compilation's start and end
DYNAMO_SKIP_CODE = Private("torch._dynamo.eval_frame", "skip_code")  # keeps Dynamo from compiling a code object
# Gives None unless a compiled function is running.
FRAME_CALLBACK = Private("torch", "_C._dynamo.eval_frame.get_eval_frame_callback")
USES_COMPILED_AUTOGRAD = Private("torch._dynamo.compiled_autograd", "compiled_autograd_enabled")
COMPILER_MODULE = "torch._dynamo.output_graph"  # our tracer of source lines stops if this module's code runs
# The folders for precompiled C++ headers, which do not follow TORCHINDUCTOR_CACHE_DIR.
HEADER_FOLDERS = [Private("torch._inductor.codecache", name) for name in ("_HEADER_DIR", "_HEADER_LOCK_DIR")]

# Distributed training

DDP_PRE_FORWARD = Private("DistributedDataParallel", "_pre_forward")  # broadcasts the model's buffers
# How many collectives, such as an all-reduce, a process group has begun.
COLLECTIVE_COUNT = Private("torch.distributed", "ProcessGroup._get_sequence_number_for_group")
# Gives the key-value store that the ranks share, through which we pass messages between them.
DEFAULT_STORE = Private("torch.distributed.distributed_c10d", "_get_default_store")
# The store for torch's "fake" backend, with which `check-lr` has one process pose as a rank among many.
FAKE_STORE = Private("torch.testing._internal.distributed.fake_pg", "FakeStore")
RUN_SPAWNED = Private("torch.multiprocessing.spawn", "_wrap")  # the entry point of each spawned process

# Schedulers

INNER_SCHEDULERS = Private("SequentialLR", "_schedulers")  # ChainedScheduler has it too
SCHEDULER_MILESTONES = Private("SequentialLR", "_milestones")  # the steps at which the next stage takes over
LAST_LRS = Private("SequentialLR", "_last_lr")  # the LRs that a scheduler set last; torch's others have it too

# The rest of torch

CUDA_SPIN = Private("torch.cuda", "_sleep")  # queues a kernel that lasts a given number of cycles
# Within this context, reading a tensor's size runs no `__torch_function__` of a tensor subclass.
WITHOUT_TORCH_FUNCTIONS = Private("torch", "_C.DisableTorchFunction")
# `torch.save` calls this, so wrapping it also catches a `from torch import save` that was made before our patch.
WRITE_CHECKPOINT = Private("torch.serialization", "_save")
MAP_TENSORS = Private("torch.utils._pytree", "tree_map_only")  # maps the items of one type in nested containers
# Tells whether an optimizer's gradients overflowed, in which case the scaler skips the update.
FOUND_INF = Private("torch.amp", "GradScaler._found_inf_per_device")

# Other libraries

TRANSFORMERS_SAVE = "_save_checkpoint"  # the method with which the Trainer of transformers writes a checkpoint
# The two methods in which a metric's `forward` does its work.
METRIC_FORWARDS = [Private("torchmetrics", f"Metric._forward_{kind}_state_update") for kind in ("full", "reduce")]
# Before Python 3.13, tracing can change the dictionary that `locals()` gave, and so break a loop over it. Our tracer of
# source lines therefore stops at a function that uses `locals`. These modules of setuptools and Pillow are exempt.
# They only pass that dictionary on, and they run at every import and at every opening of an image.
ONLY_PASS_LOCALS_ON = {"_distutils_hack", "PIL.Image"}
