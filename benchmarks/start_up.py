"""Time how long a user waits for a command, and for a first batch. Each run is a new process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from typing import NamedTuple

from harness.inputs import copied_dataset
from harness.options import Parser
from harness.tables import print_heading, print_row, spread
from harness.timing import in_turns, timed

CHECKED_IMAGES = 18
# The programs are text, so that they import nothing that a user's program would not.
REPORT_AT_EXIT = """
import atexit, json, sys, time
figures = {}

@atexit.register
def report():
    peak_kib = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    print("\\n" + json.dumps({**figures, "peak_mb": peak_kib * 1.024e-3}))
"""
COMMAND = """
import runpy
runpy.run_module("yolo_data", run_name="__main__")
"""
FIRST_BATCH = """
from yolo_data import Loader
start = time.perf_counter()
with Loader(sys.argv[1], device=sys.argv[2]) as loader:
    next(iter(loader)).images[0, 0, 0, 0].item()
    figures["after_imports"] = time.perf_counter() - start
"""


class Case(NamedTuple):
    title: str
    program: str
    arguments: list  # They may name {few}, {photographs} and {device}.
    empty_cache: str | None = None  # The variable that names a new folder in each run.
    is_refused: bool = False


class Run(NamedTuple):
    seconds: float  # Of the whole process.
    peak_mb: float
    after_imports: float | None = None  # The seconds from there to the first batch.


LOADING = ["{photographs}", "{device}"]
CASES = {
    "help": Case("`yolo-data --help`", COMMAND, ["--help"]),
    "typo": Case("A mistyped flag", COMMAND, ["check", "{few}", "--depe"], is_refused=True),
    "check": Case(
        f"`check` on {CHECKED_IMAGES} images", COMMAND, ["check", "{few}"], "YOLO_DATA_CACHE"
    ),
    "cold": Case("A first batch, with nothing compiled", FIRST_BATCH, LOADING, "NUMBA_CACHE_DIR"),
    "warm": Case("A first batch, once compiled", FIRST_BATCH, LOADING),
}


def run(case: Case, values: dict) -> Run:
    arguments = [argument.format(**values) for argument in case.arguments]
    command = [sys.executable, "-c", REPORT_AT_EXIT + case.program, *arguments]
    finished = []
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, case.empty_cache: empty} if case.empty_cache else None
        # In an empty folder, Python finds the same yolo_data as this script did.
        start = partial(subprocess.run, env=environment, cwd=empty, capture_output=True, text=True)
        timing = timed(lambda: finished.append(start(command)))
    (process,) = finished
    if bool(process.returncode) != case.is_refused:
        raise RuntimeError(f"{case.title} ended with {process.returncode}:\n{process.stderr}")
    return Run(timing.seconds, **json.loads(process.stdout.splitlines()[-1]))


def main() -> None:
    parser = Parser(__doc__, CASES, device="cpu", files=128, trials=5)
    parser.if_tiny(only=["typo", "check", "warm"])
    with parser.running() as options:
        few = copied_dataset(options.data, options.scratch / "few", CHECKED_IMAGES)
        photographs = copied_dataset(options.data, options.scratch / "photographs", options.files)
        values = {"few": few.folder, "photographs": photographs.folder, "device": options.device}
        if {"cold", "warm"} & set(options.only) and not options.tiny:
            run(CASES["warm"], values)  # This compiles, and caches the labels.
        runs = {CASES[name].title: partial(run, CASES[name], values) for name in options.only}
        runs_by_title = in_turns(runs, options.trials)
    print_heading("Work", "From the imports on, s", "The whole process, s", "Peak MB")
    for title, runs in runs_by_title.items():
        seconds, peaks, after_imports = zip(*runs)
        first_batch = spread(after_imports, ".2f") if after_imports[0] else ""
        print_row(title, first_batch, spread(seconds, ".2f"), spread(peaks, ".0f"))


if __name__ == "__main__":
    main()
