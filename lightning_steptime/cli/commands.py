"""The commands `demo`, `selftest`, `report`, `runs` and `compare`. Each returns its exit status.

Each imports only what it needs, since torch takes seconds to load. A record is the files that a timed run has written.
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

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}


def demo(arguments: Namespace) -> int:
    from lightning_steptime.lightning.examples.demo import run

    run(arguments.logdir)
    return 0


def selftest(arguments: Namespace) -> int:
    with redirect_stderr(io.StringIO()):  # hides what libraries print as they load
        from lightning_steptime.cli.selftest import run

    os.environ.pop(VARIABLE, None)  # it adds our callbacks to every Trainer, and some fits must run without them
    result = run(arguments.device)
    print(json.dumps(result.to_dict()) if arguments.json else result)
    return EXIT_STATUS[result.verdict]


def report(arguments: Namespace) -> int:
    if arguments.steps is not None and not arguments.trace:
        raise InputError("--steps chooses what --trace shows, and needs it.")
    if arguments.html:
        figures.require_matplotlib()
    record = find_record(arguments.path, arguments.stage)
    if arguments.follow:
        _say_which(record, arguments.json)
        try:  # with runs_found=1, the run is not named a second time below
            record = replace(follow(record, sys.stderr if arguments.json else sys.stdout), runs_found=1)
        except KeyboardInterrupt:
            print(file=sys.stderr)
            return 0
    result = read_report(record)
    job = read_job(arguments.path, record) if arguments.job else None
    with reading(record):  # a stored value of the wrong type fails here
        text = job_text(job) if job else str(result)
    if arguments.html:
        from lightning_steptime.report.render.page import render_page

        with reading(record):
            page = render_page(result, read_series(record), job)
        write_whole(arguments.html, [page.encode(errors="backslashreplace")])
    if arguments.trace:
        from lightning_steptime.report.render.trace import trace_text

        write_whole(arguments.trace, map(str.encode, trace_text(record, arguments.steps)))
    if arguments.csv:
        write_whole(arguments.csv, map(str.encode, csv_text(read_steps(record, min(record.ranks)))))
    shows_every_run = job is not None and len(job.attempts) >= record.runs_found
    if not shows_every_run:
        _say_which(record, arguments.json)
    print(json.dumps((job or result).to_dict()) if arguments.json else text)
    return 0


def runs(arguments: Namespace) -> int:
    reports = load_reports(arguments.path, arguments.stage)
    print(json.dumps(runs_dict(reports)) if arguments.json else runs_text(reports))
    return 0


def compare(arguments: Namespace) -> int:
    from lightning_steptime.report import gate
    from lightning_steptime.report.compare import compare, incomplete_runs
    from lightning_steptime.report.render.comparison_text import comparison_text

    has_gate = arguments.fail_over is not None  # the gate is the pass-or-fail verdict that a CI job asks for
    records = [find_record(path, arguments.stage) for path in (arguments.before, arguments.after)]
    try:
        result = compare(*records, allow_slower_machine=arguments.allow_slower_machine)
    except InputError:  # such as too few steps, which is no fault of the input if the run died early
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
    """Say which run was read, if there were several."""
    if record.runs_found > 1:
        kind = "fits" if record.stage == "fit" else f"runs of {record.stage}"
        message = f"Of {record.runs_found} {kind} there, this is the newest: {printable(record.location)}"
        print(message, file=sys.stderr if as_json else sys.stdout)
