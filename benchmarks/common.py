"""What the benchmarks share: a dataset of many distinct files, a trial, and the hardware's name."""

from __future__ import annotations

import contextlib
import io
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import cv2
import psutil
import torch

from yolo_data import open_index

RELEASE, _RELEASE_COMMIT = "0.2.0", "c0cb2b7"
_MEMORY_POLL_SECONDS = 1.0  # Reading a process's memory map costs it time, so do it seldom.


def copied_dataset(source, folder: Path, count: int, photo_wh=None, task="detect") -> dict:
    """Copy a dataset's images to `count` files, first resizing them if `photo_wh` is given."""
    # The last release imports this file too, and has none of these.
    from yolo_data import mix
    from yolo_data.export.labels import yolo_rows
    from yolo_data.export.shapes import manifest_keys

    if task == "detect":
        index = open_index(source)
    else:  # Samples with shapes are few, so take both splits.
        index = mix([open_index(source, name, {"dataset.task": task}) for name in ("train", "val")])
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    originals = [index.path(number) for number in range(min(len(index), count))]
    for number in range(count):
        original = number % len(originals)
        target = folder / "images" / f"{number:07}{Path(originals[original]).suffix}"
        if photo_wh and number == original:
            cv2.imwrite(str(target), cv2.resize(cv2.imread(originals[original]), tuple(photo_wh)))
            originals[original] = target
        else:
            shutil.copyfile(originals[original], target)
        rows = (" ".join(f"{value:g}" for value in box) + "\n" for box in index.boxes(original))
        text = yolo_rows(index, original) if index.geometry else "".join(rows)
        (folder / "labels" / f"{number:07}.txt").write_text(text)
    if keys := manifest_keys(index.geometry):
        (folder / "data.yaml").write_text(json.dumps({"nc": len(index.names), **keys}))
    return {"data": str(folder), "classes": len(index.names), "manifest": keys}


def add_task_options(parser):
    parser.add_argument("--task", default="detect", choices=("detect", "segment", "pose", "obb"))
    parser.add_argument("--copy-paste", type=float, default=0.0, help="its probability")


def distinct_jpeg(jpeg: bytes, number: int) -> bytes:
    """Put a number in a comment, so that copies of one picture are different files."""
    return jpeg[:2] + b"\xff\xfe\x00\x0a" + number.to_bytes(8, "big") + jpeg[2:]


def released_source(scratch: Path) -> str | None:
    """Unpack the last release from git's history, which a copy of the files may lack."""
    command = ["git", "-C", Path(__file__).parent.parent, "archive", _RELEASE_COMMIT]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        print(f"Release {RELEASE} is left out, since git does not have it.", file=sys.stderr)
        return None
    folder = scratch / "release"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return str(folder)


def run_trial(trial: dict, scratch: Path, script: str = "contender.py") -> dict:
    """Run a script in a new process, and add the peak memory of it and its workers.

    A trial's `source` is a folder whose `yolo_data` takes the place of the installed one.
    """
    paths = filter(None, [trial.get("source"), os.environ.get("PYTHONPATH")])
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "YOLO_DATA_CACHE": str(scratch / "cache"),
        "YOLO_CONFIG_DIR": str(scratch),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_VERBOSE": "false",
    }
    command = [sys.executable, str(Path(__file__).with_name(script)), json.dumps(trial)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(command, stdout=output, stderr=errors, env=environment)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                # The proportional size counts a page that workers share only once.
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
                process.wait(_MEMORY_POLL_SECONDS)
        output.seek(0), errors.seek(0)
        last_line = (output.read().splitlines() or [""])[-1]
        if process.returncode or not last_line.startswith("{"):
            raise subprocess.SubprocessError(errors.read())
    figures = json.loads(last_line)
    return {**figures, "peak_mb": peak / 1e6 - figures.pop("imports_mb", 0)}


def spread(values, number_format):
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:{number_format}} ({low:{number_format}} to {high:{number_format}})"


def hardware(device: str, *packages: str) -> str:
    cpu_info = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":")[1].strip() for line in cpu_info if line.startswith("model name")]
    parts = [f"{len(os.sched_getaffinity(0))} cores of {(models or [platform.machine()])[0]}"]
    if device != "cpu":
        parts.append(torch.cuda.get_device_name(device))
    parts += [f"Python {platform.python_version()}", f"OpenCV {cv2.__version__}"]
    return ", ".join(parts + [f"{name} {version(name)}" for name in ("torch", "numba", *packages)])


def linked(source, folder, count, kinds=("images", "labels")):
    """Multiply a copied dataset by hard links, for benchmarks that decode little of it."""
    for kind in kinds:
        (folder / kind).mkdir(parents=True)
        files = sorted((source / kind).iterdir())
        for number in range(count):
            file = files[number % len(files)]
            os.link(file, folder / kind / f"{number:07}{file.suffix}")
    return folder
