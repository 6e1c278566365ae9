"""What users have stored, and what their programs rely on. The samples are of release bc474c0, or as named."""

import inspect
import json
import pickle
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import lightning_steptime as steptime

from harness import Model, Recording, Validated, codes, loader, make_trainer, timed
from schedules import by, linear

SAMPLES = Path(__file__).parent / "samples"


def unpickled(name):
    return pickle.loads((SAMPLES / f"pickles/{name}.pickle").read_bytes())


def test_callbacks_pickled_before_a_fit_keep_their_options():
    (timer, check), logger = unpickled("before-fit"), Recording()
    make_trainer(timer, check, logger=logger).fit(Model(linear(5)), loader(10))
    assert (logger.steps("steptime/step_ms"), codes(check.findings)) == ([4, 9], ["lr-ends-early"])
    assert Path("record").is_dir()


def test_callbacks_pickled_after_a_fit_keep_their_results():
    timer, check = unpickled("after-fit")
    saved = json.loads((SAMPLES / "pickles/after-fit.json").read_text())
    assert {name: timer.report().to_dict()[name] for name in saved["report"]} == saved["report"]
    assert [vars(finding) for finding in check.findings] == saved["findings"]
    make_trainer(timer, check).fit(Model(), loader())
    assert (timer.report().steps, check.findings) == (4, [])


def test_callbacks_that_458e602_pickled_before_a_fit_keep_their_options(capsys):
    (timer, check), logger = unpickled("458e602-before-fit"), Recording()
    model = Model(by(lambda step: 0.1 * max(0, 1 - step / 5)))  # it has a low peak, which the check ignores
    make_trainer(timer, check, logger=logger).fit(model, loader(10))
    assert logger.steps("steptime/step_ms") == [4, 9]
    assert [finding.code for finding in check.findings] == ["lr-ends-early"]
    assert (steptime.load_report("record").steps, capsys.readouterr().out) == (10, "")


@pytest.mark.parametrize("weights_only", [False, True])
def test_callbacks_in_a_checkpoint_of_856a0d3(weights_only):
    if weights_only and torch.__version__ < "2.5":
        pytest.skip("this torch has no safe_globals")
    classes = [steptime.StepTimeCallback, steptime.LRScheduleCheck]
    with torch.serialization.safe_globals(classes) if weights_only else nullcontext():
        checkpoint = torch.load(SAMPLES / "pickles/856a0d3.ckpt", weights_only=weights_only)
    timer, check = checkpoint["hyper_parameters"]["callbacks"]
    assert (timer.report().steps, timer.report().seconds["data"]) == (40, pytest.approx(3.9))
    assert (codes(timer.report().findings), codes(check.findings)) == (
        ["input-bound", "lr-ends-early"],
        ["lr-ends-early"],
    )
    make_trainer(timer, check, logger=(logger := Recording())).fit(Model(), loader(10))
    assert logger.steps("steptime/step_ms") == [4, 9]


def test_what_458e602_pickled_after_a_fit_keeps_its_results():
    timer, check, report, finding, *errors = unpickled("458e602-after-fit")
    saved = json.loads((SAMPLES / "format-1-458e602.json").read_text())
    for each in (timer.report(), report):
        assert type(each) is steptime.Report
        assert {name: each.to_dict()[name] for name in saved} == saved
        assert "WARNING input-bound" in str(each)
    assert [vars(each) for each in check.findings] == [each for each in saved["findings"] if each["code"][:3] == "lr-"]
    assert (type(finding), vars(finding) in saved["findings"]) == (steptime.Finding, True)
    assert [(type(error), str(error)) for error in errors] == [
        (steptime.InputError, "x"),
        (steptime.LRScheduleError, "y"),
        (steptime.StepTimeWarning, "z"),
    ]


@pytest.mark.parametrize("name", ["format-1", "format-1-two-ranks", "format-1-458e602"])
def test_a_record_of_format_1_gives_the_report_that_it_gave(name, cli):
    saved, now = (
        json.loads((SAMPLES / f"{name}.json").read_text()),
        json.loads(cli("report", SAMPLES / name, "--json")[1]),
    )
    for finding in saved["findings"]:
        [found] = [other for other in now["findings"] if other["code"] == finding["code"]]
        assert finding["evidence"].items() <= found["evidence"].items()
        assert (found["severity"], found["seconds_lost"]) == (finding["severity"], finding["seconds_lost"])
    saved["wall_seconds"] = pytest.approx(saved["wall_seconds"], rel=1e-12)  # `sum` rounds differently from Python 3.12
    assert {key: now[key] for key in saved if key != "findings"} == {
        key: saved[key] for key in saved if key != "findings"
    }


def test_the_public_names_and_arguments():
    def arguments(function):
        return {name: value.default for name, value in inspect.signature(function).parameters.items()}.items()

    names = (
        "Finding InputError LRScheduleCheck LRScheduleError Report StepTimeCallback StepTimeWarning load_report section"
    )
    assert all(getattr(steptime, name) and name in steptime.__all__ for name in names.split())
    options = {"log_every_n_steps": None, "sync": "events", "dirpath": None, "summary": True, "ignore": ()}
    assert arguments(steptime.StepTimeCallback) >= {**options, "progress_bar": False, "charts": True}.items()
    assert arguments(steptime.LRScheduleCheck) >= {"expect": None, "on_error": "warn", "ignore": ()}.items()
    assert list(dict(arguments(steptime.Finding))) == ["code", "severity", "message", "fix", "evidence", "seconds_lost"]
    saved = json.loads((SAMPLES / "format-1.json").read_text())
    assert list(dict(arguments(steptime.Report)))[: len(saved) - 1] == list(saved)[1:]


def test_the_logged_keys():
    class Sectioned(Validated):
        def loss(self, batch):
            with steptime.section("loss"):
                return super().loss(batch)

    logger, callbacks = Recording(), [steptime.LRScheduleCheck()]
    timed(Sectioned(linear(4), forward=1), val=loader(), callbacks=callbacks, logger=logger)
    in_a_step = ("data", "transfer", "forward", "backward", "optimizer", "logging", "other")
    assert logger.points.keys() >= {
        *(f"steptime/{name}_ms" for name in (*in_a_step, "step", "step_max", "section/loss")),
        *(f"steptime/epoch/{name}_s" for name in (*in_a_step, "setup", "loader_start", "validation")),
        *("steptime/samples_per_s", "steptime/host_memory_mb", "lr/CostlySGD", "lr_expected/CostlySGD"),
    }


def test_the_json_of_compare(cli):
    result = json.loads(cli("compare", SAMPLES / "format-1", SAMPLES / "format-1", "--json", "--fail-over", 5)[1])
    names = "format total buckets samples_per_s slowdown_percent uncertainty_percent findings_gone findings_new"
    assert result.keys() >= {*names.split(), "differences", "notes", "failed"}
    assert result["total"].keys() >= {"before", "after", "change", "uncertainty", "verdict"}
