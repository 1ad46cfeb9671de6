"""The work that makes a batch, in pieces that any thread may run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterator

import numpy as np

from yolo_data.batch import Batch, TrainBatch
from yolo_data.engine.clock import StageClock
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.lanes import Lane
from yolo_data.pixels import HostDecoder, Lease, UndecodableError, Vacancy
from yolo_data.plan import (
    EpochShare,
    PlannedBatch,
    Recipe,
    Samples,
    labels_for,
    planned_batches,
)
from yolo_data.render import Renderer, Scene, scene_for


@dataclass(frozen=True, eq=False)
class Delivery:
    """A batch, and what the caller should be told about it."""

    batch: Batch
    boxes_cut: int
    failures: dict[int, str]  # Why each image that could not be decoded was left out.
    mark: Any = None  # The lane's token for the moment at which the batch is complete.


@dataclass(frozen=True, eq=False)
class Stages:
    index: Index
    recipe: Recipe
    share: EpochShare
    seed: int
    decoder: HostDecoder
    renderer: Renderer
    lane: Lane
    clock: StageClock = field(default_factory=StageClock)

    def plan(self, epoch: int, step: int) -> Iterator[PlannedBatch]:
        return planned_batches(self.index.image_wh, self.recipe, self.share, self.seed, epoch, step)

    def decode(self, vacancy: Vacancy) -> str | None:
        """Fill a slot, or return the reason why its file cannot be decoded."""
        with self.clock.running("decode"):
            try:
                with self.lane.writing(vacancy.memory) as array:
                    self.decoder.decode(vacancy.image_id, array)
            except UndecodableError as error:
                return str(error)
            except Exception as error:
                path = self.index.path(vacancy.image_id)
                raise DataError(f"Decoding {path} failed: {error!r}") from error
        return None

    def prepare(
        self, samples: Samples, lease: Lease, failures: dict[int, str]
    ) -> tuple[Delivery, Scene]:
        """Make all of a batch but its pixels, now that it is known which images decoded."""
        with self.clock.running("plan"):
            indices = samples.image_ids[:, 0].copy()
            sizes = self.index.image_wh[indices] * (indices >= 0)[:, None]
            if failures:
                samples = samples.without(np.isin(samples.image_ids, list(failures)))
            labels = labels_for(samples, self.index, self.recipe)
            scene = scene_for(samples, self.decoder.stored_wh[samples.image_ids], lease.addresses)
            tensors = map(self.lane.upload, (labels.rows, sizes, indices))
            batch_class = TrainBatch if self.recipe.is_training else Batch
            batch = batch_class(self.renderer.new_images(), *tensors)
            return Delivery(batch, labels.cut, failures), scene

    def draw(self, scene: Scene, batch: Batch, rows: slice) -> None:
        with self.clock.running("render"):
            self.renderer.draw(scene.part(rows), batch.images[rows])
