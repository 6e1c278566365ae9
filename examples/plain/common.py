"""What the plain loops share. None imports lightning-steptime: start each with `lightning-steptime run`."""

import gc
import sys

import torch
from torch.utils.data import TensorDataset

FIXED = "--fix" in sys.argv

torch.manual_seed(0)
torch.set_num_threads(1)
gc.collect()  # the imports leave a long collection due, which would stand out in runs this short


def random_data(samples):
    return TensorDataset(torch.randn(samples, 64), torch.randn(samples, 1))


def network():
    layers = [torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, 1))
