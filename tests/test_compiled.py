"""``torch.compile`` makes the same graphs with our process-wide wraps as without them."""

import json
from pathlib import Path

import pytest
import torch
from compiling import outcome

from lightning_steptime.base.patches import Patches

from harness import Recording
from launch import ROOT, python
from safety import both

TRACEABLE = {
    "clip_norm": lambda module, values: torch.nn.utils.clip_grad_norm_(module.layer.weight, 1.0),
    "clip_value": lambda module, values: torch.nn.utils.clip_grad_value_(module.layer.weight, 1.0),
    "metric_update": lambda module, values: module.total.update(values),
}
BREAKING = {
    "metric": lambda module, values: module.total(values),
    "loader_start": lambda module, values: next(iter(module.inner)),
    "worker_start": lambda module, values: module.global_step or list(module.with_worker),
    "loader_read": lambda module, values: next(module.inner_batches),
    "backward": lambda module, values: module.layer(values).sum().backward(),
    "autograd_backward": lambda module, values: torch.autograd.backward(module.layer(values).sum()),
    "optimizer": lambda module, values: module.optimizer.step(),
    "plateau": lambda module, values: module.plateau.step(values.sum()),
    "plateau_number": lambda module, values: module.plateau.step(1.0),
    "logger": lambda module, values: module.logger.save(),
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_a_whole_graph_stays_whole(name):
    graphs, weights = expected = outcome(TRACEABLE[name], True, [])
    if not graphs and torch.__version__ < "2.5":
        pytest.skip("this torch cannot compile it whole without us either")
    assert (bool(graphs), type(weights)) == (True, list)
    assert outcome(TRACEABLE[name], True, both()) == expected


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("name", BREAKING)
def test_graphs_break_where_they_do_without_us(name, fullgraph):
    ours, expected = (outcome(BREAKING[name], fullgraph, callbacks, logger=Recording()) for callbacks in (both(), []))
    assert ours == expected


def test_an_autocast_on_a_gpu_whose_peak_is_known(cuda):
    def autocast(module, values):
        with torch.autocast("cpu"):
            module.layer(values)

    torch.cuda.get_device_name = lambda device: "NVIDIA L4"  # the fixture puts the real one back
    graphs, weights = expected = outcome(autocast, True, [])
    assert (len(graphs), type(weights)) == (1, list)
    assert outcome(autocast, True, both()) == expected


def test_what_the_sanity_check_compiled_is_not_compiled_again():
    ours, expected = (outcome(TRACEABLE["metric_update"], True, each, validates=True) for each in (both(), []))
    assert ours == expected


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="this torch cannot trace backward")
def test_a_backward_pass_that_the_compiler_traces():
    def backward(module, values):
        module.layer(values).sum().backward()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        graphs, weights = expected = outcome(backward, True, [])
        assert (len(graphs), type(weights)) == (1, list)
        assert outcome(backward, True, both()) == expected


def test_collectives_and_compiled_autograd_on_two_ranks():
    status, _, err = python(ROOT / "tests/scripts/compiled_ranks.py")
    assert (status, "switched off" in err) == (0, False), err
    for name, ((graphs, weights), ours) in json.loads(Path("outcomes.json").read_text()).items():
        assert (bool(graphs), type(weights)) == (True, list), name
        assert ours == [graphs, weights], name


def test_a_process_group_written_in_python_does_not_inherit_the_wrap():
    class Group(torch.distributed.ProcessGroup):
        pass

    seen = []
    with Patches() as patches:
        patches.observe(torch.distributed.ProcessGroup, "allreduce", lambda *args: seen.append(args))
        for group in (Group(0, 1), torch.distributed.ProcessGroup(0, 1)):
            with pytest.raises(RuntimeError, match=r"[Bb]ackend"):
                group.allreduce([torch.ones(1)])
    assert len(seen) == 1
