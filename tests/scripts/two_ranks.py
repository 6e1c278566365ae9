"""Runs the named scenarios on two gloo ranks, and saves what each process saw as JSON."""

import json
import os
import random
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torchmetrics import SumMetric

from lightning_steptime import LRScheduleCheck, StepTimeCallback, load_report
from lightning_steptime.lightning.lr_check.fit import CheckedFit
from lightning_steptime.measure import alerts
from lightning_steptime.measure.clock import clocks
from lightning_steptime.measure.outputs import Outputs
from lightning_steptime.measure.peers import Peers
from lightning_steptime.measure.probes import run_queue

from fake_cuda import FakeCuda
from harness import CLOCK, Model, Recording, lightning, loader, make_trainer, pl, spend
from impure import outcome
from safety import both, wraps_of
from schedules import linear

clocks.host_time = lambda: CLOCK
run_queue.waited_ns = lambda: None  # the real wait for a core has no place on that clock
GROUP, WORK = torch.distributed.ProcessGroup, torch.distributed.Work
ALL_REDUCE, WORK_WAIT = vars(GROUP)["allreduce"], vars(WORK)["wait"]
PATCHES = ExitStack()
EXCHANGES = ("gather", "scatter", "send", "all_to_all", "monitored", "work")


class Waiting(pl.Callback):
    """Wherever ranks wait for each other, the early one's hand-advanced clock is put forward to the other's."""

    def setup(self, trainer, module, stage):
        group = torch.distributed.new_group()

        def wait():
            cuda = getattr(module, "cuda_device", None)
            latest = torch.tensor(cuda.arrival() if cuda else CLOCK.ns)
            WORK_WAIT(ALL_REDUCE(group, [latest], torch.distributed.ReduceOp.MAX))
            if cuda:  # as with NCCL, the host goes on
                cuda.collective(last_arrival=int(latest))
            else:  # inside a method of torch's, where a real wait is
                torch.nn.Sequential().apply(partial(vars(CLOCK).update, ns=int(latest)))

        def waiting(function):
            return lambda *args, **kwargs: (wait(), function(*args, **kwargs))[1]

        if module.slow:
            queue = torch.autograd.Variable._execution_engine.queue_callback
            hook = module.layer.bias.register_hook(lambda gradient: queue(wait))
            PATCHES.callback(hook.remove)
            # NCCL queues its work when it is called. gloo blocks when its work is waited for.
            on_gpu = hasattr(module, "cuda_device")
            waits = [(GROUP, "allreduce"), (GROUP, "broadcast")] if on_gpu else [(WORK, "wait")]
            for owner, name in [(DistributedDataParallel, "_sync_buffers"), (GROUP, "monitored_barrier"), *waits]:
                PATCHES.enter_context(mock.patch.object(owner, name, waiting(vars(owner)[name])))


class Ranked(Model):
    """Rank 1 is 50 ms slower in one place."""

    def __init__(self, slow=None, buffers=False, **options):
        super().__init__(**options)
        self.slow, self.hook_calls = slow, 0
        if buffers:
            self.register_buffer("statistic", torch.zeros(1))

    def pay(self, name):
        spend(50 * (name == self.slow and self.global_rank == 1) + (name == "forward"))

    def on_train_batch_end(self, *args):
        self.pay("callbacks")

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SlowLoader(Ranked):
    def train_dataloader(self):
        return loader(80, collate_fn=lambda samples: self.pay("data") or torch.stack(samples))


class Synced(Ranked):
    def loss(self, batch):
        loss = super().loss(batch)
        torch.distributed.all_reduce(torch.ones(1))
        self.log("loss", loss, sync_dist=True)
        return loss


class SlowNetwork(Ranked):
    """The exchange of gradients takes every rank 50 ms."""

    def on_train_start(self):
        queue = torch.autograd.Variable._execution_engine.queue_callback
        self.layer.bias.register_hook(lambda gradient: queue(partial(spend, 50)))


class Exchanging(Ranked):
    """Rank 0 waits in one kind of exchange."""

    def __init__(self, kind):
        super().__init__("forward")
        self.kind = kind

    def loss(self, batch):
        loss, dist, one, two = super().loss(batch), torch.distributed, torch.ones(1), torch.ones(2)
        {
            "gather": lambda: getattr(dist, "all_gather_single", dist.all_gather_object)(
                *((two, one) if hasattr(dist, "all_gather_single") else ([0, 0], 1))
            ),
            "scatter": lambda: dist.scatter(one, None if self.global_rank else [one, one]),
            "send": lambda: dist.send(one, 0) if self.global_rank else dist.recv(one, 1),
            "all_to_all": lambda: dist.all_to_all_single(two, two.clone()),
            "monitored": dist.monitored_barrier,
            "work": lambda: dist.all_reduce(one, async_op=True).wait(),
        }[self.kind]()
        return loss


class Checkpointing(Ranked):
    """The last gradient is made in a nested backward pass, at whose end DDP then waits."""

    def loss(self, batch):
        return checkpoint(super().loss, batch.requires_grad_(), use_reentrant=True)

    def pay(self, name):
        spend(50 * (name == "backward" and self.global_rank == 1) + (name == "forward" and not torch.is_grad_enabled()))


class OnGpu(Ranked):
    """The kernels of rank 1 are late by a drawn time. A collective in the backward pass runs on autograd's thread."""

    def __init__(self):
        super().__init__("forward")
        self.cuda_device = PATCHES.enter_context(FakeCuda().installed())

    def pay(self, name):
        if name in ("forward", "backward"):
            late = random.Random(self.batches).uniform(20, 80) * (self.global_rank == 1 and name == "backward")
            self.cuda_device.launch(10 + late, name)
        if name == "backward":
            torch.distributed.all_reduce(torch.ones(1))  # as SyncBatchNorm does


class Plateau(Ranked):
    def on_train_epoch_end(self):
        self.log("unsynced", 1.0 if self.global_rank else -float(self.current_epoch))

    def configure_optimizers(self):
        optimizer = self.make_optimizer()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "unsynced"}}


class WrongOnRankOne(Ranked):
    def configure_optimizers(self):
        self.make_scheduler = linear(32 if self.global_rank else 64)
        return super().configure_optimizers()


class Failing(Ranked):
    def loss(self, batch):
        if self.global_rank == 1 and self.batches == 12:
            raise KeyError("the user's")
        return super().loss(batch)


class Stopping(Synced):
    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.should_stop = batch_idx == 6


class Uneven(Ranked):
    """Ranks that never synchronize may run different numbers of steps."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_start(self):
        self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None

    def train_dataloader(self):
        return loader(25 + 90 * self.global_rank, sized=False)

    def training_step(self, batch, batch_idx):
        self.optimizers().step()


class Hooked(Ranked):
    def on_fit_start(self):
        def counting(state, bucket):
            self.hook_calls += 1
            return allreduce_hook(state, bucket)

        self.trainer.strategy.model.register_comm_hook(None, counting)


class Sharded(Ranked):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])


class Leaking(Ranked):
    def loss(self, batch):
        spend(20)
        self.leak()
        return super().loss(batch)

    def leak(self):
        CLOCK.ns += self.global_rank * self.batches * 1_000_000


class ShardedLeaking(Leaking, Sharded):
    """Rank 0 waits for rank 1 in its own forward pass."""


class FaultOnRankOne(pl.Callback):
    def on_train_start(self, trainer, module):
        for owner, name in [(Outputs, "after_step"), (CheckedFit, "live_lrs")] * trainer.global_rank:
            PATCHES.enter_context(mock.patch.object(owner, name, side_effect=RuntimeError(name)))


class FaultInTheExchange(pl.Callback):
    def on_train_start(self, trainer, module):
        def broken(*args):
            return 1 / 0

        PATCHES.enter_context(mock.patch.object(Peers, "post" if trainer.global_rank else "read_some", broken))


class Evaluated(Ranked):
    def __init__(self):
        super().__init__("forward")
        self.total = SumMetric()

    def test_step(self, batch, batch_idx):
        self.total.update(self.loss(batch))
        self.log("total", self.total)


def scenario(name):
    """The model, and how it is fitted."""
    raising = {"on_error": "raise", "max_epochs": 4, "batches": 32}
    return {
        "data": lambda: (SlowLoader("data"), {"batches": None}),
        "buffers": lambda: (SlowLoader("data", buffers=True), {"batches": None}),
        "forward": lambda: (Ranked("forward", scheduler=linear(20)), {}),
        "synced": lambda: (Synced("forward"), {}),
        "backward": lambda: (Hooked("backward"), {}),
        "callbacks": lambda: (Ranked("callbacks"), {}),
        "network": lambda: (SlowNetwork(), {}),
        "too-long": lambda: (Ranked(scheduler=linear(128, 12)), {"max_epochs": 4, "batches": 32}),
        "raise": lambda: (Ranked(scheduler=linear(32, 4)), raising),
        "raise-on-one": lambda: (WrongOnRankOne(), raising),
        "plateau": lambda: (Plateau(), {"max_epochs": 4, "batches": 32}),
        "plateau-raise": lambda: (Plateau(), raising | {"max_epochs": 8}),
        "early-stop": lambda: (Stopping(), {}),
        "uneven": lambda: (Uneven(), {"batches": None}),
        "fault": lambda: (Ranked(), {"callbacks": [FaultOnRankOne()]}),
        "exchange-fault": lambda: (Ranked(), {"callbacks": [FaultInTheExchange()]}),
        "exception": lambda: (Failing(), {}),
        **{kind: partial(lambda kind: (Exchanging(kind), {}), kind) for kind in EXCHANGES},
        "reentrant": lambda: (Checkpointing("backward"), {}),
        "gpu": lambda: (OnGpu(), {}),
        "tested": lambda: (Evaluated(), {}),
        "leak": lambda: (Leaking("nothing else"), {"batches": 400}),
        "sharded-leak": lambda: (
            ShardedLeaking("nothing else"),
            {"batches": 400, "strategy": lightning("strategies").ModelParallelStrategy(2, 1)},
        ),
        "sharded": lambda: (Sharded(), {"strategy": lightning("strategies").ModelParallelStrategy(2, 1)}),
    }[name]()


def run(name, strategy, world):
    model, options = scenario(name)
    batches, others = options.pop("batches", 80), options.pop("callbacks", [])
    timer, check = StepTimeCallback(dirpath=name), LRScheduleCheck(on_error=options.pop("on_error", "warn"))
    logger = Recording()
    trainer = make_trainer(
        Waiting(),
        timer,
        check,
        *others,
        **{"strategy": strategy, **world, **options},
        logger=logger,
        log_every_n_steps=10,
    )
    error, warned = None, []
    PATCHES.enter_context(mock.patch.object(alerts, "warn", lambda text: warned.append((model.batches, text))))
    try:
        CLOCK.ns = 0
        trainer.fit(model, batches and loader(batches))
        if name == "tested":
            PATCHES.close()
            CLOCK.ns = 0
            trainer.test(model, loader(batches), verbose=False)
    except Exception as caught:  # noqa: BLE001
        error = type(caught).__name__
    report, wraps = timer.report(), wraps_of(trainer)
    is_unwrapped = not (wraps[0] or wraps[1])
    PATCHES.close()
    seen = {
        "report": report.to_dict(),
        "loaded_is_live": trainer.is_global_zero and load_report(name) == report,
        "lr_findings": [vars(finding) for finding in check.findings],
        "test_report": timer.report("test").to_dict(),
        "device_log": model.cuda_device.seconds_by_label() if hasattr(model, "cuda_device") else None,
        "is_unwrapped": is_unwrapped,
        "error": error,
        "warnings": warned,
        "batches": model.batches,
        "hook_calls": model.hook_calls,
        "logged": logger.points,
    }
    Path(f"{name}.{trainer.global_rank}.json").write_text(json.dumps(seen))


def run_impure(strategy, world):
    """Under ddp_fork and ddp_spawn the weights are in shared memory, and under ddp the ranks' sockets are open."""
    same = [
        outcome(seed, both(), strategy=strategy, **world) == outcome(seed, [], strategy=strategy, **world)
        for seed in range(6 if strategy == "ddp" else 1)
    ]
    Path(f"impure.{os.environ.get('LOCAL_RANK', 0)}.json").write_text(json.dumps(same))


if __name__ == "__main__":
    strategy, nodes, *names = sys.argv[1:]
    for name in names:
        if name == "impure":
            run_impure(strategy, {"devices": 2})
            continue
        run(name, strategy, {"num_nodes": int(nodes), "devices": 2 // int(nodes)})
