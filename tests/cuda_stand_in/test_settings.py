"""`run --set` and `tune` really apply the GPU's settings, and a plain loop is timed by the device's events."""

import json
from pathlib import Path

from lightning_steptime import load_report

from launch import python

SCRIPT = """
import json
import torch
from torch.utils.data import DataLoader

class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, 4, 3, 3))

    def forward(self, batch):
        seen["autocast"] = torch.is_autocast_enabled("cuda") and str(torch.get_autocast_dtype("cuda"))
        return self.weight * batch

seen = {}
model = Scaling().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for batch in DataLoader(torch.ones(24, 4, 3, 3), 2):
    model(batch.cuda(non_blocking=True)).sum().backward()
    optimizer.step()
seen |= {
    "pinned": batch.is_pinned(),
    "fused": bool(optimizer.defaults["fused"]),
    "tf32": torch.backends.cuda.matmul.allow_tf32,
    "benchmark": torch.backends.cudnn.benchmark,
    "channels_last": model.weight.is_contiguous(memory_format=torch.channels_last),
}
print(json.dumps(seen))
"""
SETTINGS = "pin_memory=1 fused=1 precision=bf16-mixed matmul_precision=high cudnn_benchmark=1 channels_last=1"


def seen_by_the_script(*options):
    Path("train.py").write_text(SCRIPT)
    status, out, err = python("-m", "lightning_steptime", "run", "train.py", *options, CUDA_VISIBLE_DEVICES="0")
    assert (status, "switched off" in err) == (0, False), err
    return json.loads(out)


def test_without_settings_nothing_changes():
    assert not any(seen_by_the_script().values())
    assert (load_report("steptime").clock, load_report("steptime").steps) == ("events", 12)


def test_each_setting_reaches_torch():
    seen = seen_by_the_script(*(f"--set={each}" for each in SETTINGS.split()))
    assert (all(seen.values()), seen["autocast"]) == (True, "torch.bfloat16"), seen
