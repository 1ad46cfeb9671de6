"""Running `yolo-data`, and reading what it prints."""

import io
import json
import re
import runpy
import sys
from contextlib import redirect_stdout
from unittest import mock

_BENCH = ("bench", "--json", "--device", "cpu", "--epochs", 1)
REPORTS = {  # DATA stands for the untidy dataset.
    "check": ("check", "DATA", "--json", "model.image_size", 64),
    "bench": (*_BENCH, "DATA", "model.image_size", 64),
    "bench-pipeline": (*_BENCH, "--pipeline", "collate"),
}


def run(*words):
    """Return the exit status and output of `python -m yolo_data`, without the cost of a process."""
    output, status = io.StringIO(), 0
    with mock.patch.object(sys, "argv", ["yolo-data", *map(str, words)]), redirect_stdout(output):
        try:
            runpy.run_module("yolo_data", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return status, output.getvalue()


def report(name, data):
    _, output = run(*(data if word == "DATA" else word for word in REPORTS[name]))
    return json.loads(output)


def options_of(*command):
    """Map each flag in `--help` to the name or choices of its value, or to "" for a switch.

    The key "" has the choices of a bare word, such as `{build,list,clear}`.
    """
    status, text = run(*command, "--help")
    assert status == 0
    options = dict(re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w-]+)(?: (\S+))?", text, re.MULTILINE))
    options.update(("", words) for words in re.findall(r"^  (\{\S+\})", text, re.MULTILINE))
    return options


def choices_in(value):
    return value.strip("{}").split(",") if value.startswith("{") else []
