"""The command line of every benchmark, and the scratch folder that it works in."""

from __future__ import annotations

import argparse
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness.peer import keep_offline
from harness.tables import hardware
from harness.timing import share_imports
from yolo_data.synthetic import synthetic_dataset

_SYNTHETIC_IMAGES, _TINY_IMAGES = 128, 16
_SHARED = {  # What each option says, and its value with --tiny.
    "device": ("where the batches go", "cpu"),
    "files": ("how many images to make", 32),
    "trials": ("how many times to measure each figure", 1),
    "epochs": ("how many to time in each trial, after one to warm up", 1),
    "seconds": ("repeat the work of a trial until this long has passed", 0.0),
    "batch_size": ("samples in a batch", 4),
    "image_size": ("the side of a sample, in pixels", 64),
}


class Parser(argparse.ArgumentParser):
    """It always has `--tiny`. Each keyword adds the shared option of that name, with that default.

    `parts` are the names that `--only` chooses among. All of them run unless it is given.
    """

    def __init__(self, description, parts=(), takes_data=True, **defaults):
        super().__init__(description=description, formatter_class=argparse.RawTextHelpFormatter)
        self._tiny_defaults = {}
        if takes_data:
            self.add_argument(
                "data", nargs="?", help="photographs, which are left unchanged (default: synthetic)"
            )
        self.add_argument("--tiny", action="store_true", help="only show that the script works")
        if parts:
            self.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
        for name, default in defaults.items():
            self.option(name, default, *_SHARED[name])

    def option(self, name, default, meaning, tiny=None, **details):
        """Add an option of the default's type. With `--tiny`, its default is `tiny` if given."""
        details.setdefault("type", type(default))
        flag = "--" + name.replace("_", "-")
        self.add_argument(flag, default=default, help=f"{meaning} (default: {default})", **details)
        if tiny is not None:
            self.if_tiny(**{name: tiny})

    def if_tiny(self, **defaults):
        self._tiny_defaults.update(defaults)

    def task_options(self):
        self.option("task", "detect", "of the labels", choices=("detect", "segment", "pose", "obb"))
        self.option("copy_paste", 0.0, "the probability of copy-paste")

    @contextmanager
    def running(self, *packages):
        """Print the hardware with the versions of `packages`, and give the options.

        They include `scratch`, a temporary folder that holds all caches for as long as this lasts.
        """
        if self.parse_args().tiny:
            self.set_defaults(**self._tiny_defaults)
            share_imports()
        options = self.parse_args()
        with tempfile.TemporaryDirectory() as folder:
            options.scratch = Path(folder)
            os.environ["YOLO_DATA_CACHE"] = str(options.scratch / "cache")
            keep_offline(options.scratch)
            print(f"{hardware(getattr(options, 'device', 'cpu'), *packages)}.")
            if "data" in options and options.data is None:
                count = _TINY_IMAGES if options.tiny else _SYNTHETIC_IMAGES
                task = getattr(options, "task", "detect")
                options.data = str(synthetic_dataset(count, "" if task == "detect" else task))
                print("The data is synthetic.")
            if options.tiny:
                print("This is a tiny run, so its figures mean nothing.")
            print(flush=True)
            yield options
