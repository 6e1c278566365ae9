"""What the user was warned of during a run stays in its report."""

import pytest
import torch

from lightning_steptime import Finding, StepTimeCallback, load_report

from harness import Model, Samples, codes, spend, timed
from records import findings_of, made_up_rows

LEAK = Finding("memory-leak", "warning", "It runs out in 900 steps.", "Clear it.", {"where": "host"})


@pytest.mark.parametrize(("planned", "severity"), [({"run": 5000}, "warning"), ({}, "warning"), ({"run": 400}, "note")])
def test_a_warning_of_what_is_to_come_stands_unless_the_run_reached_its_end(planned, severity):
    [finding] = findings_of(made_up_rows(400), warned=[vars(LEAK) | {"steps": 120}], steps_planned=planned)
    assert (finding.code, finding.severity) == ("memory-leak", severity)
    assert finding.message.startswith("After 120 steps: It runs out in 900 steps.")


def test_a_cost_that_came_to_nothing_stays_as_a_note(our_warnings):
    class SlowAtFirst(Samples):
        def __getitem__(self, index):
            spend(50 if index < 60 else 0)
            return self.values[index]

    model = Model(forward=lambda batch: 10 if batch < 60 else 500)
    timer = StepTimeCallback(dirpath="record", ignore=["drift"])
    report = timed(model, torch.utils.data.DataLoader(SlowAtFirst(300)), timer=timer)
    assert [warning.partition(":")[0] for warning in our_warnings()] == ["input-bound"]
    assert (codes(report.findings), [each.code for each in report.findings]) == ([], ["input-bound"])
    assert load_report("record") == report
