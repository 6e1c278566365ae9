"""What users have stored, and what their programs rely on. The samples were made by release bc474c0."""

import json
import pickle
from pathlib import Path

from harness import Model, Recording, codes, loader, make_trainer
from schedules import linear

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
