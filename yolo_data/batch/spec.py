"""The fields of a batch, with their shapes and dtypes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from yolo_data.batch.batch import Batch, make_batch
from yolo_data.batch.fields import BatchInfo
from yolo_data.batch.framing import warps
from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import USUAL_FORM, USUAL_LEVELS, ImageForm, Levels


class Field(NamedTuple):
    """One tensor of a batch."""

    shape: tuple[int, ...]  # The batch size comes first.
    dtype: torch.dtype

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
        dataset = settings.dataset
        if dataset.task == "pose" and index and index.geometry:
            return cls("pose", keypoints=len(index.geometry.skeleton.names))
        if dataset.task != "segment":
            return cls(dataset.task)
        width, height = settings.model.size
        if width % dataset.mask_ratio or height % dataset.mask_ratio:
            raise DataError(
                f"dataset.mask_ratio is {dataset.mask_ratio}, and must divide both sides of the "
                f"output, {width}x{height}."
            )
        if dataset.mask_layout == "overlap" and dataset.max_bbox_per_scale >= 2**15:
            raise DataError("Masks can number 32767 objects. Lower dataset.max_bbox_per_scale.")
        return cls(dataset.task, dataset.mask_ratio, dataset.mask_layout)


DETECT = TaskSpec()


@dataclass(frozen=True)
class BatchSpec:
    """The plain values that decide the fields, for all code that makes or receives batches."""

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
        """The fields in their order. `engine/builder.py` gives each its values."""
        count, rows, task = self.batch_size, self.max_bbox, self.task
        width, height = self.size
        fields = {
            "images": Field((count, self.channels, height, width), self.image_dtype),
            "labels": Field((count, rows, 5), torch.float32),
            "sizes": Field((count, 2), torch.int64),
            "indices": Field((count,), torch.int64),
        }
        mask_hw = (height // task.mask_ratio, width // task.mask_ratio)
        if task.task == "pose":
            fields["keypoints"] = Field((count, rows, task.keypoints, 3), torch.float32)
        elif task.task == "obb":
            fields["oriented"] = Field((count, rows, 5), torch.float32)
        elif task.mask_layout == "planes":
            fields["masks"] = Field((count, rows, *mask_hw), torch.uint8)
        elif task.mask_layout == "overlap":
            fields["masks"] = Field((count, *mask_hw), torch.int16)
        return fields

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        is_training: bool,
        batch_size: int,
        for_accelerator: bool,
        index: Index | None = None,
    ) -> BatchSpec:
        model = settings.model
        return cls(
            batch_size=batch_size,
            channels=model.input_channels,
            size=model.size,
            image_dtype=getattr(torch, model.image_dtype(for_accelerator)),
            max_bbox=settings.dataset.max_bbox_per_scale,
            is_training=is_training,
            task=TaskSpec.from_settings(settings, index),
            is_warped=warps(settings.saved(is_training)),
            form=settings.image_form,
            levels=settings.levels,
        )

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
        in_order = {name: tensors[name] for name in self._field_names}
        return make_batch(in_order, BatchInfo(self.is_training, self.form, self.is_warped))
