"""The docs' examples run, and what they show is what the product prints."""

import ast
import dataclasses
import inspect
import re
import runpy
import shlex
import sys

import pytest
import pytorch_lightning
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import lightning_steptime
from lightning_steptime.findings import CODES
from lightning_steptime.report.compare import Comparison
from lightning_steptime.report.job import Attempt, Job
from lightning_steptime.report.model import Report
from lightning_steptime.report.runs import Cause

from harness import Model, loader, make_trainer, pl, spend
from launch import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_each_code_has_one_entry():
    assert re.findall(r"^### `(.*)`$", (ROOT / "docs/findings.md").read_text(), re.MULTILINE) == list(CODES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, capsys):
    names = {name: getattr(lightning_steptime, name) for name in lightning_steptime.__all__}
    given = {**names, "Trainer": lambda **options: pl.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **options})}
    exec(code, {**given, "Model": Model, "model": Model(), "loader": loader()})
    assert ("lightning-steptime: 4 steps" in capsys.readouterr().out) == ("StepTime" in code)


@pytest.mark.parametrize(
    "line", [line for block in blocks("bash") for line in block.splitlines() if "lightning_logs" in line]
)
def test_commands(line, cli):
    for _ in range(2):
        make_trainer(lightning_steptime.StepTimeCallback(), logger=True).fit(Model(forward=5), loader(30))
    assert cli(*shlex.split(line, comments=True)[1:])[::2] == (0, "")


@pytest.mark.parametrize("block", [block for block in blocks("console") if "check-lr" not in block])
def test_a_command_prints_what_is_shown(block, cli, monkeypatch):
    """test_preflight.py does the same for check-lr. A last line of three dots stands for the rest."""
    command, _, shown = block.partition("\n")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("lightning_steptime.record.process._machine", lambda: "not where the records were made")
    status, out, err = cli(*shlex.split(command)[2:])
    if shown.endswith("\n...\n"):
        out = out[: len(shown) - 4] + "...\n"
    assert (status, out, err) == (int("audit-lr" in command or "Gate failed" in shown), shown, "")


def test_the_reference_has_every_field_option_and_flag(cli, capsys):
    names = [field.name for kind in (Report, Job, Attempt, Comparison, Cause) for field in dataclasses.fields(kind)]
    for callback in (
        lightning_steptime.StepTimeCallback,
        lightning_steptime.LRScheduleCheck,
        lightning_steptime.StepTimer,
    ):
        names += inspect.signature(callback).parameters
    for command in ("demo", "run", "tune", "report", "runs", "compare", "selftest", "check-lr", "audit-lr"):
        with pytest.raises(SystemExit):
            cli(command, "--help")
        names += set(re.findall(r"--[a-z-]+", capsys.readouterr().out.partition("\n\n")[0]))
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}`|(?=--){name}\b", reference)] == []


@pytest.mark.parametrize("folder", sorted(ROOT.glob("examples/records/*")), ids=lambda folder: folder.name)
def test_a_kept_record_still_fits_its_script(folder):
    """An edit to an example would otherwise leave the manual pointing at the wrong line."""
    report = lightning_steptime.load_report(folder)
    lines = [
        line
        for each in (*report.lines.values(), *(f.evidence.get("lines", []) for f in report.findings))
        for line in each
    ]
    assert lines
    for line in lines:
        file, _, number = line["location"].partition(":")
        functions = [
            node.name
            for node in ast.walk(ast.parse((ROOT / "examples" / file).read_text()))
            if isinstance(node, ast.FunctionDef) and node.lineno <= int(number) <= node.end_lineno
        ]
        assert (functions or ["<module>"])[0] in line["function"]


@pytest.fixture
def example(monkeypatch, capsys):
    def output(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        sys.modules.pop("common", None)
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(ROOT / "examples")
    return output


@pytest.mark.real_clock
@pytest.mark.parametrize(
    ("name", "code"), [("workers_restart", "loader-startup"), ("loader_in_step", "loader-in-step")]
)
def test_an_example_shows_its_finding_and_its_cure(name, code, example):
    """Their faults are sleeps in other processes, far above the limits."""
    faulty, fixed = example(name), example(name, "--fix")
    assert (f"WARNING {code}" in faulty, f"WARNING {code}" in fixed, "lightning-steptime: " in fixed) == (
        True,
        False,
        True,
    )


def test_the_example_of_a_negative_step(example):
    faulty, fixed = example("negative_step"), example("negative_step", "--fix")
    assert ("NOTE clock-jump" in faulty, "took -" in faulty, "took -" in fixed) == (True, True, False)


def test_the_example_of_a_slowing_optimizer(example, monkeypatch):
    """Only some processors are slow with subnormals, so each that the real Adam makes costs hand-advanced time."""

    def pay(optimizer, *args):
        state = torch.cat([each["exp_avg"].flatten()[::16] for each in optimizer.state.values()]).abs()
        subnormal = (state > 0) & (state < torch.finfo(state.dtype).tiny)
        spend(1 + 100 * subnormal.float().mean().item())

    trainer = pytorch_lightning.Trainer  # the state takes some 800 steps to decay
    monkeypatch.setattr(pytorch_lightning, "Trainer", lambda **options: trainer(**options | {"max_epochs": 20}))
    with register_optimizer_step_post_hook(pay):
        try:
            faulty, fixed = example("adam_slows_down"), example("adam_slows_down", "--fix")
        finally:
            torch.set_flush_denormal(False)
    assert ("WARNING drift" in faulty, "subnormal" in faulty) == (True, True), faulty
    assert ("drift" in fixed, "lightning-steptime: 1,280 steps" in fixed) == (False, True), fixed
