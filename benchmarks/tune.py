"""Scores `tune` on the six scripts of tune_scripts.py. Usage: tune.py [NAME]... It takes about an hour on two cores.

For each script it compares the claim with a stopwatch around the edited script, and the choice with a search of all
settings. Then it tunes the scripts again with the search's best settings written in, where nothing should be found.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from lightning_steptime import InputError  # noqa: E402
from lightning_steptime.scripts.running import Script  # noqa: E402
from lightning_steptime.tuning.trial import Request, import_ahead, run_trial  # noqa: E402

SCRIPTS = str(ROOT / "benchmarks/tune_scripts.py")
EPOCHS = {"cnn": 1, "mlp": 2, "resnet": 2, "gpt2": 1, "minilm": 1, "lstm": 1}
MINUTES = 1.5
TUNED_RUNS = 20
FINALISTS = 3


def environment(edits):
    return {**os.environ, "PYTHONPATH": str(ROOT), "EDITS": json.dumps(edits)}


def tune(name, folder, edits, minutes):
    command = [sys.executable, "-m", "lightning_steptime", "tune", SCRIPTS, "--json", f"--minutes={minutes}"]
    command += [] if name == "gpt2" else [f"--epochs={EPOCHS[name]}"]
    done = subprocess.run([*command, "--", name, folder], env=environment(edits), capture_output=True, check=True)
    result = json.loads(done.stdout)
    for trial in result["trials"]:
        print("   ", trial["settings"], trial["speedup"], trial["interval"], trial["reason"], file=sys.stderr)
    print("   ", *result["notes"], file=sys.stderr)
    return result["best"] | {"trials": len([each for each in result["trials"] if "batch_size" not in each["settings"]])}


def stopwatch(name, folder, edits):
    began = time.monotonic()
    subprocess.run([sys.executable, SCRIPTS, name, folder], env=environment(edits), capture_output=True, check=True)
    return time.monotonic() - began


def stopwatch_speedup(name, folder, edits):
    seconds = {False: 0.0, True: 0.0}
    for is_edited in (False, True, True, False) * 2:
        seconds[is_edited] += stopwatch(name, folder, edits if is_edited else {})
    return seconds[False] / seconds[True]


def all_settings(name):
    """Every combination that applies to a CPU. No run here is long enough to win back torch.compile."""
    has_images = name in ("cnn", "mlp", "resnet")
    choices = {
        "num_workers": range(os.cpu_count() + 1) if has_images else [0],
        "num_threads": range(1, os.cpu_count() + 1),
        "fused": [False, True],
        "precision": ["32-true", "bf16-mixed"],
        "channels_last": [False, True] if name in ("cnn", "resnet") else [False],
    }
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def search(name, folder, chosen):
    """Return the best of all settings, and the share of its speed that the chosen ones reach."""

    def step_seconds(edits, seconds):
        request = Request(Script(SCRIPTS, arguments=[name, folder]), seconds, variables={"EDITS": json.dumps(edits)})
        try:
            return run_trial(request, 300).step_seconds
        except InputError:  # some CPUs have no LSTM in bfloat16
            return np.inf

    import_ahead(run_trial(Request(Script(SCRIPTS, arguments=[name, folder]), 0.5), 300))
    # The fastest of many noisy runs is a lucky one, so the finalists are timed again, in turn with the chosen.
    finalists = [chosen, *sorted(all_settings(name), key=lambda edits: step_seconds(edits, 0.5))[:FINALISTS]]
    rounds = [[step_seconds(edits, 1.5) for edits in finalists] for _ in range(3)]
    times = [geometric_mean(each) for each in zip(*rounds, strict=True)]
    return finalists[int(np.argmin(times))], min(times) / times[0]


def make_images(folder):
    for index in range(640):
        path = Path(folder, "images", str(index % 2), f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (256, 256, 3), np.uint8)).save(path)


def main(names, folder):
    make_images(folder)
    tuned = {}
    for name in names:
        best = tune(name, folder, {}, MINUTES)
        edits = best["settings"]
        measured = stopwatch_speedup(name, folder, edits) if edits else 1
        claimed = best["whole_script_speedup"] or 1
        tuned[name], reached = search(name, folder, edits)
        print(
            f"{name}: {edits}; training {best['speedup']:.2f} times; whole script {claimed:.2f} claimed, "
            f"{measured:.2f} by the stopwatch ({claimed / measured - 1:+.0%}); "
            f"{reached:.0%} of the best, {tuned[name]}",
            flush=True,
        )
    left_alone = 0
    for name in itertools.islice(itertools.cycle(names), TUNED_RUNS):
        best = tune(name, folder, tuned[name], 1)
        left_alone += not best["settings"]
        print(
            f"{name}, already tuned: {best['settings']} {best['speedup']:.2f} after {best['trials']} trials", flush=True
        )
    print(f"It recommended nothing in {left_alone} of {TUNED_RUNS} runs on tuned scripts.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or list(EPOCHS), scratch)
