"""The work that makes batches, in pieces that any thread may run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.batch import Batch, TrainBatch
from yolo_data.engine.clock import StageClock
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.lanes import Lane
from yolo_data.pixels import GpuDecoder, HostDecoder, Lease, UndecodableError, Vacancy
from yolo_data.pixels.caches import Caches
from yolo_data.plan import EpochShare, PlannedBatches, Planner, Recipe, Samples, labels_for
from yolo_data.render import Renderer, scene_for


class Delivery(NamedTuple):
    """A batch, and what the caller should be told about it."""

    batch: Batch
    boxes_cut: int
    failures: dict[int, str]  # Why each image that could not be decoded was left out.
    mark: Any = None  # The lane's token for the moment at which the batch is complete.


class Prepared(NamedTuple):
    deliveries: list[Delivery]  # Whole but for their pixels.
    drawings: list[Callable[[], None]]


@dataclass(frozen=True, eq=False)
class Stages:
    index: Index
    planner: Planner
    share: EpochShare
    decoder: HostDecoder
    gpu_decoder: GpuDecoder | None
    caches: Caches
    renderer: Renderer
    lane: Lane
    clock: StageClock = field(default_factory=StageClock)

    @property
    def recipe(self) -> Recipe:
        return self.planner.recipe

    @property
    def batches_per_job(self) -> int:
        # With nothing left to decode, the fixed cost of a job is all that limits a GPU.
        factor = 4 if self.caches.resident.count == len(self.index) else 1
        return max(factor * self.renderer.samples_per_job // self.share.batch_size, 1)

    @property
    def run(self) -> dict[str, Any]:
        """Name all that decides the samples. Rank, threads and device do not."""
        run = {
            "dataset": f"{len(self.index)} images, {self.index.fingerprint}",
            "seed": self.planner.seed,
            "batch_size": self.share.batch_size,
            "world_size": self.share.world_size,
            **self.recipe.described(),
        }
        if self.planner.weights is not None:
            run["image_weights"] = self.planner.weights_digest
        return run

    def plan(self, epoch: int, step: int, stop: int | None = None) -> Iterator[PlannedBatches]:
        return self.planner.batches(self.share, epoch, step, self.batches_per_job, stop)

    def decodes_on_gpu(self, image_id: int) -> bool:
        store = self.caches.store
        is_stored = store is not None and image_id < store.count  # A store is filled on the host.
        return self.gpu_decoder is not None and not is_stored and self.gpu_decoder.suits(image_id)

    def decode(self, vacancy: Vacancy) -> str | None:
        """Fill a place from the host, or return the reason why its file cannot be decoded."""
        try:
            with self.lane.writing(vacancy.memory) as array:
                self._fetch(vacancy.image_id, array)
        except UndecodableError as error:
            return str(error)
        except Exception as error:
            path = self.index.path(vacancy.image_id)
            raise DataError(f"Decoding {path} failed: {error!r}") from error
        return None

    def decode_group(self, decoder: GpuDecoder, group: Sequence[Vacancy]) -> set[int]:
        """Fill places on the GPU. Return the positions in `group` of those that were filled."""
        with self.clock.running("read"):
            files = decoder.read(group)
        with self.clock.running("decode"):
            return decoder.decode(group, files)

    def prepare(self, samples: Samples, lease: Lease, failures: dict[int, str]) -> Prepared:
        """Make labels and tables, now that it is known which images decoded."""
        with self.clock.running("plan"):
            image_ids, batch_size = samples.image_ids, self.share.batch_size
            indices = image_ids[:, 0].copy()
            sizes = self.index.image_wh[indices] * (indices >= 0)[:, None]
            if failures:
                samples = samples.without(np.isin(image_ids, list(failures)))
            labels = labels_for(samples, self.index, self.recipe)
            scene = scene_for(samples, self.decoder.stored_wh[image_ids], lease.addresses)
            tensors = [self.lane.upload(array) for array in (labels.rows, sizes, indices)]

            batch_class = TrainBatch if self.recipe.is_training else Batch
            deliveries = []
            for start in range(0, len(samples), batch_size):
                rows = slice(start, start + batch_size)
                batch = batch_class(self.renderer.new_images(), *(part[rows] for part in tensors))
                own = {image: why for image, why in failures.items() if image in image_ids[rows]}
                deliveries.append(Delivery(batch, int(labels.cut[rows].sum()), own))
            images = [delivery.batch.images for delivery in deliveries]
            return Prepared(deliveries, self.renderer.drawings(scene, images))

    def draw(self, drawing: Callable[[], None]) -> None:
        with self.clock.running("render"):
            drawing()

    def free_memory(self) -> None:
        self.caches.free_memory()
        self.renderer.free_memory()
        if self.gpu_decoder:
            self.gpu_decoder.close()

    def _fetch(self, image_id: int, out: np.ndarray) -> None:
        store = self.caches.store
        with self.clock.running("read"):
            if store and store.load(image_id, out):
                return
            data = self.decoder.read(image_id)
        with self.clock.running("decode"):
            self.decoder.decode(image_id, data, out)
            if store:
                store.save(image_id, out)
