"""Ultralytics for the benchmarks that train: kept offline, and with either loader."""

from __future__ import annotations

import os
import sys
from pathlib import Path

LOADERS = ("ultralytics", "yolo_data")


def keep_offline(scratch: Path) -> None:
    """Call this before Ultralytics is imported. Child processes inherit it."""
    (scratch / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (scratch / "Ultralytics" / "Arial.ttf").touch()  # It fetches this font, even when offline.
    os.environ.update(YOLO_CONFIG_DIR=str(scratch), YOLO_OFFLINE="true")
    os.environ.setdefault("YOLO_VERBOSE", "false")


def trainer_class(loader: str) -> type:
    """Return Ultralytics' trainer, or the example's subclass that swaps its training loader."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from train_ultralytics import DetectionTrainer, Trainer

    return {"ultralytics": DetectionTrainer, "yolo_data": Trainer}[loader]
