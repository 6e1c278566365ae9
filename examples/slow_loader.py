"""The model waits for its data: each sample is decoded anew in every epoch. This script does not import us."""

import json

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from common import FIXED, LOGGED, Regression


class Readings(Dataset):
    def __init__(self):
        self.texts = [json.dumps(torch.randn(2048).tolist()) for _ in range(512)]
        self.decoded = torch.tensor([json.loads(text) for text in self.texts]) if FIXED else None

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        values = self.decoded[index] if FIXED else json.loads(self.texts[index])
        return torch.as_tensor(values[:64]), torch.as_tensor(values[-1:])


if __name__ == "__main__":
    pl.Trainer(max_epochs=16, **LOGGED).fit(Regression(), DataLoader(Readings(), batch_size=32))
