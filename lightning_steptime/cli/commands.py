"""The commands `demo`, `selftest`, `report`, `runs` and `compare`.

``parser.py`` defines their options and calls the function of the same name, which returns the exit status.
The last three commands read records: the files that timed runs have written. They must work without torch, which also
takes seconds to load. So what only one command or option needs, and is slow to load, is imported inside its function.
With ``--json``, standard output has only the JSON, and any other text goes to standard error.
"""

import io
import json
import os
import sys
from argparse import Namespace
from contextlib import redirect_stderr
from dataclasses import replace

from lightning_steptime.cli.files import write_whole
from lightning_steptime.cli.follow import follow
from lightning_steptime.errors import InputError
from lightning_steptime.formatting import printable, wrap
from lightning_steptime.lightning.factory import VARIABLE
from lightning_steptime.record.reader import Record
from lightning_steptime.record.search import find_record
from lightning_steptime.report.job import read_job
from lightning_steptime.report.loading import read_report, reading
from lightning_steptime.report.render import figures
from lightning_steptime.report.render.job_text import job_text
from lightning_steptime.report.render.runs_text import runs_text
from lightning_steptime.report.runs import load_reports, runs_dict
from lightning_steptime.report.series import read_series
from lightning_steptime.report.steps import csv_text, read_steps

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}  # 2 is for an InputError, which `parser.main` handles


def demo(arguments: Namespace) -> int:
    """Train a small model with a slow data set, and then again with the fix."""
    from lightning_steptime.lightning.examples.demo import run

    run(arguments.logdir)
    return 0


def selftest(arguments: Namespace) -> int:
    """Train with known costs on the user's device, and check that our timings find them."""
    with redirect_stderr(io.StringIO()):  # hides what libraries print as they load
        from lightning_steptime.cli.selftest import run

    # LIGHTNING_STEPTIME=1 adds our callbacks to every Trainer, and some of these fits must run without them.
    os.environ.pop(VARIABLE, None)
    result = run(arguments.device)
    print(json.dumps(result.to_dict()) if arguments.json else result)
    return EXIT_STATUS[result.verdict]


def report(arguments: Namespace) -> int:
    """Print the report of the newest run under a path, and write the HTML, trace and CSV files that are asked for.

    ``--follow`` first shows the run's progress until the run ends. ``--job`` prints the report of the whole job
    instead: the newest fit together with the earlier attempts that it was restarted from.
    """
    if arguments.steps is not None and not arguments.trace:
        raise InputError("--steps chooses what --trace shows, and needs it.")
    if arguments.html:
        figures.require_matplotlib()  # fail now, and not after following a run for hours
    record = find_record(arguments.path, arguments.stage)
    if arguments.follow:
        _say_which(record, arguments.json)
        try:
            followed = follow(record, sys.stderr if arguments.json else sys.stdout)  # returns when the run has ended
            record = replace(followed, runs_found=1)  # so that `_say_which` does not name the run a second time below
        except KeyboardInterrupt:  # Ctrl-C is the normal way to stop watching
            print(file=sys.stderr)
            return 0
    run_report = read_report(record)
    job = read_job(arguments.path, record) if arguments.job else None
    with reading(record):  # turns the error from a damaged record, such as a value of the wrong type, into InputError
        text = job_text(job) if job else str(run_report)
    if arguments.html:
        from lightning_steptime.report.render.page import render_page

        with reading(record):
            page = render_page(run_report, read_series(record), job)
        write_whole(arguments.html, [page.encode(errors="backslashreplace")])
    if arguments.trace:
        from lightning_steptime.report.render.trace import trace_text

        write_whole(arguments.trace, map(str.encode, trace_text(record, arguments.steps)))
    if arguments.csv:  # one row for each step of the lowest rank
        write_whole(arguments.csv, map(str.encode, csv_text(read_steps(record, min(record.ranks)))))
    # If all the fits under the path are attempts of the job, none was passed over, so there is no choice to explain.
    shows_every_run = job is not None and len(job.attempts) >= record.runs_found
    if not shows_every_run:
        _say_which(record, arguments.json)
    print(json.dumps((job or run_report).to_dict()) if arguments.json else text)
    return 0


def runs(arguments: Namespace) -> int:
    """Print an overview of all runs under a path."""
    reports = load_reports(arguments.path, arguments.stage)
    print(json.dumps(runs_dict(reports)) if arguments.json else runs_text(reports))
    return 0


def compare(arguments: Namespace) -> int:
    """Print how the speed differs between two runs.

    ``--fail-over PERCENT`` adds a gate for CI jobs: a verdict of "pass", "fail" or "undecided" on whether the second
    run is slower by more than that. The verdict sets the exit status. Without a gate, any comparison gives status 0.
    """
    from lightning_steptime.report import gate
    from lightning_steptime.report.compare import compare, incomplete_runs
    from lightning_steptime.report.render.comparison_text import comparison_text

    has_gate = arguments.fail_over is not None
    records = [find_record(path, arguments.stage) for path in (arguments.before, arguments.after)]
    try:
        result = compare(*records, allow_slower_machine=arguments.allow_slower_machine)
    except InputError:
        # The runs cannot be compared, for example because one has too few steps. If a run did not complete, the command
        # was still used correctly, so a gate answers "undecided". `incomplete` has a sentence for each such run.
        if not (has_gate and (incomplete := incomplete_runs(*map(read_report, records)))):
            raise
        data = {"incomplete": incomplete, "failed": False, "verdict": "undecided"}
        print(json.dumps(data) if arguments.json else wrap(gate.undecided(incomplete).reason))
        return EXIT_STATUS["undecided"]
    judged = gate.judge(result, arguments.fail_over) if has_gate else None
    verdict = judged.verdict if judged else None
    for record in records:
        _say_which(record, arguments.json)
    if arguments.json:
        print(json.dumps({**result.to_dict(), "failed": verdict == "fail", "verdict": verdict}))
    else:
        print(comparison_text(result))
        if judged:
            print(wrap(judged.reason))
    return EXIT_STATUS[verdict] if verdict else 0


def _say_which(record: Record, as_json: bool) -> None:
    """Say which run was read, if ``find_record`` took the newest of several under the path."""
    if record.runs_found > 1:
        kind = "fits" if record.stage == "fit" else f"runs of {record.stage}"
        message = f"Of {record.runs_found} {kind} there, this is the newest: {printable(record.location)}"
        print(message, file=sys.stderr if as_json else sys.stdout)
