"""The settings that decide what a sample holds."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Mapping

from yolo_data.config import DatasetSettings, Settings, TrainSettings
from yolo_data.errors import DataError
from yolo_data.layout.letterbox import OutputSize
from yolo_data.support import limits


@dataclass(frozen=True)
class Recipe:
    """The settings as they apply to one mode, with everything that is switched off left out."""

    is_training: bool  # Shuffle, and fill the last batch with real samples.
    size: OutputSize
    max_bbox: int
    balance_classes: bool = False
    block_size: int = TrainSettings.block_size  # It bounds the images that are held.
    shuffles_shards: bool = False
    augmentation: TrainSettings | None = None  # The strengths. All below is off without them.
    color: bool = False
    mosaic: float = 0.0  # A chance, as are the next six.
    mixup: float = 0.0
    cutmix: float = 0.0
    copy_paste: float = 0.0
    photometric: float = 0.0
    zoom_out: float = 0.0
    iou_crop: float = 0.0
    closing_epoch: int | None = None  # The first without those seven.
    pastes_mirror: bool = False
    fit: str = DatasetSettings.fit
    channels: int = 3
    has_hook: bool = False
    may_cut_boxes: bool = True  # Whether the user has chosen `max_bbox`.
    task: str = "detect"
    uses_shapes: bool = False  # Whether the task or copy-paste needs outlines or keypoints.
    tight_boxes: bool = True
    mask_ratio: int = DatasetSettings.mask_ratio
    mask_margin: float = DatasetSettings.mask_margin
    mask_layout: str = DatasetSettings.mask_layout
    flip_idx: tuple[float, ...] = ()
    saved: Mapping[str, Any] = field(default_factory=dict, compare=False)  # As in a state.

    @classmethod
    def from_settings(cls, settings: Settings, is_training: bool) -> Recipe:
        dataset, train = settings.dataset, settings.dataset.train
        if (size := settings.model.size).width * size.height > limits.IMAGE_PIXELS:
            raise DataError(
                f"The output would be {size.width}x{size.height}, past {limits.IMAGE_PIXELS} "
                "pixels. Lower model.image_size, or model.image_width and model.image_height."
            )
        plain = cls(
            is_training,
            size,
            dataset.max_bbox_per_scale,
            balance_classes=is_training and train.balance_classes,
            block_size=train.block_size,
            shuffles_shards=train.shuffle == "shards",
            may_cut_boxes="dataset.max_bbox_per_scale" not in settings.automatic | settings.found,
            fit=dataset.fit,
            channels=settings.model.input_channels,
            task=dataset.task,
            uses_shapes=dataset.needs_shapes(is_training),
            tight_boxes=dataset.tight_boxes,
            mask_ratio=dataset.mask_ratio,
            mask_margin=dataset.mask_margin,
            mask_layout=dataset.mask_layout,
            flip_idx=dataset.flip_idx,
            saved=settings.saved(is_training),
        )
        if not dataset.split(is_training).data_aug:
            return plain
        return replace(
            plain,
            augmentation=train,
            color=dataset.color,
            mosaic=train.mosaic_probability if dataset.mosaic else 0.0,
            mixup=train.mixup,
            cutmix=train.cutmix,
            copy_paste=train.copy_paste,
            pastes_mirror=train.copy_paste_mode == "mirror",
            photometric=train.photometric,
            zoom_out=train.zoom_out,
            iou_crop=train.iou_crop,
            closing_epoch=settings.closing_epoch,
        )

    def in_epoch(self, epoch: int) -> Recipe:
        is_closed = self.closing_epoch is not None and epoch >= self.closing_epoch
        return self.closed if is_closed else self

    @property
    def closed(self) -> Recipe:
        """The same without the strong steps."""
        return replace(
            self, mosaic=0, mixup=0, cutmix=0, copy_paste=0, photometric=0, zoom_out=0, iou_crop=0
        )

    @property
    def variants(self) -> set[Recipe]:
        """The recipes that a run goes through: this one, and that of its last epochs."""
        return {self, self.in_epoch(self.closing_epoch or 0)}

    @property
    def maps_colours(self) -> bool:
        train = self.augmentation
        return bool(self.channels == 3 and train and (self.photometric or train.gray or train.bgr))

    @property
    def smooths(self) -> bool:
        """Whether an image may be drawn so much smaller than it is held that it would alias."""
        train = self.augmentation
        return bool(train and (train.zoom_range or train.zoom_out or train.iou_crop))

    @property
    def first_class(self) -> int:
        """Graphcore's loss takes class 0 for padding."""
        return 1 if self.is_training else 0

    @property
    def patch_scales(self) -> tuple[float, ...]:
        """One for each patch of cutout, and none if that is off."""
        train = self.augmentation
        return train.cutout_scales if train and train.cutout else ()

    @property
    def box_limits(self) -> tuple[float, float, float]:
        """The filter's shortest side, largest aspect and least visible share."""
        if train := self.augmentation:
            return train.min_box_side, train.max_box_aspect, train.min_box_visible
        return 0.0, math.inf, 0.0

    @property
    def layer_count(self) -> int:
        """Layers that are mixed, under any pastes."""
        return 2 if self.mixup else 1

    @property
    def mirror_count(self) -> int:
        """Pastes that show the first layer's own cells again. They come last."""
        return (4 if self.mosaic else 1) if self.copy_paste and self.pastes_mirror else 0

    @property
    def paste_count(self) -> int:
        return bool(self.cutmix) + (self.mirror_count or bool(self.copy_paste))

    @property
    def images_per_sample(self) -> int:
        """Images that are chosen for a sample."""
        return self.cell_count - self.mirror_count

    @property
    def cell_count(self) -> int:
        """Cells in a sample, over all its layers and pastes."""
        return self.layer_count * (4 if self.mosaic else 1) + self.paste_count

    tile_count = cell_count
