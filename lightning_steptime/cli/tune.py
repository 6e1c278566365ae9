"""The `tune` command: tries faster settings in short runs of a script, and prints the measured gains."""

import json
import sys
import time
from argparse import Namespace

from lightning_steptime.formatting import printable
from lightning_steptime.scripts.running import Script
from lightning_steptime.tuning import output
from lightning_steptime.tuning.search import Search
from lightning_steptime.tuning.trial import Request

_INTERRUPTED = 130  # as a shell reports a Ctrl-C
# Each trial run of the script times its steps for a hundredth of --minutes, within these limits.
_RUNS_IN_THE_TIME = 100
_SHORTEST_RUN_S = 0.5
_LONGEST_RUN_S = 10.0


def tune(arguments: Namespace) -> int:
    script = Script(arguments.script, arguments.is_module, arguments.script_args)
    script.check_exists()
    seconds = 60 * arguments.minutes
    run_seconds = min(max(seconds / _RUNS_IN_THE_TIME, _SHORTEST_RUN_S), _LONGEST_RUN_S)
    began = time.monotonic()

    def show_progress(what: str) -> None:
        print(printable(f"[{time.monotonic() - began:.0f} of {seconds:.0f} s] {what}"), file=sys.stderr, flush=True)

    search = Search(
        Request(script, run_seconds, updates=arguments.updates, epochs=arguments.epochs), seconds, show_progress
    )
    status = 0
    try:
        search.run()
    except KeyboardInterrupt:
        status = _INTERRUPTED
        search.tuning.notes.insert(0, "It was interrupted, and this is what was known by then.")
    if search.tuning.baseline.runs:
        print(
            json.dumps(output.as_dict(search.tuning))
            if arguments.json
            else f"\n{output.summary(search.tuning, script)}"
        )
    else:
        print("lightning-steptime: interrupted before the script had been timed.", file=sys.stderr)
    return status
