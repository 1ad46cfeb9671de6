"""Warnings of keys that are set, but have no effect."""

from __future__ import annotations

from yolo_data.config.settings import Settings
from yolo_data.errors import warn

_OFF_BY_DEFAULT = (
    *("mixup", "cutout", "cutmix", "copy_paste", "zoom_range", "zoom_out", "iou_crop", "rot90"),
    *("photometric", "gray", "bgr"),
)


def warn_of_idle_keys(settings: Settings) -> None:
    """Say which augmentations a training config asks for but does not get."""
    dataset, train = settings.dataset, settings.dataset.train
    asked = {
        "mosaic": dataset.mosaic,
        "color": dataset.color,
        **{f"train.{name}": getattr(train, name) for name in _OFF_BY_DEFAULT},
    }
    idle = " and ".join(f"dataset.{key}" for key, value in asked.items() if value)
    if idle and not train.data_aug:
        warn(f"Without dataset.train.data_aug, there is no effect from {idle}.")
    elif train.data_aug and not dataset.mosaic and 0 < train.mosaic_probability < 1:
        warn("Without dataset.mosaic, there is no effect from dataset.train.mosaic_probability.")
    for name in ("gray", "bgr") if train.data_aug and settings.model.input_channels != 3 else ():
        if getattr(train, name):
            warn(f"Unless model.input_channels is 3, there is no effect from dataset.train.{name}.")
    if train.data_aug and train.close_mosaic >= max(settings.training.epochs, 1):
        warn(
            f"dataset.train.close_mosaic is {train.close_mosaic} and training.epochs is "
            f"{settings.training.epochs}, so no epoch has mosaic or any other strong step."
        )
