"""A data set that a spawned worker can import without Lightning."""

import random
import time

import torch


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(0.02)  # planted
        return torch.rand(4) + random.random() + index
