"""The `bnnkit` command."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from typing import NoReturn

import bnnkit as bk
from bnnkit.cli import predict, run, sweep

_COMMANDS = {"run": run, "predict": predict, "sweep": sweep}
# The library's messages name its arguments, for which the command has flags.
_AS_FLAGS = {
    "download=True": "--download",
    "root=": "--root",
    "decimal= and thousands=": "--decimal and --thousands",
    "decimal=": "--decimal ",
    "thousands=": "--thousands ",
    "use bk.BNNClassifier": "pass --task classes",
    "use bk.BNNRegressor": "pass --task numbers",
    'with astype("category")': "with --categories",
    ", or convert them with pandas.to_datetime": "",
}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"note: {record.getMessage()}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bnnkit: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="bnnkit", description="Bayesian neural networks that you can check.")
    parser.add_argument("--version", action="version", version=bk.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        about = command.__doc__
        command.add_arguments(commands.add_parser(name, help=about, description=about))
    options = parser.parse_args(argv)
    logger, notes = logging.getLogger("bnnkit"), _Notes(logging.WARNING)
    logger.addHandler(notes)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return _COMMANDS[options.command].run(options)
    except (ValueError, TypeError, OSError, BrokenExecutor, bk.DivergenceError) as error:
        _say(str(error))
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    finally:
        logger.removeHandler(notes)


def _say(message: str) -> None:
    for argument, flag in _AS_FLAGS.items():
        message = message.replace(argument, flag)
    print("bnnkit:", *message.split(), file=sys.stderr)
