"""The command line's grammar and exit statuses: 0 done, 1 a failed check or gate, 2 bad input, 3 undecided."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from lightning_steptime import __version__
from lightning_steptime.errors import InputError
from lightning_steptime.formatting import printable
from lightning_steptime.record.buckets import STAGES

_SCRIPT_COMMANDS = ("run", "tune", "check-lr")
# The module in `cli/` that has each command's function, which is named like the command. The default is `commands`.
_MODULES = {"run": "run", "tune": "tune", "check-lr": "lr_commands", "audit-lr": "lr_commands"}
_STAGE = "default: the last fit, or else the last stage that ran"
_STRICT = "exit 3 if anything could not be checked (default: only if nothing could be)"


class _Parser(argparse.ArgumentParser):
    """Reports a wrong argument in one line, like any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    has_script_args = "--" in words and words[0] in _SCRIPT_COMMANDS
    cut = words.index("--") if has_script_args else len(words)
    if hasattr(sys.stdout, "reconfigure") and words[:1] != ["run"]:  # a script that is run keeps its own stdout
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
    try:
        arguments, unknown = _parser().parse_known_args(words[:cut], argparse.Namespace(script_args=words[cut + 1 :]))
        if unknown:
            hint = "see lightning-steptime --help"
            if arguments.command in _SCRIPT_COMMANDS:
                example = f"{arguments.command} {arguments.script} -- {unknown[0]} ..."
                hint = f"the script's own go after --, as in: {example}"
            raise InputError(f"unrecognized arguments: {' '.join(unknown)} ({hint})")
        # Each command imports only what it needs, and only now, so that --help is instant.
        module = import_module(f"lightning_steptime.cli.{_MODULES.get(arguments.command, 'commands')}")
        return int(getattr(module, arguments.function)(arguments))
    except InputError as error:
        print(f"lightning-steptime: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lightning-steptime", description="Where training time goes, and whether the LR schedule fits."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, has_json: bool = True) -> Callable[..., Any]:
        """Add a subcommand, and return its ``add_argument``."""
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(function=name.replace("-", "_"))
        if has_json:
            subparser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
        return subparser.add_argument

    add = command("demo", "Train a small model, find what slows it, and train it again with the fix.", has_json=False)
    add("--logdir", default="steptime-demo", metavar="FOLDER", help="where the logs go (default: %(default)s)")

    add = command("run", "Run a training script unchanged, and time it.", has_json=False)
    _add_script(add)
    add("--dirpath", default="steptime", metavar="DIR", help="where the record and curves go (default: %(default)s)")
    _add_length(add)
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="change a setting, such as num_workers=4")

    add = command("tune", "Try faster settings in short runs of a script, and report the gain that was measured.")
    _add_script(add)
    add("--minutes", type=_number(float, 1e-3), default=5.0, metavar="N", help="the most time to take (default: 5)")
    _add_length(add)

    add = command("report", "Print the summary of a finished, crashed or running job.")
    add("path", metavar="PATH", help="a log directory, a record's folder, or a record file")
    add("--stage", choices=STAGES, help=_STAGE)
    add("--job", action="store_true", help="join the fit with the earlier attempts that it resumed from")
    add("--follow", action="store_true", help="show a running job as it goes, until it ends or you press Ctrl-C")
    add("--csv", metavar="FILE", help="also write a row for each step")
    add("--html", metavar="FILE", help="also write a self-contained page")
    add("--trace", metavar="FILE", help="also write a Chrome trace, for Perfetto")
    add("--steps", type=_step_range, metavar="FIRST:LAST", help="the steps that the trace shows")

    add = command("runs", "List every run under a folder, and the causes that cost most over all of them.")
    add("path", metavar="PATH", help="a folder, such as a sweep's")
    add("--stage", choices=STAGES, help="default: all")

    add = command("compare", "Show what changed between two runs, and what is noise.")
    add("before", metavar="BEFORE")
    add("after", metavar="AFTER")
    add("--stage", choices=STAGES, help=_STAGE)
    add(
        "--allow-slower-machine",
        action="store_true",
        help="count waiting for a core as noise, or a shift of all buckets alike, up to 60%%",
    )
    add(
        "--fail-over",
        type=_number(float, 0),
        metavar="PERCENT",
        help="exit 1 if AFTER is slower by more than this, and 3 if that cannot be told or a run did not complete",
    )

    add = command("selftest", "Plant known costs in a small run, and compare our numbers with independent ones.")
    add("--device", metavar="DEVICE", help="cuda, cuda:N or cpu (default: cuda)")

    add = command("check-lr", "Execute a script up to its first step, in a simulated world, and check its LR schedule.")
    _add_script(add)
    _add_length(add)
    add("--devices", type=_number(int, 1), metavar="N", help="devices on each node (default: the script's)")
    add("--num-nodes", type=_number(int, 1), metavar="N", help="nodes (default: the script's)")
    add(
        "--dataset-length",
        type=_number(int, 1),
        metavar="N",
        help="the number of samples in the data set, if the data is not on this machine",
    )
    add("--plot", metavar="FILE", help="draw the curve to a .png, .svg or .pdf file")
    add("--strict", action="store_true", help=_STRICT)

    add = command("audit-lr", "Judge a logged LR curve by its shape, or compare it with the intended schedule.")
    add("path", metavar="PATH", help="a TensorBoard event folder or file, a CSV file, or a trainer_state.json")
    add("--schedule", type=_schedule, choices=("linear", "cosine", "constant", "one-cycle"))
    add("--lr", type=_number(float, 1e-30), metavar="X", help="the peak LR")
    add("--min-lr", type=_number(float, 0), metavar="LR", help="the LR at which the decay ends (default: 0)")
    add("--total-steps", type=_number(int, 1), metavar="N", help="the intended number of updates, or of epochs")
    add("--warmup-steps", type=_number(int, 0), metavar="N", help="default: none, or 30%% for one-cycle")
    add("--world-size", type=_number(int, 1), metavar="N", help="the run's number of ranks")
    add("--tag", metavar="T", help="the series, if the log has several")
    add("--plot", metavar="FILE", help="draw both curves to a .png, .svg or .pdf file")
    add("--strict", action="store_true", help=_STRICT)
    return parser


def _add_script(add: Callable[..., Any]) -> None:
    add("script", metavar="SCRIPT", help="the training script; its own arguments go after --")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")


def _add_length(add: Callable[..., Any]) -> None:
    add("--updates", type=_number(int, 1), metavar="N", help="the planned updates of a loop without a Trainer")
    add("--epochs", type=_number(int, 1), metavar="N", help="the planned epochs of such a loop")


def _number(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    """Return a parser for an argument that is a number of that kind, and at least ``least``."""

    def parse(text: str) -> float:
        try:
            value = kind(text.removesuffix("%"))
        except ValueError:
            value = math.nan
        if not least <= value < 1e15:  # NaN and infinity fail too
            if 0 < least < 1:  # callers pass a tiny minimum to mean "above 0"
                allowed = "positive number"
            elif kind is int:
                allowed = f"whole number from {least}"
            else:
                allowed = f"number from {least}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {allowed}")
        return value

    return parse


def _schedule(text: str) -> str:
    return text.lower().replace("_", "-").replace("onecycle", "one-cycle")


def _step_range(text: str) -> range:
    first, colon, last = text.partition(":")
    if not colon or not all(part.isdecimal() for part in (first, last) if part):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range such as 100:200")
    return range(int(first or 0), int(last) + 1 if last else sys.maxsize)
