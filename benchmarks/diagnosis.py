"""Real runs with planted faults, and healthy ones: is the right cause named, with the right cost, and nothing else?

`python benchmarks/diagnosis.py` runs the one-process cases; with `ranks` it runs the two-process ones.
With `held-out` it runs the cases that were written without a look at the rules. Never tune a rule on those.
"""

import gc
import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from workloads import ROOT, Discarding, make_trainer, steptime

sys.path.append(str(ROOT / "examples"))
from adam_slows_down import ByHand
from common import random_data

EPOCHS, BATCHES = 4, 40
PAIRS = 3
HELD_OUT_SECONDS = 10


def sleep(ms):
    if ms:
        time.sleep(ms / 1000)


class Net(pl.LightningModule):
    """Healthy as it is. Each option plants a fault, or varies the run."""

    def __init__(self, **options):
        super().__init__()
        self.options, self.steps, self.kept, self.carried = options, 0, [], 0
        width = options.get("width", 512)
        self.layers = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )
        self.automatic_optimization = not options.get("manual")
        self.head = (
            torch.compile(lambda x: x.sin().cos(), backend="aot_eager", dynamic=False) if "reshape" in options else None
        )

    def amount(self, name):
        return self.options.get(name, 0) * (self.global_rank == self.options.get("rank", 0))

    def loader(self, batches, ms=0, start_ms=0, workers=0):
        inputs = torch.randn(batches, self.options.get("batch", 256), 64)
        return DataLoader(
            TensorDataset(inputs),
            None,
            num_workers=workers,
            persistent_workers=workers > 0 and "persistent" in self.options,
            collate_fn=lambda sample: sleep(ms) or sample[0],
            worker_init_fn=lambda worker: sleep(start_ms),
        )

    def train_dataloader(self):
        batches = self.options.get("batches", BATCHES)
        return self.loader(batches, self.amount("data"), self.amount("start"), self.options.get("workers", 0))

    def val_dataloader(self):
        return self.loader(self.options.get("val_batches", 1))

    def validation_step(self, batch, batch_idx):
        sleep(self.amount("validation"))
        self.layers(batch)

    def training_step(self, batch, batch_idx):
        self.steps += 1
        option = self.amount
        sleep(option("forward") + option("stall") * (self.steps in (50, 110)))
        if option("inner"):
            next(iter(self.loader(1, start_ms=option("inner"), workers=1)))
        if option("garbage") and self.steps % 10 == 0:
            self.kept += [[] for _ in range(option("garbage"))]
            gc.collect()
        if option("lengths"):
            batch = batch[: random.randint(8, len(batch))]
        if self.head:
            self.head(torch.ones(2 + self.steps // self.options["reshape"]))
        for _ in range(option("hooks")):
            self.layers[0].register_forward_hook(lambda module, inputs, output: output.detach().max().item() and None)
        loss = self.layers(batch).square().mean()
        for _ in range(option("graph")):
            self.carried = self.carried + self.layers[4].bias.sum()
        loss = loss + self.carried * 0
        if option("backward"):
            loss.register_hook(lambda gradient: sleep(option("backward")))
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def backward(self, loss):
        loss.backward(retain_graph="graph" in self.options)

    def on_train_batch_end(self, *args):
        sleep(self.amount("hook"))

    def on_save_checkpoint(self, checkpoint):
        sleep(self.amount("checkpoint"))

    def on_fit_start(self):
        if ms := self.options.get("network"):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            self.trainer.strategy.model.register_comm_hook(
                None, lambda state, bucket: allreduce_hook(state, bucket).then(lambda done: sleep(ms) or done.value())
            )

    def configure_optimizers(self):
        optimizer = (torch.optim.Adam if self.options.get("adam") else torch.optim.SGD)(self.parameters(), 1e-3)
        optimizer.register_step_post_hook(lambda *args: sleep(self.amount("ramp") * self.steps / (EPOCHS * BATCHES)))
        return optimizer


class SlowLogger(Discarding):
    def log_metrics(self, metrics, step=None):
        sleep(self.ms)


def run(model=None, train=None, trainer=None, **options):
    torch.compiler.reset()
    timer = steptime.StepTimeCallback(summary=False, dirpath="lightning_logs/diagnosis")
    with tempfile.TemporaryDirectory() as folder:
        logger = SlowLogger(folder)
        logger.ms = options.get("logger", 0)
        saving = [pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=10)] * ("checkpoint" in options)
        settings = {"max_epochs": EPOCHS, "log_every_n_steps": 5, "enable_checkpointing": bool(saving), **WORLD}
        gc.collect()
        make_trainer([timer, *saving], logger=logger, **settings | (trainer or {})).fit(model or Net(**options), train)
    return timer.report()


def strengths(code, name, *amounts, evidence=None, **fixed):
    """Each fault, the same run without it, and what must be found."""
    return [({**fixed, name: amount}, fixed, {code: evidence or {}}) for amount in amounts]


FAULTS = [
    *strengths("input-bound", "data", 8, 16, 40),
    *strengths("input-bound", "data", 120, 240, workers=4, persistent=True),
    *[
        (fault, {**fault, "persistent": True}, wanted)
        for fault, _, wanted in strengths("loader-startup", "start", 400, 800, 1600, workers=1)
    ],
    *strengths("loader-in-step", "inner", 1, 30),
    *strengths("drift", "ramp", 10, 30, 60, evidence={"bucket": "optimizer"}),
    *strengths("drift", "graph", 10, 30, evidence={"bucket": "backward", "causes": "graph_growth"}),
    *strengths("drift", "hooks", 10, 30, evidence={"bucket": "forward", "causes": "hook_growth"}),
    *strengths("stall", "stall", 600, 1200, 2400, evidence={"bucket": "forward"}),
    *strengths("gc-pauses", "garbage", 10_000, 200_000),
    *[({"reshape": every}, {"reshape": 10**6}, {"recompiles": {}}) for every in (2, 4)],
    *strengths("slow-callback", "hook", 8, 16, 40, evidence={"name": "Net.on_train_batch_end"}),
    *strengths("slow-logging", "logger", 40, 80, 160),
    *strengths("slow-checkpoint", "checkpoint", 80, 160, 320),
    *strengths("slow-validation", "validation", 1200, 2400),
    ({"trainer": {"detect_anomaly": True}}, {}, {"anomaly-mode": {}}),
    ({"data": 15, "checkpoint": 150}, {}, {"input-bound": {}, "slow-checkpoint": {}}),
    ({"hook": 15, "logger": 75}, {}, {"slow-callback": {}, "slow-logging": {}}),
    ({"ramp": 30, "data": 15}, {}, {"drift": {"bucket": "optimizer"}, "input-bound": {}}),
    (
        {"start": 800, "stall": 1200, "workers": 1},
        {"workers": 1, "start": 800, "persistent": True},
        {"loader-startup": {}, "stall": {}},
    ),
    ({"garbage": 10_000, "hook": 15}, {}, {"gc-pauses": {}, "slow-callback": {}}),
]
HEALTHY = [
    {},
    {"adam": True},
    {"manual": True},
    {"width": 16, "batch": 4, "batches": 1500},
    {"width": 1024},
    {"lengths": 1, "batch": 768},
    {"workers": 1, "persistent": True},
    {"trainer": {"accumulate_grad_batches": 8}},
    {"val_batches": 20},
    {"reshape": 10**6},
    {"trainer": {"gradient_clip_val": 1, "precision": "bf16-mixed"}},
    {"forward": 20, "data": 0.5},
]
RANK_FAULTS = [
    *(
        fault
        for bucket in ("data", "forward", "backward")
        for fault in strengths(
            "straggler", bucket, 15, 45, evidence={"rank": 1, "bucket": bucket}, rank=1, width=128, batch=4096
        )
    ),
    *strengths("comm-bound", "network", 15, 45, width=128, batch=4096),
]
RANK_HEALTHY = [{"width": 128, "batch": 4096}, {"width": 128, "batch": 2048, "trainer": {"accumulate_grad_batches": 4}}]


@contextmanager
def busy_neighbours():
    """Two processes that come and go, for as long as the run lasts."""
    work = "import random, time\nwhile True:\n    until = time.time() + random.uniform(0.2, 3)\n"
    work += "    while time.time() < until: sum(range(10000))\n    time.sleep(random.uniform(0, 1.5))"
    neighbours = [subprocess.Popen([sys.executable, "-c", work]) for _ in range(2)]
    try:
        yield
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


def judge(label, run_faulty, run_clean, wanted):
    """Whether each faulty run got the right cause, and the error of the median claim against the median saving."""
    rights, claims, savings = [], [], []

    def matches(value, expected):
        return expected in value if isinstance(value, list) else value == expected

    for _ in range(PAIRS):
        faulty, clean = run_faulty(), run_clean()
        found = {finding.code: finding for finding in faulty.findings if finding.serious}
        rights.append(
            found.keys() == wanted.keys()
            and all(matches(found[code].evidence[key], value) for code in wanted for key, value in wanted[code].items())
        )
        claims.append(sum(finding.seconds_lost or 0 for finding in found.values()))
        savings.append(faulty.wall_seconds - clean.wall_seconds)
    claimed, real = statistics.median(claims), statistics.median(savings)
    moved = {name: round(seconds - clean.seconds.get(name, 0), 2) for name, seconds in faulty.seconds.items()}
    say(
        f"{'ok   ' if all(rights) else 'WRONG'} {label}: {list(found)}, claims {claimed:.2f} s of {real:.2f} s; "
        f"the last pair differs by { {name: seconds for name, seconds in moved.items() if abs(seconds) > 0.03} }"
    )
    return rights, claimed / real - 1 if any(rights) and claimed else None


def subnormal_adam():
    def fit(flushed):
        torch.manual_seed(0)
        torch.set_flush_denormal(flushed)
        return run(
            ByHand(), DataLoader(random_data(2048), 32, shuffle=True), {"max_epochs": 64, "log_every_n_steps": 50}
        )

    wanted = {"drift": {"bucket": "optimizer", "causes": "subnormals"}}
    return judge("subnormal Adam", partial(fit, False), partial(fit, True), wanted)


class Classifier(pl.LightningModule):
    """A healthy classifier. Each held-out case changes it as a user might, with real work in place of sleeps."""

    def __init__(self):
        super().__init__()
        self.network = self.make_network()

    def make_network(self):
        return nn.Sequential(
            nn.Flatten(), nn.Linear(768, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)
        )

    def samples(self, count):
        return TensorDataset(torch.randn(count, 768), torch.randint(10, (count,)))

    def train_dataloader(self):
        return DataLoader(self.samples(12_800), 128, shuffle=True)

    def loss(self, logits, labels):
        return cross_entropy(logits, labels)

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        loss = self.loss(self.network(inputs), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


class Photos(Dataset):
    def __init__(self):
        self.file = io.BytesIO()
        Image.effect_noise((256, 256), 40).convert("RGB").save(self.file, "JPEG")

    def __len__(self):
        return 3200

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.file.getvalue())).rotate(random.uniform(-20, 20)).resize((16, 16))
        return torch.from_numpy(np.array(image)) / 255, index % 10


class DecodesWithoutWorkers(Classifier):
    def train_dataloader(self):
        return DataLoader(Photos(), 32, shuffle=True)


class KeepsBatchesForAPlot(Classifier):
    def on_fit_start(self):
        self.examples = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.examples.append({"inputs": batch[0], "labels": batch[1], "loss": outputs["loss"]})


class ComputesAurocEachStep(Classifier):
    def __init__(self):
        super().__init__()
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=10)

    def loss(self, logits, labels):
        self.auroc.update(logits.detach(), labels)
        self.log("auroc", self.auroc.compute())
        return cross_entropy(logits, labels)


class LoopsOverTheLoss(Classifier):
    def loss(self, logits, labels):
        total = 0
        for row, label in zip(logits, labels, strict=True):
            for other in range(10):
                total = total + torch.relu(1 + row[other] - row[label])
        return total / logits.numel()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class StreamsWithoutSharding(Classifier):
    def train_dataloader(self):
        return DataLoader(Stream(self.samples(12_800)), 128, num_workers=2, persistent_workers=True)


class SavesEachStep(Classifier):
    def configure_callbacks(self):
        return pl.callbacks.ModelCheckpoint(every_n_train_steps=1, save_last=True)


class Validates(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def val_dataloader(self):
        return DataLoader(self.samples(2560), 128)

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self.network(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)


class Histograms(pl.Callback):
    def on_after_backward(self, trainer, model):
        self.latest = [np.histogram(weight.grad.numpy(), 64) for weight in model.parameters()]


class TakesHistogramsEachStep(Classifier):
    def configure_callbacks(self):
        return Histograms()


class CollectsGarbageEachStep(Classifier):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        gc.collect()


class KeepsABoundedHistory(Classifier):
    def on_fit_start(self):
        self.recent, self.losses = deque(maxlen=100), []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.recent.append(batch)
        self.losses.append(outputs["loss"].item())


class UnfreezesAfterTwoEpochs(Classifier):
    def on_train_epoch_start(self):
        self.network[:-1].requires_grad_(self.current_epoch >= 2)


class PadsToTheLongest(Classifier):
    def make_network(self):
        encoder = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True)
        return nn.ModuleList([nn.Embedding(1000, 64, padding_idx=0), encoder, nn.Linear(64, 10)])

    def pad(self, texts):
        return pad_sequence(texts, batch_first=True)

    def collate(self, texts):
        tokens = self.pad(texts)
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens[:, 0] % 10}

    def train_dataloader(self):
        texts = [torch.randint(1, 1000, (random.randint(24, 32),)) for _ in range(3200)]
        return DataLoader(texts, 32, shuffle=True, collate_fn=self.collate)

    def training_step(self, batch, batch_idx):
        embedding, encoder, head = self.network
        states = encoder(embedding(batch["input_ids"]), src_key_padding_mask=batch["attention_mask"] == 0)
        return cross_entropy(head(states[:, 0]), batch["labels"])


class PadsToTheMaximum(PadsToTheLongest):
    def pad(self, texts):
        tokens = super().pad(texts)
        return nn.functional.pad(tokens, (0, 192 - tokens.shape[1]))


# The model, the Trainer's options, the warnings that a user wants, and those that are true too and so do no harm.
HELD_OUT = [
    (DecodesWithoutWorkers, {}, {"input-bound"}, set()),
    (KeepsBatchesForAPlot, {}, {"memory-leak"}, set()),
    (ComputesAurocEachStep, {}, {"slow-metric"}, {"drift"}),
    (LoopsOverTheLoss, {}, {"slow-line"}, set()),
    (StreamsWithoutSharding, {}, {"repeated-data"}, {"oversubscribed", "cpu-contention"}),
    (SavesEachStep, {"enable_checkpointing": True}, {"slow-checkpoint"}, set()),
    (Validates, {"val_check_interval": 2}, {"slow-validation"}, set()),
    (TakesHistogramsEachStep, {}, {"slow-callback"}, set()),
    (CollectsGarbageEachStep, {}, {"gc-pauses"}, {"slow-callback"}),
    (PadsToTheMaximum, {}, {"padding"}, set()),
    (Validates, {"enable_checkpointing": True, "num_sanity_val_steps": 2}, set(), set()),
    (KeepsABoundedHistory, {}, set(), set()),
    (UnfreezesAfterTwoEpochs, {}, set(), set()),
    (PadsToTheLongest, {}, set(), set()),
]


def run_held_out(model_class, **options):
    pl.seed_everything(0, verbose=False)
    timer = steptime.StepTimeCallback(summary=False)
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_epochs": 1000, "max_time": {"seconds": HELD_OUT_SECONDS}, **options}
        make_trainer([timer], logger=pl.loggers.CSVLogger(folder), **settings).fit(model_class())
        return timer.report()


def score_held_out():
    """A case is right if it has each wanted warning, and none that is untrue."""
    run_held_out(Validates, max_steps=2)  # imports and caches, which only the first run would pay for
    right = missed = false = 0
    for model_class, options, wanted, also_true in HELD_OUT:
        findings = run_held_out(model_class, **options).findings
        warned = {finding.code for finding in findings if finding.serious}
        notes = {finding.code for finding in findings if not finding.serious}
        is_right = wanted <= warned <= wanted | also_true
        right += is_right
        missed += len(wanted - warned)
        false += len(warned - wanted - also_true)
        say(
            f"{'ok   ' if is_right else 'WRONG'} {model_class.__name__} {options}: "
            f"wanted {sorted(wanted)}, warnings {sorted(warned)}, notes {sorted(notes)}"
        )
    say(f"held-out cases right: {right} of {len(HELD_OUT)}; missed warnings: {missed}; false warnings: {false}")


def say(text):
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(text, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["held-out"]:
        score_held_out()
        sys.exit()
    two_ranks = sys.argv[1:] == ["ranks"]
    WORLD = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False} if two_ranks else {}
    torch._dynamo.config.recompile_limit = 1000
    run(reshape=10**6, batches=2)  # imports and caches, which only the first run would pay for
    results = [
        judge(fault, partial(run, **fault), partial(run, **clean), wanted)
        for fault, clean, wanted in (RANK_FAULTS if two_ranks else FAULTS)
    ]
    if not two_ranks:
        results.append(subnormal_adam())
        torch.set_flush_denormal(False)
    healthy = (
        [(options, False) for options in RANK_HEALTHY]
        if two_ranks
        else [(o, busy) for o in HEALTHY for busy in (False, True)]
    )
    false_warnings = 0
    for options, busy in healthy:
        with busy_neighbours() if busy else nullcontext():
            findings = run(**{"batches": 3 * BATCHES, **options}).findings
        # Beside busy neighbours, cpu-contention is the true cause.
        warned = [each.message for each in findings if each.serious and not (busy and each.code == "cpu-contention")]
        false_warnings += len(warned)
        say(f"{'FALSE' if warned else 'ok   '} healthy {options}{', busy' * busy} {warned or ''}")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        sys.exit()
    errors = [abs(error) for _, error in results if error is not None]
    say(f"seconds_lost within 15%: {sum(error <= 0.15 for error in errors)} of {len(errors)}")
    say(f"right cause: {sum(sum(rights) for rights, _ in results)} of {PAIRS * len(results)} runs")
    say(f"false warnings: {false_warnings} in {len(healthy)} healthy runs")
    say(f"seconds_lost: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
