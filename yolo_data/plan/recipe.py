"""The settings that decide what a sample holds."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from yacs.config import CfgNode

from yolo_data.batching.letterbox import OutputSize
from yolo_data.config.schema import DEFAULT_BLOCK_SIZE
from yolo_data.errors import DataError, warn


@dataclass(frozen=True)
class Augmentation:
    """The strengths in `dataset.train`, under the names of their keys."""

    mosaic_jitter: float
    degrees: float
    translate: float
    scale: float
    shear: float
    perspective: float
    flipud: float
    fliplr: float
    hsv_h_gain: float
    hsv_s_gain: float
    hsv_v_gain: float
    min_box_side: float
    max_box_aspect: float
    min_box_visible: float


@dataclass(frozen=True)
class Cutout:
    chance: float
    scales: tuple[float, ...]
    obscured_share: float  # A box goes if one patch covers this much of it,
    least_scale: float  # and that patch's scale is above this.

    @classmethod
    def from_config(cls, train: CfgNode) -> Cutout:
        # Not in RANGES: Graphcore reads neither key, so its files may hold any value there.
        rule = {key: train[key] for key in ("cutout_obscured_pct", "cutout_scaled_treshold")}
        for key, value in rule.items():
            if not 0 <= value <= 1:
                raise DataError(f"dataset.train.{key} must be from 0 to 1, not {value!r}.")
        return cls(train.cutout, tuple(train.cutout_scales), *rule.values())


@dataclass(frozen=True)
class Recipe:
    is_training: bool  # Shuffle, and fill the last batch with real samples.
    size: OutputSize
    max_bbox: int
    balance_classes: bool = False
    block_size: int = DEFAULT_BLOCK_SIZE  # Partners share a block, so it bounds the images held.
    augmentation: Augmentation | None = None  # All below is off without it.
    color: bool = False
    mosaic: float = 0.0  # A chance, as is the next.
    mixup: float = 0.0
    closing_epoch: int | None = None  # The first without those two.
    cutout: Cutout | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode, is_training: bool) -> Recipe:
        dataset, train = cfg.dataset, cfg.dataset.train
        size, balances = OutputSize.from_config(cfg), is_training and train.balance_classes
        plain = cls(is_training, size, dataset.max_bbox_per_scale, balances, train.block_size)
        if not (train if is_training else dataset.test).data_aug:
            return plain
        return replace(
            plain,
            augmentation=Augmentation(*(train[field.name] for field in fields(Augmentation))),
            color=dataset.color,
            mosaic=train.mosaic_probability if dataset.mosaic else 0.0,
            mixup=train.mixup,
            closing_epoch=cfg.training.epochs - train.close_mosaic if train.close_mosaic else None,
            cutout=Cutout.from_config(train) if train.cutout else None,
        )

    def in_epoch(self, epoch: int) -> Recipe:
        is_closed = self.closing_epoch is not None and epoch >= self.closing_epoch
        return replace(self, mosaic=0.0, mixup=0.0) if is_closed else self

    @property
    def first_class(self) -> int:
        """Graphcore's loss takes class 0 for padding."""
        return 1 if self.is_training else 0

    @property
    def layer_count(self) -> int:
        return 2 if self.mixup else 1

    @property
    def tile_count(self) -> int:
        """Tiles in a sample, over all its layers."""
        return self.layer_count * (4 if self.mosaic else 1)

    def described(self) -> dict[str, Any]:
        """Name the settings for a saved state.

        The optional ones appear only when they are in use, so a state outlives the addition of
        another.
        """
        optional: dict[str, Any] = {
            "balance_classes": self.balance_classes or None,
            "mosaic_probability": self.mosaic if 0 < self.mosaic < 1 else None,
            "mixup": self.mixup or None,
            "training.epochs - close_mosaic": self.closing_epoch,
        }
        if self.augmentation and self.block_size != DEFAULT_BLOCK_SIZE:  # It keys the draws.
            optional["block_size"] = self.block_size
        if self.cutout:
            optional.update(
                cutout=self.cutout.chance,
                cutout_scales=list(self.cutout.scales),
                cutout_obscured_pct=self.cutout.obscured_share,
                cutout_scaled_treshold=self.cutout.least_scale,
            )
        return {
            "mode": "train" if self.is_training else "test",
            **(asdict(self.augmentation) if self.augmentation else {}),
            "image_size": self.size.label,
            "max_bbox": self.max_bbox,
            "mosaic": self.mosaic > 0,
            "color": self.color,
            **{name: value for name, value in optional.items() if value is not None},
        }


def warn_of_idle_keys(cfg: CfgNode) -> None:
    """Say which augmentations a training config asks for but does not get."""
    dataset, train = cfg.dataset, cfg.dataset.train
    asked = {"mosaic": dataset.mosaic, "color": dataset.color}
    asked.update({"train.mixup": train.mixup, "train.cutout": train.cutout})
    idle = " and ".join(f"dataset.{key}" for key, value in asked.items() if value)
    if idle and not train.data_aug:
        warn(f"Without dataset.train.data_aug, there is no effect from {idle}.")
    elif train.data_aug and not dataset.mosaic and 0 < train.mosaic_probability < 1:
        warn("Without dataset.mosaic, there is no effect from dataset.train.mosaic_probability.")
    if train.data_aug and train.close_mosaic >= max(cfg.training.epochs, 1):
        warn(
            f"dataset.train.close_mosaic is {train.close_mosaic} and training.epochs is "
            f"{cfg.training.epochs}, so no epoch has mosaic or mixup."
        )
