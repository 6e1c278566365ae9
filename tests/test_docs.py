"""The docs' examples run, and what they show is what the product prints."""

import re
import runpy
import shlex
import sys

import pytest

import lightning_steptime
from lightning_steptime.findings import CODES

from harness import Model, loader, make_trainer, pl
from launch import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_each_code_has_one_entry():
    assert re.findall(r"^### `(.*)`$", (ROOT / "docs/findings.md").read_text(), re.MULTILINE) == list(CODES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, capsys):
    names = {name: getattr(lightning_steptime, name) for name in lightning_steptime.__all__}
    given = {**names, "Trainer": lambda **options: pl.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **options})}
    exec(code, {**given, "Model": Model, "model": Model(), "loader": loader()})
    assert ("lightning-steptime: 4 steps" in capsys.readouterr().out) == ("StepTimeCallback" in code)


@pytest.mark.parametrize(
    "line", [line for block in blocks("bash") for line in block.splitlines() if "lightning_logs" in line]
)
def test_commands(line, cli):
    for _ in range(2):
        make_trainer(lightning_steptime.StepTimeCallback(), logger=True).fit(Model(forward=5), loader(30))
    assert cli(*shlex.split(line, comments=True)[1:])[::2] == (0, "")


def test_the_audit_example(cli, monkeypatch):
    [(command, _, shown)] = [block.partition("\n") for block in blocks("console") if "audit-lr" in block]
    monkeypatch.chdir(ROOT)
    assert cli(*shlex.split(command)[2:]) == (1, shown, "")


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


def test_the_example_of_a_slowing_optimizer_runs(example):
    """Whether subnormals are slow depends on the processor, so that is left to the diagnosis benchmark."""
    assert "4,096 steps" in example("adam_slows_down", "--fix")
