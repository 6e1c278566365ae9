"""Six training scripts with real models, for tune.py. Usage: tune_scripts.py NAME FOLDER.

The variable EDITS holds settings as JSON. Each script writes them where its user would, without any of our code.
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

EDITS = json.loads(os.environ.get("EDITS", "{}"))
LOADER = {name: EDITS[name] for name in ("num_workers", "persistent_workers", "prefetch_factor") if name in EDITS}
FUSED = EDITS.get("fused")
PRECISION = EDITS.get("precision", "32-true")
EPOCHS = {"cnn": 1, "mlp": 2, "resnet": 2, "gpt2": 1, "minilm": 1, "lstm": 1}


def edited(model):
    if "num_threads" in EDITS:
        torch.set_num_threads(EDITS["num_threads"])
    if EDITS.get("channels_last"):
        model.to(memory_format=torch.channels_last)
    if EDITS.get("compile"):
        model.compile()
    return model


def autocast():
    return torch.autocast("cpu", torch.bfloat16, enabled=PRECISION == "bf16-mixed")


def digits(count):
    from torchvision import transforms

    class Digits:
        images = torch.randint(0, 255, (count, 28, 28), dtype=torch.uint8).numpy()
        transform = transforms.Compose([transforms.ToPILImage(), transforms.ToTensor(), transforms.Normalize(0.5, 0.3)])

        def __len__(self):
            return count

        def __getitem__(self, index):
            return self.transform(self.images[index]), index % 10

    return Digits()


def plain_loop(model, loader, epochs):
    optimizer = torch.optim.Adam(edited(model).parameters(), 1e-4, fused=FUSED)
    for _ in range(epochs):
        for inputs, targets in loader:
            with autocast():
                outputs = model(inputs)
            nn.functional.cross_entropy(outputs.float().flatten(0, -2), targets.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()


def lightning_fit(network, loader, epochs):
    import pytorch_lightning as pl

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = edited(network)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=FUSED)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(accelerator="cpu", max_epochs=epochs, precision=PRECISION, **options).fit(Classifier(), loader)


def cnn(folder):
    layers = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10))
    plain_loop(model, DataLoader(digits(12_800), 64, shuffle=True, **LOADER), EPOCHS["cnn"])


def mlp(folder):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    lightning_fit(model, DataLoader(digits(40_000), 128, shuffle=True, **LOADER), EPOCHS["mlp"])


def resnet(folder):
    from torchvision import datasets, models, transforms

    transform = transforms.Compose([transforms.RandomResizedCrop(64), transforms.ToTensor()])
    images = datasets.ImageFolder(Path(folder, "images"), transform)
    lightning_fit(models.resnet18(num_classes=2), DataLoader(images, 16, shuffle=True, **LOADER), EPOCHS["resnet"])


def gpt2(folder):
    import transformers

    arguments = transformers.TrainingArguments(
        Path(folder, "output"),
        per_device_train_batch_size=4,
        num_train_epochs=EPOCHS["gpt2"],
        optim="adamw_torch_fused" if FUSED else "adamw_torch",
        bf16=PRECISION == "bf16-mixed",
        use_cpu=True,
        save_strategy="no",
        **{f"dataloader_{name}": value for name, value in LOADER.items()},
    )
    config = transformers.GPT2Config(vocab_size=8000, n_embd=256, n_layer=4, n_head=4)
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(0, 8000, (480, 64))]
    transformers.Trainer(edited(transformers.GPT2LMHeadModel(config)), arguments, train_dataset=samples).train()


def minilm(folder):
    import accelerate
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = edited(transformers.AutoModelForSequenceClassification.from_pretrained(name, local_files_only=True).train())
    samples = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(0, 30_000, (480, 32))]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=FUSED)
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(samples, 8, **LOADER))
    for batch in loader:
        with autocast():
            loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10_000, 200)
        self.lstm = nn.LSTM(200, 200, 2, batch_first=True)
        self.decoder = nn.Linear(200, 10_000)

    def forward(self, tokens):
        return self.decoder(self.lstm(self.embedding(tokens))[0])


def lstm(folder):
    samples = [(tokens[:-1], tokens[1:]) for tokens in torch.randint(0, 10_000, (1500, 36))]
    plain_loop(WordModel(), DataLoader(samples, 10, **LOADER), EPOCHS["lstm"])


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](sys.argv[2])
