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


@pytest.mark.real_clock
@pytest.mark.parametrize(
    ("example", "code"),
    [
        ("workers_restart", "loader-startup"),
        ("loader_in_step", "loader-in-step"),
        ("negative_step", "clock-jump"),
        ("adam_slows_down", None),
    ],
)
def test_the_examples(example, code, monkeypatch, capsys):
    """Their faults are sleeps, far above the limits. Whether subnormals are slow depends on the processor."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def output(*arguments):
        monkeypatch.setattr(sys, "argv", [example, *arguments])
        sys.modules.pop("common", None)
        runpy.run_path(str(ROOT / f"examples/{example}.py"), run_name="__main__")
        return capsys.readouterr().out

    faulty, fixed = output(), output("--fix")
    assert (code or "4,096 steps") in faulty
    assert "lightning-steptime: " in fixed
    assert f"WARNING {code}" not in fixed
    assert "took -" not in fixed
