"""Turning planned samples, whose images have been decoded, into batches."""

from __future__ import annotations

import math
import resource
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterable, NamedTuple

import numpy as np
import psutil
import torch

from yolo_data.batch import Batch
from yolo_data.batch.batch import as_warped
from yolo_data.batch.spec import BatchSpec, TaskSpec
from yolo_data.config import Settings
from yolo_data.devices.backends import Backend
from yolo_data.devices.memory import OutOfMemoryError, allocating
from yolo_data.engine.hook import Hook, HookedRenderer, HookEffects
from yolo_data.index import Index
from yolo_data.layout.padding import Scattered
from yolo_data.pixels.budget import free_host_memory
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.pool import MEMORY_REMEDY
from yolo_data.plan import Recipe, Samples
from yolo_data.plan.labels import Labels, flip_idx_for, labels_for, target_for
from yolo_data.render import CpuRenderer, Renderer, scene_for

_SURELY_FITS = 2**28  # Below so many bytes, the host is not asked.
_MADE_ON_A_GPU = ("images", "masks")


class Delivery(NamedTuple):
    """A batch, and what the caller should be told about it."""

    batch: Batch
    boxes_cut: int
    failures: dict[int, str]  # Why each image that could not be decoded was left out.
    event: Any = None  # The backend's record of the moment at which the batch is complete.
    shown: Iterable[int] = ()  # Images that the batch is known to show, which so have decoded.


class Prepared(NamedTuple):
    """Batches that lack only their pixels, and the calls that render those, in any order."""

    deliveries: list[Delivery]
    render_calls: list[Callable[[], None]]
    hook_effects: HookEffects | None = None

    def finished(self) -> list[Delivery]:
        """Return the deliveries, once every render call has ended."""
        if self.hook_effects is None:
            return self.deliveries
        deliveries = []
        for delivery, boxes_cut, is_warped in zip(self.deliveries, *self.hook_effects):
            batch, total_cut = delivery.batch, delivery.boxes_cut + int(boxes_cut.sum())
            if is_warped.any():
                batch = as_warped(batch)
            deliveries.append(delivery._replace(batch=batch, boxes_cut=total_cut))
        return deliveries


@dataclass(frozen=True, eq=False)
class Planned:
    """B planned samples and their labels, from which the fields of a batch take their values."""

    samples: Samples
    labels: Labels
    index: Index
    recipe: Recipe

    @property
    def target(self) -> np.ndarray | Scattered:
        """The masks, keypoints or oriented boxes."""
        return target_for(self.samples, self.labels, self.index, self.recipe)

    @property
    def leaders(self) -> np.ndarray:
        """The (B,) image that leads each sample, or -1 for a filler."""
        return self.samples.image_ids[:, 0].copy()

    @property
    def leader_wh(self) -> np.ndarray:
        """The (B, 2) width and height of each leading image, or zeros for a filler."""
        leaders = self.leaders
        return np.where(leaders[:, None] >= 0, self.index.image_wh[leaders], 0)


# How each field of a BatchSpec gets its values. A renderer fills the images.
FIELD_VALUES: dict[str, Callable[[Planned], np.ndarray | Scattered]] = {
    "labels": lambda planned: planned.labels.rows,
    "sizes": lambda planned: planned.leader_wh,
    "indices": lambda planned: planned.leaders,
    "masks": lambda planned: planned.target,
    "keypoints": lambda planned: planned.target,
    "oriented": lambda planned: planned.target,
}


class BatchBuilder:
    """Every batch is put together here, for the Loader, a server or a Dataset."""

    def __init__(
        self,
        decoder: HostDecoder,
        recipe: Recipe,
        renderer: Renderer,
        backend: Backend,
        augment: Hook | None = None,
    ) -> None:
        self.renderer, self.backend, self.spec = renderer, backend, renderer.spec
        _refuse_oversized_batch(self.spec, backend.device)
        self._decoder, self._index = decoder, decoder.index
        self.recipe = replace(recipe, flip_idx=flip_idx_for(self._index, recipe))
        self._augment = augment
        self._image_bytes = self.spec.batch_size * self.spec.images.sample_bytes
        self._label_bytes = (self.spec.batch_bytes - self._image_bytes) // self.spec.batch_size
        # Compile now, and not later on a thread or in each forked worker.
        blank = Samples.fillers(1, recipe)
        labels = labels_for(blank, self._index, recipe)
        if recipe.task != "detect":
            target_for(blank, labels, self._index, self.recipe)

    def with_batch_size(self, batch_size: int) -> BatchBuilder:
        renderer = self.renderer.with_batch_size(batch_size)
        return BatchBuilder(self._decoder, self.recipe, renderer, self.backend, self._augment)

    def prepare(
        self, samples: Samples, addresses: np.ndarray, failures: dict[int, str]
    ) -> Prepared:
        """Make whole batches, given the (B, T) addresses of the cells' images.

        A cell is blank, and has no boxes, if its address is 0 or its image is among `failures`.
        """
        image_ids, batch_size = samples.image_ids, self.spec.batch_size
        is_blank = addresses == 0
        if failures:
            is_blank |= np.isin(image_ids, list(failures))
        shown = samples.without(is_blank)
        label_bytes = len(samples) * self._label_bytes
        with allocating("labels", label_bytes, self.backend.device, _remedy_for("labels")):
            labels = labels_for(shown, self._index, self.recipe)
            tensors = self._uploaded(Planned(samples, labels, self._index, self.recipe))

        with allocating("another batch", self._image_bytes, self.backend.device, MEMORY_REMEDY):
            images = [self.renderer.new_images() for _ in range(len(samples) // batch_size)]
        cuts = labels.cut.reshape(-1, batch_size).sum(axis=1).tolist()
        shown_ids = shown.image_ids.reshape(len(images), -1)
        deliveries = []
        for number, fields in enumerate(_by_batch(tensors, len(images))):
            rows = slice(number * batch_size, (number + 1) * batch_size)
            batch = self.spec.batch(images=images[number], **fields)
            failed = {i: reason for i, reason in failures.items() if i in image_ids[rows]}
            deliveries.append(Delivery(batch, cuts[number], failed, shown=shown_ids[number]))
        stored_wh, addresses = self._decoder.stored_wh[image_ids], np.where(is_blank, 0, addresses)
        scene = scene_for(shown, stored_wh, addresses, labels.stencils, self.recipe.smooths)
        if self._augment is not None:
            assert isinstance(self.renderer, CpuRenderer)
            hooked = HookedRenderer(
                self._augment, self.renderer, self.backend, self._index, self.recipe.may_cut_boxes
            )
            batches = [delivery.batch for delivery in deliveries]
            return Prepared(deliveries, *hooked.render_calls(scene, samples, labels.rows, batches))
        return Prepared(deliveries, self.renderer.render_calls(scene, images))

    def _uploaded(self, planned: Planned) -> dict[str, torch.Tensor]:
        tensors = {}
        for name in self.spec.fields:
            if name == "images":
                continue
            values = FIELD_VALUES[name](planned)
            if isinstance(values, Scattered):
                tensors[name] = self._padded(values)
            else:
                tensors[name] = self.backend.upload(values)
        return tensors

    def _padded(self, scattered: Scattered) -> torch.Tensor:
        """Put the rows among zeros. For a GPU that is done there, so that no zeros are uploaded."""
        rows, positions, leading_shape = scattered
        flat_shape = (math.prod(leading_shape), *rows.shape[1:])
        shape, size = (*leading_shape, *rows.shape[1:]), math.prod(flat_shape)
        with allocating("masks", size, self.backend.device, _remedy_for("masks")):
            if self.backend.device.type != "cuda":
                padded = np.zeros(flat_shape, rows.dtype)
                padded[positions] = rows
                return self.backend.upload(padded.reshape(shape))
            tensor = self.backend.allocate(size).view(flat_shape).zero_()
            if len(rows):
                tensor.index_copy_(0, self.backend.upload(positions), self.backend.upload(rows))
            return tensor.view(shape)


def _by_batch(tensors: dict[str, torch.Tensor], batch_count: int) -> list[dict[str, torch.Tensor]]:
    """Split each field into batches. That takes one call, since torch drops the GIL in each."""
    if batch_count == 1:
        return [tensors]
    parts = (tensor.tensor_split(batch_count) for tensor in tensors.values())
    return [dict(zip(tensors, fields)) for fields in zip(*parts)]


def refuse_oversized_settings(settings: Settings, batch_size: int, device: torch.device) -> None:
    """Refuse a batch that cannot fit by the config alone, since reading a dataset takes long."""
    model, max_bbox = settings.model, settings.dataset.max_bbox_per_scale
    dtype = getattr(torch, model.image_dtype(device.type != "cpu"))
    shapes = (batch_size, model.input_channels, model.size, dtype, max_bbox)
    spec = BatchSpec(*shapes, is_training=False, task=TaskSpec.from_settings(settings, None))
    _refuse_oversized_batch(spec, device)


def _refuse_oversized_batch(spec: BatchSpec, device: torch.device) -> None:
    """Refuse a batch that cannot fit on the host. A GPU refuses its part when that is allocated."""
    sizes = {
        name: spec.batch_size * field.sample_bytes
        for name, field in spec.fields.items()
        if device.type != "cuda" or name not in _MADE_ON_A_GPU
    }
    total = sum(sizes.values())
    if total < _SURELY_FITS:
        return
    free, address_limit = free_host_memory(), resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_limit != resource.RLIM_INFINITY:  # As under `ulimit -v`.
        free = min(free, max(address_limit - psutil.Process().memory_info().vms, 0))
    if total <= free:
        return
    largest = max(sizes, key=sizes.__getitem__)
    raise OutOfMemoryError(
        f"There is no room on cpu for a batch, which would take {total / 1e9:.3g} GB of the "
        f"{free / 1e9:.3g} GB that are left. Its {largest} have the shape "
        f"{spec.fields[largest].shape}. {_remedy_for(largest)}"
    )


def _remedy_for(field_name: str) -> str:
    if field_name == "images":
        return "Lower the batch size or model.image_size."
    if field_name == "masks":
        return "Raise dataset.mask_ratio, or lower dataset.max_bbox_per_scale or the batch size."
    return "Lower dataset.max_bbox_per_scale or the batch size."
