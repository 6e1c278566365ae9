import gzip
import json
import random
import shutil
import sys
from pathlib import Path

import fsspec
import pytest

from lightning_steptime import InputError, LRScheduleCheck, StepTimeCallback, __version__, load_report, section

from draws import seeds
from harness import Model, Validated, loader, pl, timed
from records import digest_of, made_up_rows, write_record
from schedules import linear

SAMPLES = Path(__file__).parent / "samples"


def recorded(model, train=None, dirpath="record", **options):
    return timed(model, train, timer=StepTimeCallback(dirpath=dirpath), **options)


def the_file(folder="record"):
    [path] = Path(folder).iterdir()
    return path


def test_the_loaded_report_is_the_live_one():
    class Busy(Validated):
        def loss(self, batch):
            with section("naïve <b>"):
                return super().loss(batch)

    model = Busy(linear(100), forward=lambda batches: random.Random(batches).uniform(5, 20), validation=30)
    logger = pl.loggers.CSVLogger("logs")
    report = timed(model, loader(400, ms=9), loader(2), [LRScheduleCheck()], logger=logger, max_epochs=2)
    assert {"input-bound", "lr-ends-early"} == {finding.code for finding in report.findings}
    for path in ("logs", logger.log_dir, f"{logger.log_dir}/steptime", the_file(f"{logger.log_dir}/steptime")):
        assert load_report(path) == report
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()


def test_a_record_of_format_1_opens():
    report = load_report(SAMPLES / "format-1")
    assert (report.steps, report.world_size, report.wall_seconds) == (120, 1, pytest.approx(6.0))
    assert report.sections == {"loss": pytest.approx(1.2)}
    assert [finding.code for finding in report.findings] == ["input-bound", "lr-ends-early"]


def test_what_a_kill_would_leave():
    class Copying(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 290:
                shutil.copytree("record", "killed")
                self.live = self.trainer.callbacks[0].report()

    model = Copying(forward=1000)
    recorded(model, loader(300))
    report = load_report("killed")
    assert 285 <= report.steps <= 290 == model.live.steps
    assert report.ending == ("running" if sys.platform == "linux" else "killed or still running")


def test_a_torn_tail_is_read_as_far_as_it_goes():
    path = the_file(write_record("record", made_up_rows(1000)))
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    report = load_report("record")
    assert 300 < report.steps < 600
    assert "cut short" in " ".join(str(report).split())


def test_a_missing_rank_is_named():
    for rank in (0, 2):
        write_record("record", made_up_rows(10), fit="fit0-ab", rank=rank, world_size=3)
    report = load_report("record")
    assert ([rank["rank"] for rank in report.ranks], report.notes) == ([0, 2], ["The numbers of rank 1 are missing."])


def test_a_wrong_value_in_another_ranks_file_costs_only_that_rank():
    write_record("record", made_up_rows(10), fit="fit0-ab", rank=0, world_size=2)
    write_record("record", made_up_rows(10), fit="fit0-ab", rank=1, world_size=2, hangs=[{"rank": 1}])
    report = load_report("record")
    assert (report.steps, "The record of rank 1 cannot be read." in report.notes) == (10, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b'{"record": "lightning-steptime record", "format": 2}\n'), "Upgrade"),
        (gzip.compress(b'{"hello": 1}\n'), "not a lightning-steptime record"),
        (b"step,lr\n1,0.1\n", "not a lightning-steptime record"),
        (b"", "not a lightning-steptime record"),
    ],
    ids=["newer", "other JSON", "CSV", "empty"],
)
def test_refusals(content, cause):
    Path("fit0-ab-rank0.jsonl.gz").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_report(".")


def test_a_later_fit_never_overwrites_and_is_the_one_loaded():
    for steps in range(1, 13):
        recorded(Model(forward=1), loader(steps))
    assert load_report("record").steps == 12
    assert sorted(load_report(path).steps for path in Path("record").iterdir()) == list(range(1, 13))


@pytest.mark.parametrize("chunk", [1, 512])
def test_under_100_bytes_a_step(chunk):
    assert the_file(write_record("record", made_up_rows(2000), chunk)).stat().st_size < 100 * 2000


def test_the_digest_is_bounded_and_indifferent_to_chunking():
    rows = made_up_rows(9000)
    whole, pieces = digest_of(rows), load_report(write_record("record", rows, 37))
    assert len(whole.step_sample) == 4096
    assert pieces.seconds == whole.rank_totals().seconds
    assert pieces.median_ms["forward"] == pytest.approx(6, rel=0.01)


def test_a_remote_folder():
    report = recorded(Model(forward=500), loader(40), "memory://bucket/run")
    assert len(fsspec.filesystem("memory").ls("/bucket/run")) > 1
    assert load_report("memory://bucket/run") == report


def test_what_a_later_version_adds_is_ignored():
    def added(value):
        if (isinstance(value, dict) and {"steps", "seconds"} <= value.keys()) or (
            isinstance(value, dict) and "code" in value
        ):
            return {**value, "added": [1]}
        return value

    for path in sorted((SAMPLES / "format-1-two-ranks").iterdir()):
        header, *chunks = (
            json.loads(line, object_hook=added) for line in gzip.decompress(path.read_bytes()).splitlines()
        )
        for chunk in chunks:
            chunk["facts"]["added"], chunk["rows"]["added"], chunk["added"] = {"a": None}, ["text"], 1
        Path(path.name).write_bytes(
            gzip.compress("".join(json.dumps(line) + "\n" for line in ({**header, "added": 1}, *chunks)).encode())
        )
    assert b'"added": [1]' in gzip.decompress(min(Path().iterdir()).read_bytes())
    assert load_report(".") == load_report(SAMPLES / "format-1-two-ranks")


def test_the_record_names_the_version_that_wrote_it():
    assert recorded(Model()).settings["lightning_steptime"] == __version__
    assert json.loads(gzip.decompress(the_file().read_bytes()).splitlines()[0])["version"] == __version__


def mangled(value, draw):
    if isinstance(value, dict | list) and value and draw.random() < 0.8:
        key = draw.choice(list(value)) if isinstance(value, dict) else draw.randrange(len(value))
        value[key] = mangled(value[key], draw)
        return value
    return draw.choice([None, "text", -1, 0, 1e308, 10**400, [], {}, [[1]], True, float("nan")])


@pytest.mark.parametrize("seed", seeds(80))
def test_a_mangled_record_gives_a_report_or_a_clear_error(seed, cli, capped):
    draw = random.Random(seed)
    data = bytearray(the_file(SAMPLES / "format-1").read_bytes())
    if seed % 3:
        lines = [json.loads(line) for line in gzip.decompress(data).splitlines()]
        for line in draw.sample(lines[1:], 2):
            mangled(line, draw)
        data = gzip.compress("".join(json.dumps(line) + "\n" for line in lines).encode())
    else:
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    Path("fit0-ab-rank0.jsonl.gz").write_bytes(data)
    status, out, err = cli("report", ".", "--json", "--trace", "trace.json")
    assert (status, err.count("\n")) in ((0, 0), (2, 1))
    assert status == 2 or json.loads(out)["format"] == 1
    status, out, err = cli("compare", ".", SAMPLES / "format-1", "--json")
    assert (status, err.count("\n")) in ((0, 0), (2, 1))


def test_a_decompression_bomb_is_not_unpacked(capped):
    with gzip.open("fit0-ab-rank0.jsonl.gz", "wb", compresslevel=1) as file:
        for _ in range(100):
            file.write(b"0" * 2**20)
    with pytest.raises(InputError, match="not a lightning-steptime record"):
        load_report(".")
