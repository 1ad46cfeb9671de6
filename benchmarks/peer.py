"""Ultralytics for the benchmarks: kept offline, held to our recipe, and with either loader."""

from __future__ import annotations

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

LOADERS = ("ultralytics", "yolo_data")


def keep_offline(scratch: Path) -> None:
    """Call this before Ultralytics is imported. Child processes inherit it."""
    (scratch / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (scratch / "Ultralytics" / "Arial.ttf").touch()  # It fetches this font, even when offline.
    os.environ.update(YOLO_CONFIG_DIR=str(scratch), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    os.environ.setdefault("YOLO_VERBOSE", "false")


def hide_albumentations() -> None:
    """If it can import that, Ultralytics adds blurs that our recipe does not pay for."""
    sys.modules["albumentations"] = None


def in_new_process(function, *arguments):
    """Call a function where no earlier run has left its threads, memory or random state."""
    usual = (multiprocessing.get_start_method(), True)  # For the peer's workers. Spawn changes it.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, multiprocessing.set_start_method, usual) as pool:
        return pool.submit(function, *arguments).result()


def trainer_class(loader: str, task: str = "detect") -> type:
    """Return Ultralytics' trainer, or our subclass that swaps its training loader."""
    from yolo_data.integrations.ultralytics import trainer_for

    hide_albumentations()
    return trainer_for(task) if loader == "yolo_data" else trainer_for(task).__bases__[-1]
