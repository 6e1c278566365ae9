"""Real models, as a new user would run them, with our buckets held against torch.profiler on the same steps.

Needs torchvision, timm, transformers and pytorch-forecasting, and downloads distilbert/distilgpt2.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from workloads import ROOT, steptime


class Finetune(pl.LightningModule):
    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def training_step(self, batch, batch_idx):
        return self.model(**batch, labels=batch["input_ids"]).loss

    def configure_optimizers(self):
        from transformers import get_scheduler

        optimizer = torch.optim.AdamW(self.parameters(), 5e-5)
        scheduler = get_scheduler("linear", optimizer, 2, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def distilgpt2(folder):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")((ROOT / "LICENSE").read_text() * 20)["input_ids"]
    samples = [{"input_ids": torch.tensor(tokens[start : start + 32])} for start in range(0, 32 * 96, 32)]
    return Finetune(), DataLoader(samples, 2, shuffle=True), {"accumulate_grad_batches": 4, "max_epochs": 1}


class Classifier(pl.LightningModule):
    def __init__(self):
        import timm

        super().__init__()
        self.model = timm.create_model("resnet18", num_classes=2)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        from timm.scheduler import CosineLRScheduler

        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        return [optimizer], [CosineLRScheduler(optimizer, t_initial=self.trainer.max_epochs)]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(epoch=self.current_epoch + 1)


def resnet18(folder):
    from PIL import Image
    from torchvision import datasets, transforms

    for index in range(192):
        path = Path(folder, "images", str(index % 2), f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            np.random.default_rng(index).integers(0, 128 + 127 * (index % 2), (256, 256, 3), np.uint8)
        ).save(path)
    images = datasets.ImageFolder(
        f"{folder}/images", transforms.Compose([transforms.RandomResizedCrop(64), transforms.ToTensor()])
    )
    return Classifier(), DataLoader(images, 16, shuffle=True, num_workers=2), {"max_epochs": 4}


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 784), nn.Tanh())
        self.discriminator = nn.Sequential(nn.Linear(784, 512), nn.LeakyReLU(), nn.Linear(512, 1))

    def training_step(self, batch, batch_idx):
        fake, softplus = self.generator(torch.randn(len(batch[0]), 64)), nn.functional.softplus
        losses = {
            "generator": lambda: softplus(-self.discriminator(fake)).mean(),
            "discriminator": lambda: (
                softplus(self.discriminator(fake.detach())) + softplus(-self.discriminator(batch[0]))
            ).mean(),
        }
        for (name, loss), optimizer, scheduler in zip(
            losses.items(), self.optimizers(), self.lr_schedulers(), strict=True
        ):
            with steptime.section(name):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()
                scheduler.step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 2e-4) for part in (self.generator, self.discriminator)]
        steps = self.trainer.estimated_stepping_batches
        return optimizers, [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps) for optimizer in optimizers]


def gan(folder):
    return Gan(), DataLoader(TensorDataset(torch.randn(8192, 784).tanh()), 128, shuffle=True), {"max_epochs": 3}


def forecasting(folder):
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet
    from pytorch_forecasting.data.examples import generate_ar_data

    data = TimeSeriesDataSet(
        generate_ar_data(timesteps=100, n_series=20),
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        max_encoder_length=30,
        max_prediction_length=10,
        time_varying_unknown_reals=["value"],
    )
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=32)
    model.val_dataloader = lambda: data.to_dataloader(train=False, batch_size=32)
    return model, data.to_dataloader(batch_size=32), {"max_epochs": 2, "gradient_clip_val": 0.1, "limit_val_batches": 2}


def profiled_seconds(profile):
    """By the profiler's own clock, from the ranges that torch and the wrappers below give it."""
    totals = defaultdict(float)
    for event in profile.profiler.kineto_results.events():
        for prefix in (
            "training_step",
            "backward",
            "Optimizer.step#",
            "Optimizer.zero_grad#",
            "enumerate(DataLoader)#",
        ):
            if event.name().startswith(prefix):
                totals[prefix] += event.duration_ns() / 1e9
    return totals


def ranged(name, function):
    def wrapper(*args, **kwargs):
        with torch.profiler.record_function(name):
            return function(*args, **kwargs)

    return wrapper


def make_trainer(folder, callbacks, options):
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    return pl.Trainer(callbacks=callbacks, default_root_dir=folder, **quiet, **options)


def weights_without_us(make):
    with tempfile.TemporaryDirectory() as folder:
        pl.seed_everything(0)
        model, data, options = make(folder)
        make_trainer(folder, [], options).fit(model, data)
    return model.state_dict()


def run(make):
    with tempfile.TemporaryDirectory() as folder:
        pl.seed_everything(0)
        model, data, options = make(folder)
        model.training_step = ranged("training_step", model.training_step)
        model.backward = ranged("backward", model.backward)
        timer, check = steptime.StepTimeCallback(), steptime.LRScheduleCheck()
        trainer = make_trainer(folder, [timer, check], options)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.fit(model, data)
    weights = weights_without_us(make)
    is_same = all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    print(f"{make.__name__}: LR findings {[f.code for f in check.findings]}, the same weights as without us: {is_same}")
    ours, theirs = timer.report().seconds, profiled_seconds(profile)
    forward, backward, optimizer = theirs["training_step"], theirs["backward"], theirs["Optimizer.step#"]
    if model.automatic_optimization:  # a window's last batch runs inside the optimizer's step
        closures = sum_inside_steps(profile)
        optimizer += theirs["Optimizer.zero_grad#"] * (trainer.accumulate_grad_batches > 1) - closures
    else:
        forward -= backward + optimizer
    for name, seconds in (("forward", forward), ("backward", backward), ("optimizer", optimizer)):
        print(f"{make.__name__} {name}: {ours[name]:.3f} s against {seconds:.3f} s, {ours[name] / seconds - 1:+.1%}")
    loading = ours["data"] + ours["loader_start"]
    print(f"{make.__name__} loading: {loading:.3f} s against {theirs['enumerate(DataLoader)#']:.3f} s of fetches")


def sum_inside_steps(profile):
    events = list(profile.profiler.kineto_results.events())
    steps = [(event.start_ns(), event.end_ns()) for event in events if event.name().startswith("Optimizer.step#")]
    closures = [event for event in events if event.name() in ("training_step", "backward")]
    return (
        sum(event.duration_ns() for event in closures if any(start <= event.start_ns() < end for start, end in steps))
        / 1e9
    )


if __name__ == "__main__":
    for make in (distilgpt2, resnet18, gan, forecasting):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            run(make)
