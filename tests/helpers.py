"""Datasets that the tests write, and short ways to run a loader over them."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from yolo_data import Loader, load_config
from yolo_data.cli import main
from yolo_data.config import loader_settings
from yolo_data.pixels.file_reader import FileReader
from yolo_data.plan import Recipe

ROOT = Path(__file__).parent.parent
ROW = "0 0.5 0.5 0.25 0.5\n"


def config(size=64, keys=None, **train):
    """Return the default recipe at a small size. Keywords set keys of `dataset.train`.

    It has no cache, since every test's images would fit in one, and the pool would go untested.
    """
    pairs = {"model.image_size": size, "model.micro_batch_size": 4}
    pairs.update({"dataset.train.cache_data": False, **(keys or {})})
    pairs.update({f"dataset.train.{name}": value for name, value in train.items()})
    return load_config(None, [item for pair in pairs.items() for item in pair])


def recipe_of(cfg, is_training=True):
    return Recipe.from_settings(loader_settings(cfg), is_training)


def texture(width, height, seed=0):
    """Return an RGB image with colour and detail everywhere, so that any shift shows."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 226, (height // 5 + 2, width // 5 + 2, 3), np.uint8)
    smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_LINEAR)
    return smooth + rng.integers(0, 30, smooth.shape, np.uint8)


def write(path, content):
    """Write text, bytes or an RGB array, making the folders on the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_pair(image_path, label_path, rows=ROW):
    write(image_path, texture(40, 30))
    write(label_path, rows)


def write_dataset(folder, count, sides=(40, 130), suffix=".png", seed=0):
    """Write textured images of odd sizes, with 1 to 4 boxes. Their class is the image's number."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        width, height = rng.integers(*sides, 2).tolist()
        write(folder / "images" / f"{number:04}{suffix}", texture(width, height, seed + number))
        wh = rng.uniform(0.05, 0.6, (rng.integers(1, 5), 2))
        boxes = np.hstack([wh / 2 + rng.uniform(size=wh.shape) * (1 - wh), wh])
        rows = "".join(f"{number} {' '.join(map(str, box))}\n" for box in boxes)
        write(folder / "labels" / f"{number:04}.txt", rows)
    return folder


def joined(batches):
    """Concatenate batches into one, on the CPU."""
    batches = [batch.to("cpu") for batch in batches]
    return type(batches[0])(*map(torch.cat, zip(*batches)))


def one_epoch(data, cfg, device="cpu", **arguments):
    with Loader(data, cfg, device=device, **arguments) as loader:
        return joined(loader)


def assert_same(batch, other, count=None):
    for name, ours, theirs in zip(batch._fields, batch, other):
        assert torch.equal(ours[:count], theirs[:count]), name


def checked(capsys, *arguments):
    capsys.readouterr()
    status = main(["check", *map(str, arguments), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return report


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("yolo_data")]


def python(*arguments, **options):
    """Start a Python that imports this checkout."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment.pop("TRITON_INTERPRET", None)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    """Return the exit status, output and errors of a process, which must end by itself."""
    try:
        output, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    return process.returncode, output, errors


def spy_on_reads(monkeypatch, on_read):
    """Call `on_read(reader, image_id)` before a loader's thread reads each file."""
    read = FileReader.read

    def spied(self, image_ids, retrier):
        for image_id in image_ids.tolist():
            on_read(self, image_id)
        return read(self, image_ids, retrier)

    monkeypatch.setattr(FileReader, "read", spied)


def write_exact_dataset(folder, count):
    """Write JPEGs whose boxes are the same float32 as fractions and after a trip through pixels."""
    rng = np.random.default_rng(0)
    for number in range(count):
        width, height = rng.integers(40, 130, 2).tolist()
        write(folder / f"images/train/{number:04}.jpg", texture(width, height, number))
        boxes = rng.integers([24, 24, 8, 8], [40, 40, 40, 40], (1 + number % 3, 4)) / 64
        rows = (f"{number % 3} {' '.join(map(str, box))}\n" for box in boxes)
        write(folder / f"labels/train/{number:04}.txt", "".join(rows))
    write(folder / "classes.txt", "ant\nbee\ncat")
    return folder
