"""The batches that Ultralytics' trainer gets from our adapter."""

from __future__ import annotations

from contextlib import closing
from functools import partial

from harness.peer import trainer_class

from cases.bench import Bench, Comparison
from cases.files import KINDS


def adapter(kind: str, bench: Bench):
    task, options = KINDS[kind].task, bench.options
    overrides = {
        "task": task,
        "model": "yolo11n.yaml",  # It is never built.
        "data": str(bench.dataset(kind).folder / "data.yaml"),
        "project": str(options.scratch / "runs"),
        "device": "cpu",
        "cache": False,
    }
    trainer = trainer_class("yolo_data", task)(overrides=overrides)
    images = trainer.data["train"]
    ours = bench.epochs(lambda: closing(trainer.get_dataloader(images, options.batch_size, -1)))
    work = f"Ultralytics' trainer, {KINDS[kind].title}"
    return Comparison(work, ours, "The decoder", bench.decoder(kind))


_KINDS = ("photos", "crowded", "segment", "pose", "obb")
CASES = {f"trainer/{kind}": partial(adapter, kind) for kind in _KINDS}
