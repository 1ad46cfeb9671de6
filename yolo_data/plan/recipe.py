"""The settings that decide what a sample holds."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any, Mapping

from yolo_data.config import KEYS, Settings, TrainSettings
from yolo_data.config.settings import AUGMENTATION_KEYS
from yolo_data.errors import DataError
from yolo_data.layout.boxes import BoxLimits
from yolo_data.layout.letterbox import OutputSize
from yolo_data.support import limits


def _from_key(name: str) -> Any:
    """Declare a field of Recipe that takes its default and its value from a config key."""
    return field(default=KEYS[name].default, metadata={"key": name})


@dataclass(frozen=True)
class Recipe:
    """The settings as they apply to one mode, with everything that is switched off left out."""

    is_training: bool  # Shuffle, and fill the last batch with real samples.
    size: OutputSize
    max_bbox: int
    channels: int = _from_key("model.input_channels")
    fit: str = _from_key("dataset.fit")
    task: str = _from_key("dataset.task")
    tight_boxes: bool = _from_key("dataset.tight_boxes")
    mask_ratio: int = _from_key("dataset.mask_ratio")
    mask_margin: float = _from_key("dataset.mask_margin")
    mask_layout: str = _from_key("dataset.mask_layout")
    flip_idx: tuple[float, ...] = _from_key("dataset.flip_idx")
    block_size: int = _from_key("dataset.train.block_size")
    balance_classes: bool = False
    shuffles_shards: bool = False
    has_hook: bool = False
    may_cut_boxes: bool = True  # Whether the user has chosen `max_bbox`.
    uses_shapes: bool = False  # Whether the task or copy-paste needs outlines or keypoints.
    saved: Mapping[str, Any] = field(default_factory=dict, compare=False)  # As in a state.

    augmentation: TrainSettings | None = None  # The strengths. All below is off without them.
    color: bool = _from_key("dataset.color")
    pastes_mirror: bool = False
    closing_epoch: int | None = None  # The first without the strong steps.
    # The probabilities of the strong steps.
    mosaic: float = 0.0
    mixup: float = _from_key("dataset.train.mixup")
    cutmix: float = _from_key("dataset.train.cutmix")
    copy_paste: float = _from_key("dataset.train.copy_paste")
    photometric: float = _from_key("dataset.train.photometric")
    zoom_out: float = _from_key("dataset.train.zoom_out")
    iou_crop: float = _from_key("dataset.train.iou_crop")

    @classmethod
    def from_settings(cls, settings: Settings, is_training: bool) -> Recipe:
        dataset, train = settings.dataset, settings.dataset.train
        size = settings.model.size
        if size.width * size.height > limits.IMAGE_PIXELS:
            raise DataError(
                f"The output would be {size.width}x{size.height}, past {limits.IMAGE_PIXELS} "
                "pixels. Lower model.image_size, or model.image_width and model.image_height."
            )
        augments = dataset.split(is_training).data_aug
        values = {
            name: settings.value_of(key)
            for name, key in _KEY_BY_FIELD.items()
            if augments or key not in AUGMENTATION_KEYS
        }
        if augments:
            values.update(
                augmentation=train,
                mosaic=train.mosaic_probability if dataset.mosaic else 0.0,
                pastes_mirror=train.copy_paste_mode == "mirror",
                closing_epoch=settings.closing_epoch,
            )
        return cls(
            is_training,
            size,
            dataset.max_bbox_per_scale,
            balance_classes=is_training and train.balance_classes,
            shuffles_shards=train.shuffle == "shards",
            may_cut_boxes="dataset.max_bbox_per_scale" not in settings.automatic | settings.found,
            uses_shapes=dataset.needs_shapes(is_training),
            saved=settings.saved(is_training),
            **values,
        )

    def in_epoch(self, epoch: int) -> Recipe:
        is_closed = self.closing_epoch is not None and epoch >= self.closing_epoch
        return self.closed if is_closed else self

    @property
    def closed(self) -> Recipe:
        """This recipe without the strong steps, as it is in the last epochs of training."""
        return replace(self, mosaic=0, **_WITHOUT_STRONG_STEPS)

    @property
    def variants(self) -> set[Recipe]:
        """The recipes that a training run goes through: this one, and that of its last epochs."""
        return {self, self.in_epoch(self.closing_epoch or 0)}

    @property
    def maps_colours(self) -> bool:
        train = self.augmentation
        return bool(self.channels == 3 and train and (self.photometric or train.gray or train.bgr))

    @property
    def smooths(self) -> bool:
        """Whether an image may be rendered so much smaller than it is held that it would alias."""
        train = self.augmentation
        return bool(train and (train.zoom_range or train.zoom_out or train.iou_crop))

    @property
    def first_class(self) -> int:
        """The number of the first class in labels. Graphcore's loss takes class 0 for padding."""
        return 1 if self.is_training else 0

    @property
    def patch_scales(self) -> tuple[float, ...]:
        """One for each patch of cutout, and none if that is off."""
        train = self.augmentation
        return train.cutout_scales if train and train.cutout else ()

    @property
    def box_limits(self) -> BoxLimits:
        if train := self.augmentation:
            return BoxLimits(train.min_box_side, train.max_box_aspect, train.min_box_visible)
        return BoxLimits()

    @property
    def layer_count(self) -> int:
        """Layers that are mixed, under any pastes."""
        return 2 if self.mixup else 1

    @property
    def cells_per_layer(self) -> int:
        return 4 if self.mosaic else 1

    @property
    def mirror_count(self) -> int:
        """Pastes that show the first layer's cells again, mirrored. They come last."""
        return self.cells_per_layer if self.copy_paste and self.pastes_mirror else 0

    @property
    def paste_count(self) -> int:
        count = 1 if self.cutmix else 0
        if self.copy_paste:
            count += self.mirror_count or 1
        return count

    @property
    def images_per_sample(self) -> int:
        """Images that are chosen for a sample."""
        return self.cell_count - self.mirror_count

    @property
    def cell_count(self) -> int:
        """Cells in a sample, over all its layers and pastes."""
        return self.layer_count * self.cells_per_layer + self.paste_count


_KEY_BY_FIELD = {each.name: each.metadata["key"] for each in fields(Recipe) if each.metadata}
_WITHOUT_STRONG_STEPS: dict[str, Any] = {
    name: 0 for name, key in _KEY_BY_FIELD.items() if KEYS[key].is_strong
}
