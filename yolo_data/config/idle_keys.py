"""Keys that are set, but would have no effect."""

from __future__ import annotations

from dataclasses import fields
from operator import attrgetter

from yolo_data.config.dataset_keys import TrainSettings
from yolo_data.config.settings import Settings
from yolo_data.errors import DataError, warn
from yolo_data.support.wording import listed

_OFF_BY_DEFAULT = (
    *("mixup", "cutout", "cutmix", "copy_paste", "zoom_range", "zoom_out", "iou_crop", "rot90"),
    *("photometric", "gray", "bgr"),
)
_TRAIN_KEYS = [f"dataset.train.{each.name}" for each in fields(TrainSettings)]
_DATA_AUG = "dataset.train.data_aug"
AUGMENTATION_KEYS = [
    "dataset.mosaic",
    "dataset.color",
    *_TRAIN_KEYS[_TRAIN_KEYS.index(_DATA_AUG) + 1 :],
]
# Each switch, and the keys that do nothing while it is off.
_KEYS_BY_SWITCH = {
    _DATA_AUG: AUGMENTATION_KEYS,
    "dataset.mosaic": [name for name in _TRAIN_KEYS if name.startswith("dataset.train.mosaic_")],
    "dataset.color": [name for name in _TRAIN_KEYS if name.startswith("dataset.train.hsv_")],
}


def refuse_idle_keys(settings: Settings) -> None:
    """Refuse an augmentation whose switch is off only because nobody has set it."""
    for switch, names in _KEYS_BY_SWITCH.items():
        if switch in settings.given or attrgetter(switch)(settings):
            continue
        if switch == _DATA_AUG and settings.dataset.test.data_aug:
            continue
        idle = [name for name in names if name in settings.given and attrgetter(name)(settings)]
        if idle:
            raise DataError(
                f"The config sets {listed(idle)}, which would have no effect, since {switch} is "
                "off by default. To start from the usual training recipe, put `base: training-640` "
                f"in the config file. Or else set {switch} to true."
            )


def check_training_keys(settings: Settings) -> None:
    """Refuse a schedule without an end, and point out keys that the user has switched off."""
    dataset, train = settings.dataset, settings.dataset.train
    if train.data_aug and train.close_mosaic and "training.epochs" not in settings.given:
        raise DataError(
            "dataset.train.close_mosaic counts back from the end of the training. Set "
            "training.epochs to the length of your run."
        )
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
    for name in ("gray", "bgr"):
        if train.data_aug and getattr(train, name) and settings.model.input_channels != 3:
            warn(f"Unless model.input_channels is 3, there is no effect from dataset.train.{name}.")
    if train.data_aug and train.close_mosaic >= max(settings.training.epochs, 1):
        warn(
            f"dataset.train.close_mosaic is {train.close_mosaic} and training.epochs is "
            f"{settings.training.epochs}, so no epoch has mosaic or any other strong step."
        )
