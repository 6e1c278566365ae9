"""All that needs a GPU, straight from a checkout: the self-test, the hardware tests and the benchmark.

Usage: gpu.py RESULT_FILE. It needs torch, Lightning, psutil and pytest, and no network.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_SIMULATED = bool(os.environ.get("STEPTIME_SIMULATE_GPU"))
SIMULATED = (
    "import runpy, sys, fake_cuda\n"
    "with fake_cuda.FakeCuda().installed(), fake_cuda.host_spends_hand_time():\n"
    "    del sys.argv[0]; runpy.run_module(sys.argv[0], run_name='__main__')"
)


def module(*words):
    return [sys.executable, *(["-c", SIMULATED] if IS_SIMULATED else ["-m"]), *words]


# The limits add up to under eight minutes.
PARTS = {
    "selftest": (module("lightning_steptime", "selftest", "--json"), 100),
    "hardware tests": (
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/test_gpu.py"],
        240,
    ),
    "benchmark": (module("overhead", "gpu", *["--steps", "2", "--rounds", "20"] * IS_SIMULATED), 120),
}


def run(name, command, limit):
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "benchmarks"))
    environment = {**os.environ, "PYTHONPATH": paths, "NCCL_SOCKET_IFNAME": "lo"}
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, timeout=None if IS_SIMULATED else limit
            )
            status, out, err = done.returncode, done.stdout, done.stderr
        except subprocess.TimeoutExpired as error:
            status, out, err = "over its time limit", error.stdout or b"", error.stderr or b""
    output, errors = (text.decode(errors="replace") for text in (out, err))
    print(f"{name}: {'ok' if status == 0 else f'FAILED ({status})'}\n{output}{errors * (status != 0)}", flush=True)
    return {
        "name": name,
        "status": status,
        "seconds": round(time.monotonic() - began),
        "output": output,
        "errors": errors,
    }


def main(path):
    result = {"simulated": IS_SIMULATED, "passed": False, "parts": []}
    for name, (command, limit) in PARTS.items():
        result["parts"].append(part := run(name, command, limit))
        if name == "selftest" and part["status"] in (0, 1, 3) and part["output"]:
            result["selftest"] = json.loads(part["output"])
        result["passed"] = len(result["parts"]) == len(PARTS) and not any(part["status"] for part in result["parts"])
        path.write_text(json.dumps(result, indent=1) + "\n")  # after each part, in case the machine is taken away
        if part["status"] == 2 and name == "selftest":  # there is no GPU
            return 2
    return int(not result["passed"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
