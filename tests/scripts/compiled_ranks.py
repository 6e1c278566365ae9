"""Fits compiled steps on two gloo ranks, without our callbacks and with them, and saves the outcomes as JSON."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from compiling import outcome

from safety import both

CALLS = {
    "all_reduce": lambda module, values: dist.all_reduce(values, op=dist.ReduceOp.MAX),
    "all_gather": lambda module, values: dist.all_gather([values.clone(), values.clone()], values),
}


def with_and_without(call, **options):
    return [outcome(call, True, callbacks, strategy="ddp", devices=2, **options) for callbacks in ([], both())]


if __name__ == "__main__":
    outcomes = {name: with_and_without(call) for name, call in CALLS.items()}
    if torch.__version__ >= "2.8":  # compiled autograd refuses DDP's C++ reducer
        torch._dynamo.config.optimize_ddp = "python_reducer"
        outcomes["compiled autograd"] = with_and_without(lambda module, values: None, in_backward=True)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        Path("outcomes.json").write_text(json.dumps(outcomes))
