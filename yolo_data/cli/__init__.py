"""The `yolo-data` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from typing import Any, Sequence

from yolo_data import __version__
from yolo_data.cli import bench, cache, check, doctor, export, generate, preview, run, serve
from yolo_data.config import KEYS
from yolo_data.errors import DataError
from yolo_data.support.extras import MissingExtraError
from yolo_data.support.wording import printable

_COMMANDS: dict[str, Any] = {
    "run": run,
    "bench": bench,
    "check": check,
    "preview": preview,
    "export": export,
    "cache": cache,
    "serve": serve,
    "doctor": doctor,
    "generate": generate,
}
_INTERRUPTED = 130  # What a shell reports for Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "yolo-data", description="A data pipeline for object detection."
    )
    parser.add_argument("--version", action="version", version=f"yolo_data {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
    # A positional argument could not take pairs on both sides of an option.
    arguments, words = parser.parse_known_args(argv)
    try:
        _take_words(arguments, words)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _COMMANDS[arguments.command].execute(arguments) or 0
    except BrokenPipeError:  # As when the output goes to `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DataError, MissingExtraError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _take_words(arguments: argparse.Namespace, words: list[str]) -> None:
    """Read `[DATA] [KEY VALUE ...]`."""
    unknown = next((word for word in words if word.startswith("--")), None)
    if unknown:
        raise DataError(f"Unknown option {unknown}. See: yolo-data {arguments.command} --help")
    if "data" not in arguments:
        if words:
            raise DataError(f"yolo-data {arguments.command} does not take {' '.join(words)!r}.")
        return
    if len(words) % 2 and arguments.data is None and words[0] not in KEYS:
        arguments.data, words = words[:1], words[1:]
    if len(words) % 2:
        raise DataError(f"Expected KEY VALUE pairs, not {' '.join(words)!r}.")
    for word in [word for word in words[::2] if word not in KEYS and os.path.exists(word)][:1]:
        raise DataError(f"{word} is not a config key. Put --data before each of several datasets.")
    arguments.overrides = words


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)
