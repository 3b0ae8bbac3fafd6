"""The `bnnkit` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from typing import NoReturn

import bnnkit as bk
from bnnkit.cli import run, sweep

_COMMANDS = {"run": run, "sweep": sweep}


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
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return _COMMANDS[options.command].run(options)
    except (ValueError, TypeError, OSError, BrokenExecutor, bk.DivergenceError) as error:
        _say(str(error).replace("download=True", "--download").replace("root=", "--root"))
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 130


def _say(message: str) -> None:
    print("bnnkit:", *message.split(), file=sys.stderr)
