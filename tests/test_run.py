"""The `run` command: the script is the user's own, and its training is timed once."""

import json
import signal
import textwrap
from pathlib import Path

import pytest
import transformers

from lightning_steptime import StepTimeCallback, StepTimer, load_report, load_reports, load_steps

from harness import PACKAGE, codes, only
from launch import ROOT, finish, free_port, python, start

TRAIN = """
import torch
from torch.utils.data import DataLoader

def train(steps=8, wrap=lambda model: model, after_step=lambda: None, **options):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(torch.randn(2 * steps, 4), 2, shuffle=True, **options)
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        after_step()
    return model, optimizer, loader
"""
RUN = ("-m", "lightning_steptime", "run")


def write(code, name="job/train.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(TRAIN + textwrap.dedent(code))
    return name


@pytest.mark.parametrize("how", [["job/train.py"], ["-m", "job.train"]])
def test_the_script_sees_prints_and_learns_what_it_would_alone(how):
    write("""
        import sys
        print(__name__, sys.argv, sys.path[0], __file__, __package__, sys.modules["__main__"].train is train)
        print([weight.tolist() for weight in train(num_workers=1)[0].parameters()], torch.rand(1))
        sys.exit(7)
    """)
    alone = python(*how, "--lr", "1", fresh=True)
    status, out, err = python(*RUN, *how, "--", "--lr", "1")
    assert (status, out) == alone[:2]
    assert (status, "lightning-steptime: 8 steps" in err, load_report("steptime").steps) == (7, True, 8)


def test_the_traceback_is_the_scripts_own():
    script = write("train(after_step=lambda: 1 / 0)")
    alone = python(script, fresh=True)
    status, _, err = python(*RUN, script)
    assert (status, err[err.index("Traceback") :]) == (1, alone[2])
    assert load_report("steptime").ending == "ZeroDivisionError"


def test_ctrl_c_ends_the_record_and_the_process_by_its_signal():
    process = start(
        *RUN, write("import time; train(after_step=lambda: print(flush=True) or time.sleep(60))"), fresh=True
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    status, _, err = finish(process)
    assert (status, err.rstrip().endswith("KeyboardInterrupt")) == (-signal.SIGINT, True)
    assert load_report("steptime").ending == "KeyboardInterrupt"


def test_a_script_without_an_update_gets_one_line(refused):
    status, out, err = python(*RUN, write("print('hello')"))
    assert (status, out, err.count("\n"), "no optimizer made an update" in err) == (0, "hello\n", 1, True)
    assert "nothing.py is not a file" in refused("run", "nothing.py")
    assert "'workers' is not a setting" in refused("run", "job/train.py", "--set", "workers=2")
    assert "a whole number" in refused("run", "job/train.py", "--set", "num_workers=many")


def test_spawned_ranks_are_one_job():
    script = write(f"""
        def main(rank):
            torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            train(wrap=torch.nn.parallel.DistributedDataParallel)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """)
    status, _, err = python(*RUN, script)
    report = load_report("steptime")
    assert (status, err.count("lightning-steptime:"), [rank["steps"] for rank in report.ranks]) == (0, 1, [8, 8]), err
    assert "comm" in report.seconds


@pytest.mark.parametrize("own", ["", "StepTimeCallback()"])
def test_a_lightning_script_gets_the_callbacks_and_is_timed_once(own):
    script = write(f"""
        import {PACKAGE} as pl
        from lightning_steptime import StepTimeCallback

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return self.layer(batch).sum()

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), 0.1)
                return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)]

        options = dict(accelerator="cpu", max_epochs=2, enable_progress_bar=False, enable_checkpointing=False)
        pl.Trainer(callbacks=[{own}], **options).fit(Model(), DataLoader(torch.randn(20, 4)))
    """)
    status, out, err = python(*RUN, script)
    [report] = load_reports(".")
    assert (status, (out + err).count("lightning-steptime: 40 steps"), "no optimizer" in err) == (0, 1, False)
    assert (report.steps, codes(report.findings)) == (40, ["lr-never-finishes"])


def test_set_changes_what_torch_is_given():
    script = write("""
        import json
        seen = []
        def watched(model):
            model[0].register_forward_hook(lambda module, args, output: seen.append(str(output.dtype)))
            return model
        model, optimizer, loader = train(wrap=watched)
        print(json.dumps([
            loader.num_workers, loader.persistent_workers, loader.batch_size, optimizer.defaults["fused"],
            torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark, seen[-1],
        ]))
    """)
    settings = "num_workers=1 persistent_workers=true batch_size=4 fused=True num_threads=2 matmul_precision=high"
    settings += " cudnn_benchmark=1 precision=bf16-mixed"
    status, out, err = python(*RUN, script, *(f"--set={each}" for each in settings.split()))
    assert (status, json.loads(out)) == (0, [1, True, 4, True, 2, "high", True, "torch.bfloat16"]), err
    assert load_report("steptime").settings["precision"] == "bf16-mixed"


def test_set_gives_a_stream_no_more_workers():
    script = write("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(3))
        print(len(list(DataLoader(Stream()))))
    """)
    assert python(*RUN, script, "--set=num_workers=2", "--set=persistent_workers=True")[:2] == (0, "3\n")


def example(name, *arguments):
    status, _, err = python(*RUN, ROOT / f"examples/plain/{name}.py", "--", *arguments)
    assert status == 0, err
    return load_report("steptime")


@pytest.mark.parametrize(
    ("name", "code"), [("workers_restart", "loader-startup"), ("loader_in_step", "loader-in-step")]
)
def test_an_example_shows_its_finding_and_its_cure(name, code):
    """Their faults are sleeps in other processes, far above the limits."""
    assert (code in codes(example(name).findings), code in codes(example(name, "--fix").findings)) == (True, False)


@pytest.mark.parametrize("length", [[], ["--epochs", 10]])
def test_the_halved_schedule_under_torchrun(length):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    status, _, err = python(*torchrun, *RUN, ROOT / "examples/plain/halved_schedule.py", *length, "--", "--short")
    report = load_report("steptime")
    finding = only([finding for finding in report.findings if finding.code.startswith("lr-")])
    assert (status, report.steps, len(report.ranks)) == (0, 400, 2), err
    assert (finding.code, finding.evidence["causes"]) == ("lr-ends-early", ["world_size"])
    assert "lasts 200 updates, which is 5 epochs of this loader" in " ".join(err.split())


def hugging_face_trainer(**options):
    if not transformers.is_torch_available():
        pytest.skip("this transformers needs a newer torch")
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    samples = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 48
    arguments = transformers.TrainingArguments(
        "output",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        num_train_epochs=3,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=True,
        disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:16], **options)


@pytest.mark.parametrize("kind", [StepTimeCallback, StepTimer])
def test_a_callback_for_hugging_faces_trainer_says_what_to_use(kind):
    with pytest.raises(TypeError, match=r"with StepTimer\(\)"):
        hugging_face_trainer(callbacks=[kind()])


@pytest.mark.real_clock
@pytest.mark.parametrize("is_too_short", [False, True])
def test_hugging_faces_trainer(is_too_short, capsys):
    trainer = hugging_face_trainer()
    if is_too_short:
        trainer.create_optimizer_and_scheduler(9)
        trainer._created_lr_scheduler = False
    with StepTimer() as timer:
        trainer.train()
    report = timer.report()
    assert (report.steps, report.settings["accumulate_grad_batches"]) == (18, 4)
    assert {"data", "forward", "backward", "optimizer", "validation", "checkpoint"} <= report.seconds.keys()
    assert [code for code in codes(report.findings) if code.startswith("lr-")] == ["lr-ends-early"] * is_too_short
    assert f"LambdaLR lasts {9 if is_too_short else 18} updates" in capsys.readouterr().err
    assert list(load_steps("steptime")["epoch"]) == [0] * 6 + [1] * 6 + [2] * 6
