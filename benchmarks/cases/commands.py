"""The commands, each from the start of its process to the end."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from functools import partial

from harness.timing import timed

from cases.bench import Bench, Comparison
from cases.files import KINDS

# It imports the given libraries, reads the labels of a dataset, and perhaps decodes its images.
FLOOR = """
import importlib, pathlib, sys
folder, decoded, *libraries = sys.argv[1:]
for name in libraries:
    importlib.import_module(name)
for file in pathlib.Path(folder).glob("labels/*"):
    list(map(float, file.read_text().split()))
for file in sorted(pathlib.Path(folder).glob("images/*"))[: int(decoded)]:
    sys.modules["cv2"].imread(str(file))
"""
PLAIN, WITH_TORCH = ["cv2"], ["cv2", "numba", "torch"]


def runs_per_second(words: list) -> float:
    with tempfile.TemporaryDirectory() as empty:  # For what the command writes.
        command = [sys.executable, *map(str, words)]
        run = partial(subprocess.run, command, cwd=empty, stdout=subprocess.DEVNULL, check=True)
        return timed(run).rate


def command(line: str, kind: str, libraries, bench: Bench, decoded=0, times_the_files=1):
    """`decoded` is how many images the command has to decode, or None for all."""
    copy = bench.dataset(kind, times_the_files * bench.options.files)
    words = ["-m", "yolo_data", *line.split(), "--data", copy.folder / "images"]
    floor = ["-c", FLOOR, copy.folder, copy.files if decoded is None else decoded, *libraries]
    return Comparison(
        f"`{line}`, {copy.files:,} files, {KINDS[kind].title}",
        partial(runs_per_second, words),
        f"Importing {', '.join(libraries)}, and reading",
        partial(runs_per_second, floor),
        "ms",
        is_slow=True,
    )


def show_help(bench: Bench):
    ours = partial(runs_per_second, ["-m", "yolo_data", "--help"])
    floor = partial(runs_per_second, ["-c", "import argparse"])
    return Comparison("`--help`", ours, "Starting Python", floor, "ms")


CASES = {
    "command/help": show_help,
    "command/check": partial(command, "check", "photos", PLAIN),
    "command/check-many": partial(command, "check", "small", PLAIN, times_the_files=40),
    "command/check-crowded": partial(command, "check", "crowded", PLAIN),
    "command/check-deep": partial(command, "check --deep", "photos", PLAIN, decoded=None),
    "command/check-html": partial(command, "check --html out.html", "photos", PLAIN, decoded=None),
    "command/export": partial(command, "export --out out --format coco", "photos", PLAIN),
    "command/export-crowded": partial(command, "export --out out --format coco", "crowded", PLAIN),
    "command/export-shards": partial(command, "export --out out --format shards", "photos", PLAIN),
    "command/preview": partial(command, "preview --device cpu", "photos", WITH_TORCH, decoded=64),
    "command/cache": partial(command, "cache build --mode train", "photos", PLAIN, decoded=None),
    "command/doctor": partial(command, "doctor --device cpu", "photos", WITH_TORCH, decoded=32),
}
