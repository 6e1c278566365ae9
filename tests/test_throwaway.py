"""A script in a throwaway process sees what it would see in a real run, and changes nothing."""

import os
import pickle
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from lightning_steptime import InputError
from lightning_steptime.scripts import landlock, throwaway
from lightning_steptime.scripts.patching import when_imported
from lightning_steptime.scripts.running import Script
from lightning_steptime.scripts.throwaway import Throwaway

from launch import forked, python

HEAD = """
import bz2, glob, logging, os, shutil, sqlite3, subprocess, sys, tarfile, tempfile, zipfile
from pathlib import Path
import numpy as np, torch
"""


def contents(folder):
    """Everything in a folder, as the calling process sees it."""
    paths = sorted(Path(folder).rglob("*"))
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in paths
    }


def state(folder):
    stats = {path: path.lstat() for path in [folder, *folder.rglob("*")]}
    return contents(folder), {path: (each.st_mode, each.st_mtime_ns, each.st_nlink) for path, each in stats.items()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "runs/old").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in ("best.pt", "notes.txt", "runs/old/log.txt", "runs/last.txt"):
        (folder / name).write_text(f"the real {name}")
    (folder / "latest").symlink_to("runs/old")
    (folder / "link.txt").symlink_to("notes.txt")
    (folder / "helper.py").write_text("VALUE = 1")
    with closing(sqlite3.connect(folder / "study.db")) as database:
        database.execute("create table trials (loss)")
    monkeypatch.chdir(folder)
    return folder


def outcome(source, folder):
    """What the code finds, or the error that it meets, and the files that it sees afterwards."""
    names = {}
    try:
        exec(HEAD + source, names)
    except OSError as error:
        names["seen"] = type(error)
    return names.get("seen"), contents(folder)


OPERATIONS = [
    "with open('best.pt', 'w') as file: file.write('new'); seen = file.name",
    "with open('notes.txt', 'a') as file: file.write('more')",
    "with open('notes.txt', 'r+') as file: seen = file.read(3); file.write('X')",
    "open('notes.txt', 'x')",
    "open('absent/new.txt', 'w')",
    "open('runs', 'w')",
    "open('absent', 'r+')",
    "os.write(os.open(b'notes.txt', os.O_WRONLY), b'X'); os.truncate('best.pt', 3)",
    "Path('link.txt').write_text('through a link'); Path('latest/../last.txt').write_text('and up')",
    "Path('a/b').mkdir(parents=True); Path('a/b/c').touch(); seen = sorted(glob.glob('**', recursive=True))",
    "Path('notes.txt').touch(); os.chmod('best.pt', 0o700); os.chmod('runs', 0o700); seen = os.stat('best.pt').st_mode",
    "file = open('best.pt'); os.chmod(file.fileno(), 0o700); os.utime(file.fileno(), (1, 1))\n"
    "seen = os.stat('best.pt').st_mode, os.stat('best.pt').st_mtime",
    "os.fchmod(os.open('best.pt', os.O_RDONLY), 0o700); seen = os.stat('best.pt').st_mode",
    "file = open('new', 'w'); os.rename('new', 'other'); os.fchmod(file.fileno(), 0o700); seen = os.stat('other')[0]",
    "os.mkdir('runs')",
    "Path('draft').write_text('new'); os.replace('draft', 'best.pt')",
    "os.rename('best.pt', 'runs/best.pt'); seen = os.path.exists('best.pt'), sorted(os.listdir(b'runs'))",
    "os.rename('runs', 'older'); os.mkdir('runs'); seen = os.listdir('runs'), os.path.exists('latest')",
    "os.rename('empty', 'runs')",
    "os.rename('runs/old', 'empty')",
    "os.replace('best.pt', 'empty')",
    "os.remove('link.txt'); Path('best.pt').unlink(); os.rmdir('empty'); open('best.pt')",
    "os.rmdir('runs')",
    "shutil.rmtree('runs'); os.makedirs('runs/old'); seen = list(os.walk('runs'))",
    "shutil.rmtree('empty'); Path('empty').write_text('a file now')",
    "shutil.copy2('notes.txt', 'best.pt'); shutil.copytree('runs', 'copy'); shutil.move('copy', 'empty')",
    "os.symlink('../notes.txt', 'runs/new'); Path('runs/new').write_text('new'); seen = Path('runs/new').resolve()",
    "os.link('notes.txt', 'hard'); Path('hard').write_text('both')",
    "os.mkdir('out'); os.chdir('out'); Path('log').write_text(open('../notes.txt').read()); seen = Path.cwd()",
    "with tempfile.NamedTemporaryFile(dir='.', delete=False) as file: pass\nos.rename(file.name, 'best.pt')",
    "with tempfile.NamedTemporaryFile(dir='.'), tempfile.TemporaryDirectory(dir='runs'): seen = len(os.listdir())",
    "folder = tempfile.mkdtemp(); Path(folder, 'a').write_text('x'); shutil.move(folder, 'data')",
    "logging.FileHandler('notes.txt').emit(logging.makeLogRecord({'msg': 'a line'}))",
    "with bz2.open('best.pt', 'wb') as file: file.write(b'x')",
    "shutil.unpack_archive(shutil.make_archive('all', 'gztar', 'runs'), 'data'); os.remove('all.tar.gz')",
    "np.save('a', np.arange(3)); np.load('a.npy', 'r+')[0] = 7; seen = np.load('a.npy')[0]",
    "np.arange(2).tofile('best.pt'); np.savetxt('notes.txt', [1]); seen = np.loadtxt('notes.txt')",
    "np.savetxt(Path('b'), [2]); seen = np.genfromtxt('b')",
    "torch.save(torch.ones(2), 'best.pt'); seen = torch.load('best.pt', mmap=True, weights_only=True).tolist()"
    "; os.remove('best.pt')",
    "torch.serialization.save(obj=3, f=Path('new.pt')); seen = torch.load(f='new.pt', weights_only=True)"
    "; os.remove('new.pt')",
    "from safetensors.torch import *; save_file({'w': torch.ones(1)}, 'best.pt'); seen = load_file('best.pt')",
    "from tokenizers import Tokenizer, models; Path('new.json').write_text(Tokenizer(models.BPE()).to_str())\n"
    "seen = Tokenizer.from_file('new.json').to_str()",
    "with sqlite3.connect('study.db') as database: database.execute('insert into trials values (1)')\n"
    "seen = sqlite3.connect('file:study.db?mode=ro', uri=True).execute('select * from trials').fetchall()",
    "print('x', file=open(os.devnull, 'w')); seen = os.path.exists(''), sqlite3.connect(':memory:').total_changes",
]


@pytest.mark.parametrize("source", OPERATIONS)
def test_it_sees_what_a_real_run_sees_and_changes_nothing(source, project, tmp_path, monkeypatch):
    for package in ("safetensors", "tokenizers"):
        if package in source:
            pytest.importorskip(package)
    monkeypatch.setattr(throwaway, "refuse_writes_outside", lambda folder: None)  # as on a system without Landlock
    before = state(project)
    thrown_away = Throwaway.run(lambda process: outcome(source, project))
    assert state(project) == before
    real = tmp_path / "real"
    assert forked(lambda: real.write_bytes(pickle.dumps(outcome(source, project))) and 0)[0] == 0
    assert thrown_away == pickle.loads(real.read_bytes())


@pytest.mark.skipif(not landlock.available_version(), reason="needs Landlock")
@pytest.mark.parametrize(
    "source",
    [
        "import io; io.FileIO('best.pt', 'w')",
        "subprocess.run('echo x > best.pt; rm -r runs; mv notes.txt moved; mkdir logs', shell=True)",
    ],
)
def test_what_cannot_be_redirected_is_refused(source, project):
    before = state(project)
    assert Throwaway.run(lambda process: outcome(source, project))[1] == before[0]
    assert state(project) == before


def test_other_programs_and_loader_workers_still_work(project):
    source = """
torch.multiprocessing.set_start_method("fork")
folder = tempfile.mkdtemp()
subprocess.run(["cp", "notes.txt", folder], check=True)
shutil.move(f"{folder}/notes.txt", "cached.txt")
read = lambda batch: torch.tensor(len(Path("cached.txt").read_text()))
seen = [int(batch) for batch in torch.utils.data.DataLoader([0], num_workers=1, collate_fn=read)]
"""
    assert Throwaway.run(lambda process: outcome(source, project))[0] == [len("the real notes.txt")]


def test_the_hub_downloads_without_its_native_client(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_DISABLE_XET", False)
    runtime = pytest.importorskip("huggingface_hub.utils._runtime")
    assert not Throwaway.run(lambda process: runtime.is_xet_available())


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_script_can_compile_for_the_cpu(tmp_path):
    Path("script.py").write_text("""
from lightning_steptime.scripts.throwaway import Throwaway

def work(process):
    import torch._inductor.config
    torch._inductor.config.cpp.vec_isa_ok = False  # saves the trial compilations
    return torch.compile(lambda values: values * 2 + 1)(torch.ones(2)).tolist()

print(Throwaway.run(work))""")
    (tmp_path / "temporary").mkdir()
    status, out, err = python("script.py", fresh=True, TMPDIR=str(tmp_path / "temporary"))
    assert (status, out, os.listdir(tmp_path / "temporary")) == (0, "[3.0, 3.0]\n", []), err


def test_data_in_the_temporary_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (tmp_path / "staged").write_text("data")

    def work(process):
        subprocess.run(["mktemp"], check=True)
        return [Path(folder, "staged").read_text() for folder in (os.environ["TMPDIR"], tempfile.gettempdir())]

    assert Throwaway.run(work) == ["data", "data"]
    assert os.listdir(tmp_path) == ["staged"]


def test_a_file_too_large_to_copy_is_not_opened_for_writing(project):
    with open("tokens.bin", "wb") as sparse:
        sparse.truncate(shutil.disk_usage(tempfile.gettempdir()).free)

    def work(process):
        with pytest.raises(OSError, match="no room for a throwaway copy"):
            open("tokens.bin", "r+b")  # noqa: SIM115
        return os.path.getsize("tokens.bin")

    assert Throwaway.run(work) == os.path.getsize("tokens.bin")
    os.remove("tokens.bin")


@pytest.mark.parametrize("script", [Script("train.py", False, ["-x"]), Script("train", True, ["-x"])])
def test_a_script_runs_as_under_python_and_leaves_nothing(script, project, capfd, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("train.py").write_text(
        "import atexit, helper, os, sys\natexit.register(os.remove, 'best.pt')\n"
        "print(__name__, __file__, sys.argv[1:], helper.VALUE)"
    )
    before = state(project)
    said, scratch = Throwaway.run(lambda process: (script.run() or process.last_line_of_output(), process.scratch))
    assert said == f"__main__ {project / 'train.py'} ['-x'] 1"
    assert (state(project), scratch.exists(), tuple(capfd.readouterr())) == (before, False, ("", ""))


def test_a_process_that_dies_is_reported():
    with pytest.raises(InputError, match=r"ended with status 5\. out of luck"):
        Throwaway.run(lambda process: print("out of luck") or os._exit(5))


def test_the_result_does_not_wait_for_a_forked_worker():
    def work(process):
        if os.fork() == 0:
            signal.pause()
        return 7

    assert forked(lambda: Throwaway.run(work))[0] == 7


@pytest.mark.parametrize("is_killed", [False, True])
def test_nothing_runs_on_after_the_command(is_killed, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    reader, writer = os.pipe()

    def work(process):
        sleeper = subprocess.Popen(["sleep", "100"], pass_fds=[writer])
        if is_killed:
            os.kill(os.getppid(), signal.SIGKILL)
            sleeper.wait()

    assert forked(lambda: Throwaway.run(work))[0] == (-signal.SIGKILL if is_killed else 0)
    os.close(writer)
    with open(reader) as pipe:
        assert select.select([pipe], [], [], 60)[0], "a process still holds the pipe"


@pytest.mark.parametrize(
    ("tracker", "source"),
    [
        ("wandb", "seen = wandb.init(mode='offline').disabled"),
        ("mlflow", "mlflow.set_tracking_uri(Path('mine').absolute().as_uri()); seen = bool(mlflow.start_run())"),
    ],
)
def test_no_run_is_started_in_a_tracker(tracker, source, project):
    pytest.importorskip(tracker)
    before = contents(project)
    assert Throwaway.run(lambda process: outcome(f"import {tracker}\n{source}", project)) == (True, before)


def test_a_module_from_a_zip_file_is_patched_and_not_one_that_it_imports():
    with zipfile.ZipFile("both.zip", "w") as archive:
        archive.writestr("outer.py", "import inner")
        archive.writestr("inner.py", "")

    def importing():
        sys.path.insert(0, "both.zip")
        when_imported("outer", lambda module: print(module.__name__))
        __import__("outer")

    assert forked(importing)[:2] == (0, "outer\n")
