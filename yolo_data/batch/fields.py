"""The tensors of a batch, and what it knows about them. `Batch` adds the other methods."""

from __future__ import annotations

from typing import Callable, ClassVar, NamedTuple, Tuple, TypeVar, cast

import torch
from torch import Tensor

from yolo_data.layout.levels import ImageForm

Self = TypeVar("Self", bound="BatchFields")
FIELD_OF_TASK = {"segment": "masks", "pose": "keypoints", "obb": "oriented"}


class BatchInfo(NamedTuple):
    """All that a batch knows besides its tensors."""

    is_training: bool = False
    form: ImageForm = ImageForm()
    is_warped: bool = False
    rendered_size: tuple[int, int] | None = None  # Width and height, if `replace` has resized it.


class _Field:
    """Declares a field. In a batch that has the field, its named tuple overrides this."""

    def __init__(self, remedy: str = "") -> None:
        self._remedy = remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: object, owner: type | None = None) -> Tensor:
        if batch is None:
            return cast(Tensor, self)
        raise AttributeError(f"This batch has no {self._name}. {self._remedy}")


class BatchFields(Tuple[Tensor, ...]):
    """Every field that a batch can have. `_fields` names those that one batch has, in order."""

    __slots__ = ()

    images = _Field()
    """(B, C, H, W) RGB, grey or bands: uint8, or floats."""
    labels = _Field()
    """(B, max_bbox, 5) float32: a class, and cx, cy, w, h as fractions. Then rows of zeros."""
    sizes = _Field()
    """(B, 2) int64: the original width and height of each sample's first image."""
    indices = _Field()
    """(B,) int64: that image's position in the index, or -1 for a filler."""
    masks = _Field("Set dataset.task to segment.")
    """(B, h, w) int16 row numbers from 1, or (B, max_bbox, h, w) uint8 planes."""
    keypoints = _Field("Set dataset.task to pose.")
    """(B, max_bbox, K, 3) float32: x and y as fractions, and COCO's visibility."""
    oriented = _Field("Set dataset.task to obb.")
    """(B, max_bbox, 5) float32: cx, cy, w, h in pixels, and an angle in radians."""

    # `make_batch` sets these three.
    info: ClassVar[BatchInfo] = BatchInfo()
    _fields: ClassVar[tuple[str, ...]] = ("images", "labels", "sizes", "indices")
    _asdict: Callable[[], dict[str, Tensor]]

    @property
    def first_class(self) -> int:
        """The number of the first class in `labels`: 1 in train mode, 0 in test mode."""
        return 1 if self.info.is_training else 0

    @property
    def fit(self) -> str:
        """How the images were brought to their size: `"letterbox"` or `"stretch"`."""
        return self.info.form.fit

    @property
    def is_warped(self) -> bool:
        """Whether augmentation has moved or mixed the pictures. Colours alone do not count."""
        return self.info.is_warped

    @property
    def mean(self) -> tuple[float, ...]:
        """The mean that was subtracted from float images of 0 to 1. It is empty if none was."""
        return self.info.form.mean

    @property
    def std(self) -> tuple[float, ...]:
        """The deviation that float images were then divided by. It is empty if they were not."""
        return self.info.form.std

    def mask(self) -> Tensor:
        """Return (B, max_bbox) booleans, true for the rows that hold a box."""
        return self.labels[..., 3] > 0

    def classes(self) -> Tensor:
        """Return (B, max_bbox) int64 classes from 0 in either mode, and -1 for padding."""
        return torch.where(self.mask(), self.labels[..., 0].long() - self.first_class, -1)

    def corners(self) -> Tensor:
        """Return (B, max_bbox, 4) x0, y0, x1, y1 in pixels of `images`, and zeros for padding."""
        width, height = size_of(self)
        cx, cy, w, h = self.labels[..., 1:].unbind(-1)
        x0, x1 = (cx - w / 2).clamp(min=0) * width, (cx + w / 2).clamp(max=1) * width
        y0, y1 = (cy - h / 2).clamp(min=0) * height, (cy + h / 2).clamp(max=1) * height
        return torch.stack([x0, y0, x1, y1], -1)


def size_of(batch: BatchFields) -> tuple[int, int]:
    """Return the width and height of a batch's images."""
    height, width = batch.images.shape[-2:]
    return width, height


def map_tensors(batch: Self, function: Callable[[Tensor], Tensor]) -> Self:
    """Return a batch of the same kind, with `function` applied to each field."""
    return tuple.__new__(type(batch), map(function, batch))
