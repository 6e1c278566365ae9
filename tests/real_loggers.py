"""Real loggers, each with a function that reads a key's points back from its files."""

import csv
import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import pl


def tensorboard(**options):
    logger = pl.loggers.TensorBoardLogger(Path("logs").resolve(), **options)
    return logger, lambda key: [(e.step, e.value) for e in EventAccumulator(logger.log_dir).Reload().Scalars(key)]


def csv_file(kind=pl.loggers.CSVLogger, **options):
    logger = kind("logs", **options)

    def read(key):
        rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
        return [(int(row["step"]), float(row[key])) for row in rows if row[key]]

    return logger, read


def mlflow(folder="mlruns", **options):
    pytest.importorskip("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        logger = pl.loggers.MLFlowLogger(tracking_uri=Path(folder).resolve().as_uri(), **options)
    return logger, lambda key: [(m.step, m.value) for m in logger.experiment.get_metric_history(logger.run_id, key)]


def wandb_records(run):
    """Finishes an offline run. Its file has blocks of 32 KiB, and a header of 7 bytes before each piece of a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = Path(run.dir).parent.glob("*.wandb")
    run.finish()
    data, position, pieces, records = file.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left_in_block := -position % 2**15) < 7:
            position += left_in_block
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def wandb_rows(records):
    histories = [record.history for record in records if record.HasField("history")]
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.item} for each in histories]
