"""The settings that decide what a sample holds."""

from __future__ import annotations

from dataclasses import dataclass, fields

from yacs.config import CfgNode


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
class Recipe:
    is_training: bool  # Shuffle, and fill the last batch with real samples.
    image_size: int
    max_bbox: int
    mosaic: bool
    color: bool
    augmentation: Augmentation | None

    @classmethod
    def from_config(cls, cfg: CfgNode, is_training: bool) -> Recipe:
        dataset = cfg.dataset
        augments = (dataset.train if is_training else dataset.test).data_aug
        strengths = {field.name: dataset.train[field.name] for field in fields(Augmentation)}
        return cls(
            is_training=is_training,
            image_size=cfg.model.image_size,
            max_bbox=dataset.max_bbox_per_scale,
            mosaic=augments and dataset.mosaic,
            color=augments and dataset.color,
            augmentation=Augmentation(**strengths) if augments else None,
        )

    @property
    def first_class(self) -> int:
        """Graphcore's loss takes class 0 for padding."""
        return 1 if self.is_training else 0

    @property
    def tile_count(self) -> int:
        return 4 if self.mosaic else 1
