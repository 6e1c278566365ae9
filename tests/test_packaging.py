import shutil
import zipfile
from pathlib import Path

import pytest

from lightning_steptime import __version__, load_report

from launch import ROOT, python


def test_the_demo_runs_from_a_built_wheel(tmp_path):
    pytest.importorskip("build")
    shutil.copytree(ROOT / "lightning_steptime", "source/lightning_steptime")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    status, out, err = python(
        "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", "source", fresh=True
    )
    assert status == 0, out + err
    zipfile.ZipFile(next(Path("source/dist").iterdir())).extractall("installed")
    assert {"py.typed", "page.html"} <= {path.name for path in Path("installed").rglob("*")}

    status, out, err = python("-m", "lightning_steptime", "demo", PYTHONPATH=str(tmp_path / "installed"))
    assert status == 0, err
    assert out.count("lightning-steptime: 256 steps") == 2
    assert "-m tensorboard.main --logdir steptime-demo" in out
    assert list(Path("steptime-demo/after/version_0").glob("events.out.tfevents.*"))
    assert [load_report(f"steptime-demo/{name}").steps for name in ("before", "after")] == [256, 256]
    assert f"-{__version__}-" in next(Path("source/dist").iterdir()).name


def test_both_package_names_in_one_process_and_their_log_levels_kept():
    pytest.importorskip("lightning")
    code = """
import logging, lightning.pytorch as new
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
from lightning_steptime import StepTimeCallback
new.Trainer(callbacks=StepTimeCallback(), logger=False, accelerator="cpu")
import pytorch_lightning as old
old.Trainer(callbacks=StepTimeCallback(), logger=False, accelerator="cpu")
"""
    status, _, err = python("-c", code, fresh=True)
    assert (status, err.count("GPU available"), "reduce_op" in err) == (0, 1, False), err


def test_lightning_can_be_quietened_after_we_were_imported_first():
    code = """
from lightning_steptime import StepTimeCallback
import logging, pytorch_lightning
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
pytorch_lightning.Trainer(callbacks=StepTimeCallback(), logger=False, accelerator="cpu")
assert not logging.getLogger("lightning.pytorch.utilities.rank_zero").filters
"""
    status, _, err = python("-c", code, fresh=True)
    assert (status, "GPU available" in err) == (0, False), err


def test_the_version(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"lightning-steptime {__version__}\n"
