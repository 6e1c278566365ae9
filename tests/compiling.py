"""Steps that call each of our process-wide wraps from compiled code, and the graphs that the compiler makes of them."""

from contextlib import nullcontext

import torch
from torch._dynamo import compiled_autograd
from torchmetrics import SumMetric

from harness import Model, loader, make_trainer


def recording(graphs):
    def backend(graph, inputs):
        calls = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
        graphs.append([getattr(call, "__name__", str(call)) for call in calls])
        return graph.forward

    return backend


class Compiling(Model):
    """Its step calls ``work(module, batch)``, compiled. It is optimized by hand, so that every wrap is in place."""

    def __init__(self, work, fullgraph, in_backward=False):
        super().__init__()
        self.automatic_optimization = False
        self.graphs, self.in_backward = [], in_backward
        self.compiler = torch.compile(backend=recording(self.graphs), fullgraph=fullgraph)
        self.work = self.compiler(work)
        self.total = SumMetric(nan_strategy=0.0 if torch.__version__ < "2.6" else "disable", sync_on_compute=False)
        self.inner = loader(20, collate_fn=lambda samples: torch.stack(samples).cos())
        self.with_worker = loader(1, num_workers=1)
        self.inner_batches = iter(self.inner)

    def make_optimizer(self):
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer)
        return self.optimizer

    def training_step(self, batch, batch_idx):
        enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
        with enable(self.compiler) if self.in_backward else nullcontext():
            self.manual_backward(self.layer(batch).square().mean())
        self.work(self, batch)
        self.optimizers().step()
        self.optimizers().zero_grad()

    def validation_step(self, batch, batch_idx):
        self.work(self, batch)


def around(call):
    """The call stands between tensor operations, so a graph break in it shows as a second graph."""

    def work(module, batch):
        values = batch.sin()
        call(module, values)
        return values.exp()

    return work


def outcome(call, fullgraph, callbacks, in_backward=False, validates=False, **options):
    """The graphs, and the weights or else the name of the compiler's error."""
    torch.compiler.reset()
    model = Compiling(around(call), fullgraph, in_backward)
    trainer = make_trainer(*callbacks, num_sanity_val_steps=int(validates), **options)
    try:
        trainer.fit(model, loader(4), loader(1) if validates else None)
    except torch._dynamo.exc.TorchDynamoException as error:
        return model.graphs, type(error).__name__
    return model.graphs, model.layer.weight.tolist()
