"""Every name of torch and torchmetrics that we rely on and that is not their public API.

Each is looked up only when it is used, so a name that a release removes switches off only the feature that needs it.
`tests/test_internals.py` looks each up in a running fit, and fails on a private name anywhere else in the package.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any


class Private:
    """A private attribute of another library, given by a root and the dotted path from there.

    If ``root`` is a module's name, ``get()`` reads the attribute. Otherwise ``root`` only labels a kind of object, such
    as "Node", and ``of(obj)`` reads the attribute from one. For patching, ``owner(obj)`` returns the object that holds
    the path's last component, which is ``name``.
    """

    def __init__(self, root: str, path: str) -> None:
        self.root = root
        self.path = path
        parents, _, self.name = path.rpartition(".")
        self.of = attrgetter(path)
        self.owner: Callable[[Any], Any] = attrgetter(parents) if parents else lambda root: root

    def module(self) -> Any:
        # A garbage collection can call us during an import. Before Python 3.12, a second import can break its lock.
        return sys.modules.get(self.root) or import_module(self.root)

    def get(self) -> Any:
        return self.of(self.module())

    def __repr__(self) -> str:
        return f"{self.root}.{self.path}"


# torch
NEXT_BATCH = Private("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
SHUT_DOWN_WORKERS = Private("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter._shutdown_workers")
START_WORKERS = Private("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter.__init__")
WORKER_LOOP = Private("torch.utils.data._utils.worker", "_worker_loop")
FETCHES = [Private("torch.utils.data._utils.fetch", f"_{kind}DatasetFetcher.fetch") for kind in ("Map", "Iterable")]
MAKE_LOADER_ITERATOR = Private("torch.utils.data", "DataLoader._get_iterator")
# `torch.compile` recognizes `torch.autograd.backward` by identity, so we wrap this function, which it calls, instead.
RUN_BACKWARD = Private("torch.autograd", "_engine_run_backward")
QUEUE_AFTER_BACKWARD = Private("torch.autograd", "Variable._execution_engine.queue_callback")
GRAPH_TASK_ID = Private("torch", "_C._current_graph_task_id")
NEXT_NODE_NUMBER = Private("torch", "_C._autograd._get_sequence_nr")
NODE_NUMBER = Private("Node", "_sequence_nr")
NODE_INPUTS = Private("Node", "_input_metadata")
USES_COMPILED_AUTOGRAD = Private("torch._dynamo.compiled_autograd", "compiled_autograd_enabled")
COMPILER_MODULE = "torch._dynamo.output_graph"
HEADER_FOLDERS = [Private("torch._inductor.codecache", name) for name in ("_HEADER_DIR", "_HEADER_LOCK_DIR")]
CUDA_SPIN = Private("torch.cuda", "_sleep")
DDP_PRE_FORWARD = Private("DistributedDataParallel", "_pre_forward")
DEFAULT_STORE = Private("torch.distributed.distributed_c10d", "_get_default_store")
FAKE_STORE = Private("torch.testing._internal.distributed.fake_pg", "FakeStore")
DYNAMO_CALLBACKS = Private("torch._dynamo.callback", "callback_handler")
DYNAMO_SKIP_CODE = Private("torch._dynamo.eval_frame", "skip_code")
FRAME_CALLBACK = Private("torch", "_C._dynamo.eval_frame.get_eval_frame_callback")
MODULE_HOOKS = [Private("Module", f"_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")]
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
WITHOUT_TORCH_FUNCTIONS = Private("torch", "_C.DisableTorchFunction")
WORKER_PROCESSES = Private("WorkersIterator", "_workers")
WRAPPED_MODULES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
MODULE_RUN = Private("torch.nn", "Module._call_impl")
COLLECTIVE_COUNT = Private("torch.distributed", "ProcessGroup._get_sequence_number_for_group")
IS_SPARSE_LOOKUP = Private("EmbeddingNode", "_saved_sparse")
MODULE_CALL = Private("Module", "_wrapped_call_impl")
TENSOR_HOOKS = Private("Tensor", "_backward_hooks")
INNER_SCHEDULERS = Private("SequentialLR", "_schedulers")
SCHEDULER_MILESTONES = Private("SequentialLR", "_milestones")
LAST_LRS = Private("SequentialLR", "_last_lr")
GLOBAL_FORWARD_PRE_HOOKS = Private("torch.nn.modules.module", "_global_forward_pre_hooks")
COMPILED_MODULE = Private("torch._dynamo.eval_frame", "OptimizedModule")
# `torch.save` calls this, so wrapping it also catches a `from torch import save` that was made before our patch.
WRITE_CHECKPOINT = Private("torch.serialization", "_save")
RUN_SPAWNED = Private("torch.multiprocessing.spawn", "_wrap")
# `Module.compile` sets it, and a copy or a pickle of the module leaves it out.
MODULE_CALL_OVERRIDE = Private("Module", "_compiled_call_impl")
MAP_TENSORS = Private("torch.utils._pytree", "tree_map_only")
FOUND_INF = Private("torch.amp", "GradScaler._found_inf_per_device")

# torchmetrics, transformers and setuptools
TRANSFORMERS_SAVE = "_save_checkpoint"  # a method of its Trainer
ONLY_PASS_LOCALS_ON = {"_distutils_hack", "PIL.Image"}  # modules that every import, and every image's opening, runs
METRIC_FORWARDS = [Private("torchmetrics", f"Metric._forward_{kind}_state_update") for kind in ("full", "reduce")]
