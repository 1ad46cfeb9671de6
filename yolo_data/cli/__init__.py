"""The `yolo-data` command."""

from __future__ import annotations

import argparse
import sys
import warnings
from typing import Any, Sequence

from yolo_data import __version__
from yolo_data.cli import bench, cache, run
from yolo_data.errors import DataError

_COMMANDS = {"run": run, "bench": bench, "cache": cache}
_INTERRUPTED = 130  # What a shell reports for Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("yolo-data", description="A data pipeline for detection.")
    parser.add_argument("--version", action="version", version=f"yolo_data {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            usage="%(prog)s [options] [KEY VALUE ...]",
            epilog="KEY VALUE pairs override the config, as in: model.image_size 416",
            allow_abbrev=False,
        )
        module.add_arguments(command)
    # A positional argument could not take pairs on both sides of an option.
    arguments, overrides = parser.parse_known_args(argv)
    arguments.overrides = overrides
    try:
        unknown = next((word for word in overrides if word.startswith("--")), None)
        if unknown:
            raise DataError(f"Unknown option {unknown}. See: yolo-data {arguments.command} --help")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _COMMANDS[arguments.command].execute(arguments)
    except DataError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
