"""The samples of an epoch: its blocks, and the batches that a rank takes from them.

A lap is one pass over the dataset, in one order. It is cut into blocks of images that are held in
memory together. Each image leads one sample, whose other images come from the same block.
"""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Iterator, NamedTuple

import numpy as np

from yolo_data.index import Index
from yolo_data.order.share import EpochShare, Position
from yolo_data.plan.augment import NO_BOXES, SourceBoxes, plan_samples
from yolo_data.plan.image_order import (
    grouped_order,
    sampling_weights,
    shuffle_groups,
    weighted_images,
)
from yolo_data.plan.random_streams import RandomStreams, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples
from yolo_data.support.fingerprint import fingerprint_of


@dataclass(frozen=True, eq=False)
class PlannedBatches:
    """Consecutive whole batches of one epoch."""

    samples: Samples
    is_last_use: np.ndarray  # (B, T) bool: no later cell of the same block needs this image
    first_block: int  # The `number` of the block that the first sample belongs to.


class Block(NamedTuple):
    """A rank's part of one block."""

    number: int  # Counted from the first that was asked for.
    epoch: int
    samples: Samples


@dataclass(frozen=True, eq=False)
class Planner:
    """All that decides the sample at each position of each epoch."""

    image_wh: np.ndarray  # (N, 2) int64
    recipe: Recipe
    seed: int
    weights: np.ndarray | None = None  # (N,) float64
    groups: np.ndarray | None = None  # (N,) int64, each image's shuffle group
    boxes: SourceBoxes = NO_BOXES
    # The last orders, by seed, epoch and lap. A server starts afresh at every block.
    _orders: deque[tuple[Any, np.ndarray]] = field(default_factory=lambda: deque(maxlen=3))

    @classmethod
    def of(cls, index: Index, recipe: Recipe, seed: int, image_weights: Any = None) -> Planner:
        weights = sampling_weights(index, recipe, image_weights)
        boxes = SourceBoxes(index.box_rows, index.box_offsets)
        return cls(index.image_wh, recipe, seed, weights, shuffle_groups(index, recipe), boxes)

    @cached_property
    def weights_digest(self) -> str | None:
        return None if self.weights is None else fingerprint_of(self.weights)

    @cached_property
    def groups_digest(self) -> str | None:
        return None if self.groups is None else fingerprint_of(self.groups)

    def batches(
        self, share: EpochShare, epoch: int, step: int, at_a_time: int = 1, stop: int | None = None
    ) -> Iterator[PlannedBatches]:
        """Yield a rank's batches in jobs of `at_a_time`: up to step `stop`, or for ever."""
        blocks = self.blocks(share, Position(epoch, step), stop)
        length = at_a_time * share.batch_size
        return batches_of(blocks, length, length)

    def blocks(self, share: EpochShare, start: Position, stop: int | None) -> Iterator[Block]:
        """Yield a rank's samples from `start`: up to step `stop`, or for ever."""
        numbers = itertools.count()
        while True:
            for first, last in share.ranges(start, stop or share.steps):
                for samples in self._block_samples(start.epoch, first, last):
                    yield Block(next(numbers), start.epoch, samples)
            if stop:
                return
            start = Position(start.epoch + 1, 0)

    def led_by(self, image_id: int, epoch: int) -> Samples | None:
        """Return the first sample that an image leads. With weights, there may be none."""
        positions = np.flatnonzero(self._order(epoch, 0) == image_id).tolist()
        if not positions:
            return None
        return next(self._block_samples(epoch, positions[0], positions[0] + 1))

    def _block_samples(self, epoch: int, start: int, stop: int) -> Iterator[Samples]:
        """Yield the samples at positions `start` to `stop`, block by block.

        Past the last image, training goes on into a further lap of the dataset, in a new order.
        """
        recipe, image_count = self.recipe.in_epoch(epoch), len(self.image_wh)
        edges = block_edges(image_count, recipe.block_size)
        block_count = len(edges) - 1
        for lap in itertools.count(start // image_count):
            first, last = max(start - lap * image_count, 0), stop - lap * image_count
            if last <= 0:
                return
            if lap and not recipe.is_training:
                yield Samples.fillers(last - first, recipe)
                return
            order = self._order(epoch, lap)
            for block in np.flatnonzero((edges[1:] > first) & (edges[:-1] < last)).tolist():
                streams = RandomStreams(self.seed, epoch, lap * block_count + block)
                image_ids = _with_partners(order[edges[block] : edges[block + 1]], recipe, streams)
                samples = plan_samples(image_ids, self.image_wh, self.boxes, recipe, streams)
                yield samples[max(first - edges[block], 0) : last - edges[block]]

    def _order(self, epoch: int, lap: int) -> np.ndarray:
        image_count, key = len(self.image_wh), (self.seed, epoch, lap)
        if not self.recipe.is_training:
            return np.arange(image_count)
        order = dict(self._orders.copy()).get(key)  # A copy, since another thread may append.
        if order is None:
            streams = RandomStreams(*key)
            order = streams.permutation(Stream.ORDER, image_count)
            if self.weights is not None:
                order = weighted_images(self.weights, streams)[order]
            if self.groups is not None:
                edges = block_edges(image_count, self.recipe.block_size)
                order = grouped_order(order, self.groups, edges, streams)
            self._orders.append((key, order))
        return order


def batches_of(blocks: Iterator[Block], length: int, first_length: int) -> Iterator[PlannedBatches]:
    """Cut blocks into jobs of `length` samples. The last of an epoch may be shorter.

    The very first job has `first_length`, so that the caller need not wait for a whole one.
    """
    for _, epoch_blocks in itertools.groupby(blocks, lambda block: block.epoch):
        yield from _jobs_of_epoch(epoch_blocks, length, first_length)
        first_length = length


def block_edges(image_count: int, block_size: int) -> np.ndarray:
    """Cut a lap of the dataset into near-equal blocks. Return their starts, and then its end."""
    block_count = -(-image_count // block_size)
    return np.arange(block_count + 1) * image_count // block_count


def _with_partners(leaders: np.ndarray, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    """Return (n, T) ids, whose further columns are the first one under distinct cyclic shifts."""
    if recipe.images_per_sample == 1:
        return leaders[:, None]
    # Shift 0 comes last, so an image only meets itself in a dataset of fewer than T.
    shifts = np.append(streams.permutation(Stream.PARTNERS, len(leaders) - 1) + 1, 0)
    shifts = np.append(0, np.resize(shifts, recipe.images_per_sample - 1))
    return leaders[(np.arange(len(leaders))[:, None] + shifts) % len(leaders)]


def _jobs_of_epoch(
    blocks: Iterator[Block], length: int, first_length: int
) -> Iterator[PlannedBatches]:
    parts: list[Samples] = []
    flags: list[np.ndarray] = []
    missing, first_block = first_length, 0
    for number, _, samples in blocks:
        is_last_use = _last_uses(samples.image_ids)
        start = 0
        while start < len(samples):
            rows = slice(start, start + missing)
            if not parts:
                first_block = number
            parts.append(samples[rows])
            flags.append(is_last_use[rows])
            start, missing = rows.stop, missing - len(parts[-1])
            if not missing:
                yield PlannedBatches(Samples.joined(parts), np.concatenate(flags), first_block)
                parts, flags, missing = [], [], length
    if parts:
        yield PlannedBatches(Samples.joined(parts), np.concatenate(flags), first_block)


def _last_uses(image_ids: np.ndarray) -> np.ndarray:
    """Return a mask of each image's last cell among (B, T) cells."""
    _, positions_from_end = np.unique(image_ids.ravel()[::-1], return_index=True)
    is_last = np.zeros(image_ids.size, bool)
    is_last[-1 - positions_from_end] = True
    return is_last.reshape(image_ids.shape)
