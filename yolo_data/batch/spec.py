"""The fields of a batch, with their shapes and dtypes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Callable, NamedTuple

import numpy as np
import torch

from yolo_data.batch import Batch, batch_of
from yolo_data.batch.framing import Framing, warps
from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import USUAL_FORM, USUAL_LEVELS, ImageForm, Levels
from yolo_data.layout.padding import Scattered

if TYPE_CHECKING:
    from yolo_data.engine.builder import Planned
    from yolo_data.index import Index


class Field(NamedTuple):
    """One tensor of a batch."""

    shape: tuple[int, ...]  # The batch size comes first.
    dtype: torch.dtype
    # None for the images, which a renderer draws.
    values: Callable[[Planned], np.ndarray | Scattered] | None

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(str(self.dtype).partition(".")[2])

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.numpy_dtype.itemsize


class TaskSpec(NamedTuple):
    """What decides a task's field. The names are those that a loader's state has for them."""

    task: str = "detect"
    mask_ratio: int = 1
    mask_layout: str = ""
    keypoints: int = 0

    @classmethod
    def from_settings(cls, settings: Settings, index: Index | None) -> TaskSpec:
        dataset, (width, height) = settings.dataset, settings.model.size
        if dataset.task != "segment":
            geometry = index.geometry if index and dataset.task == "pose" else None
            return cls(dataset.task, keypoints=len(geometry.skeleton.names) if geometry else 0)
        if width % dataset.mask_ratio or height % dataset.mask_ratio:
            raise DataError(
                f"dataset.mask_ratio is {dataset.mask_ratio}, and must divide both sides of the "
                f"output, {width}x{height}."
            )
        if dataset.mask_layout == "overlap" and dataset.max_bbox_per_scale >= 2**15:
            raise DataError("Masks can number 32767 objects. Lower dataset.max_bbox_per_scale.")
        return cls(dataset.task, dataset.mask_ratio, dataset.mask_layout)

    def fields(self, count: int, max_bbox: int, size: OutputSize) -> dict[str, Field]:
        values, sides = attrgetter("target"), [side // self.mask_ratio for side in size[::-1]]
        if self.task == "pose":
            return {"keypoints": Field((count, max_bbox, self.keypoints, 3), torch.float32, values)}
        if self.task == "obb":
            return {"oriented": Field((count, max_bbox, 5), torch.float32, values)}
        if self.mask_layout == "planes":
            return {"masks": Field((count, max_bbox, *sides), torch.uint8, values)}
        return {"masks": Field((count, *sides), torch.int16, values)} if self.mask_layout else {}


DETECT = TaskSpec()


@dataclass(frozen=True)
class BatchSpec:
    """All that makes, sends or receives batches takes their fields from here."""

    batch_size: int
    channels: int
    size: OutputSize
    image_dtype: torch.dtype
    max_bbox: int
    is_training: bool
    task: TaskSpec = DETECT
    form: ImageForm = USUAL_FORM
    levels: Levels = USUAL_LEVELS
    is_warped: bool = False

    @property
    def fields(self) -> dict[str, Field]:
        count, (width, height) = self.batch_size, self.size
        return {
            "images": Field((count, self.channels, height, width), self.image_dtype, None),
            "labels": Field((count, self.max_bbox, 5), torch.float32, lambda it: it.labels.rows),
            "sizes": Field((count, 2), torch.int64, lambda it: it.leader_wh),
            "indices": Field((count,), torch.int64, lambda it: it.leaders),
            **self.task.fields(count, self.max_bbox, self.size),
        }

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        is_training: bool,
        batch_size: int,
        for_accelerator: bool,
        index: Index | None = None,
    ) -> BatchSpec:
        model, max_bbox = settings.model, settings.dataset.max_bbox_per_scale
        dtype = getattr(torch, model.image_dtype(for_accelerator))
        task = TaskSpec.from_settings(settings, index)
        shapes = (batch_size, model.input_channels, model.size, dtype, max_bbox)
        is_warped = warps(settings.saved(is_training))
        return cls(*shapes, is_training, task, settings.image_form, settings.levels, is_warped)

    @property
    def needs_form(self) -> bool:
        """Whether the images would be misread by one who took them for the usual ones."""
        is_stretched = self.form.fit != USUAL_FORM.fit and not self.is_training
        return is_stretched or self.form.is_normalised or self.levels.is_deep

    @property
    def unfinished(self) -> BatchSpec:
        """The same pixels in their smallest exact form, from which `write_floats` makes these."""
        dtype = torch.float32 if self.levels.is_deep else torch.uint8
        return replace(self, image_dtype=dtype, form=ImageForm(self.form.fit))

    @property
    def images(self) -> Field:
        return self.fields["images"]

    @property
    def batch_bytes(self) -> int:
        return self.batch_size * sum(field.sample_bytes for field in self.fields.values())

    @cached_property
    def _field_names(self) -> tuple[str, ...]:
        return tuple(self.fields)

    def batch(self, **tensors: torch.Tensor) -> Batch:
        """Make a batch from a tensor for each field."""
        framing = Framing(self.is_warped)
        return batch_of(self._field_names, self.is_training, tensors, self.form, framing)
