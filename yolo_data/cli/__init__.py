"""The `yolo-data` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from typing import Any, Sequence

from yolo_data.cli.parser import build_parser
from yolo_data.errors import DataError
from yolo_data.support.imports import MissingExtraError
from yolo_data.support.wording import printable

_INTERRUPTED = 130  # What a shell reports for Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    """Carry out a command line, and return its exit status."""
    # A positional argument could not take KEY VALUE pairs on both sides of an option.
    arguments, words = build_parser().parse_known_args(argv)
    try:
        _refuse_unknown(arguments, words)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _execute(arguments, words)
    except BrokenPipeError:  # As when the output goes to `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DataError, MissingExtraError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _refuse_unknown(arguments: argparse.Namespace, words: list[str]) -> None:
    unknown = next((word for word in words if word.startswith("--")), None)
    if unknown:
        raise DataError(f"Unknown option {unknown}. See: yolo-data {arguments.command} --help")
    if words and "data" not in arguments:
        raise DataError(f"yolo-data {arguments.command} does not take {' '.join(words)!r}.")


def _execute(arguments: argparse.Namespace, words: list[str]) -> int:
    """Only here are libraries imported, and only those that this command needs."""
    from yolo_data.cli.options import parse_words

    if "data" in arguments:  # Only `generate` takes no dataset and no config.
        parse_words(arguments, words)
    module = importlib.import_module(f"yolo_data.cli.{arguments.module}")
    return getattr(module, f"{arguments.command}_command")(arguments) or 0


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)
