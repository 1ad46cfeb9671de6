"""Ultralytics for the benchmarks: kept offline, held to our recipe, and with either loader."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

LOADERS = ("ultralytics", "yolo_data")


def keep_offline(scratch: Path) -> None:
    """Call this before Ultralytics is imported. Child processes inherit it."""
    (scratch / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (scratch / "Ultralytics" / "Arial.ttf").touch()  # It fetches this font, even when offline.
    os.environ.update(YOLO_CONFIG_DIR=str(scratch), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")
    os.environ.setdefault("YOLO_VERBOSE", "false")


def without_blurs():
    """If it has Albumentations, Ultralytics adds blurs that our recipe does not pay for."""
    return mock.patch("ultralytics.data.augment.Albumentations", return_value=_unchanged)


def _unchanged(sample):
    return sample


def trainer_class(loader: str, task: str = "detect") -> type:
    """Return Ultralytics' trainer, or our subclass that swaps its training loader."""
    from yolo_data.integrations.ultralytics import trainer_for

    without_blurs().start()  # For the rest of the process, since it makes its loaders later.
    return trainer_for(task) if loader == "yolo_data" else trainer_for(task).__bases__[-1]


def ultralytics_dataset(copy, mode: str = "train", batch_size: int = 16, **settings):
    """Its default augmentation is the recipe of training-640.yaml. `settings` go by its names."""
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    is_training = mode == "train"
    with without_blurs(), redirect_stdout(sys.stderr):  # Its cache always shows a progress bar.
        return build_yolo_dataset(
            get_cfg(overrides={"imgsz": 640, **settings}),
            str(copy.folder / "images"),
            batch_size,
            {"names": dict(enumerate(map(str, range(copy.classes)))), "channels": 3, **copy.keys},
            mode="train" if is_training else "val",
            rect=not is_training,  # As its validator does, which gives it fewer pixels to fill.
        )
