"""An unfreezing explains a rise only in the phases that it can slow, at its time, and up to its size."""

import pytest
import torch

from harness import Model, Samples, loader, spend, timed
from records import findings_of, made_up_rows

STEPS = 200


class Unfreezing(Model):
    """Its bias is unfrozen after ``at`` batches, and with ``many`` also thirty other parameters."""

    def __init__(self, at, many=False, **costs):
        super().__init__(**{"forward": 6, "backward": 4, "optimizer": 1, **costs})
        self.at = at
        self.others = torch.nn.ParameterList(torch.zeros(4) for _ in range(30 * many))
        self.requires_grad_(False).layer.weight.requires_grad_(True)

    def on_train_batch_start(self, *args):
        if self.batches == self.at:
            self.requires_grad_(True)


def jump(at, before, after):
    return lambda batches: after if batches > at else before


def ramp(at, before, after):
    return lambda batches: before + (after - before) * max(0, batches - at) / (STEPS - at)


def drift_of(model, data=None, **options):
    [finding] = [each for each in timed(model, data or loader(STEPS), **options).findings if each.code == "drift"]
    return finding.severity, finding.evidence["bucket"], "unfrozen" in finding.message


@pytest.mark.parametrize("cost", [ramp(0, 0.4, 20), jump(10, 0.4, 20), jump(100, 0.4, 20)])
def test_a_slowing_loader_is_never_put_down_to_it(cost):
    class Slowing(Samples):
        def __getitem__(self, index):
            spend(cost(index))
            return super().__getitem__(index)

    assert drift_of(Unfreezing(10), torch.utils.data.DataLoader(Slowing(STEPS))) == ("warning", "data", False)


@pytest.mark.parametrize(
    ("model", "bucket"),
    [
        (lambda: Unfreezing(10, backward=jump(120, 4, 16)), "backward"),
        (lambda: Unfreezing(120, many=True, backward=jump(70, 4, 16)), "backward"),
        (lambda: Unfreezing(10, many=True, optimizer=ramp(0, 1, 25)), "optimizer"),
        (lambda: Unfreezing(100, optimizer=jump(100, 1, 25)), "optimizer"),
        (lambda: Unfreezing(100, many=True, forward=jump(100, 6, 60)), "forward"),
        (lambda: Unfreezing(60, backward=jump(60, 4, 16), optimizer=ramp(90, 1, 25)), "optimizer"),
    ],
    ids=["later", "earlier", "steady", "too large", "forward", "beside what it explains"],
)
def test_what_it_cannot_explain_is_a_warning(model, bucket):
    assert drift_of(model()) == ("warning", bucket, False)


@pytest.mark.parametrize("at", [30, 100, 165])
@pytest.mark.parametrize("many", [False, True])
def test_what_it_explains_is_a_note(at, many):
    model = Unfreezing(at, many, backward=jump(at, 4, 16), optimizer=jump(at, 1, 2.5 if many else 1))
    assert drift_of(model) == ("note", "backward", True)


@pytest.mark.parametrize("first_step", [0, 5000])
def test_in_a_noisy_run_that_was_resumed_and_sampled_rarely(first_step):
    rows = made_up_rows(extra=lambda step: {"backward": 30 * (step >= 170)})
    rows = [row | {"step": row["step"] + first_step} if "step" in row else row for row in rows]
    vitals = [{"steps": 128, "trainable": 2}, {"steps": 256, "trainable": 60}]
    assert [(each.code, each.severity) for each in findings_of(rows, vitals=vitals)] == [("drift", "note")]
