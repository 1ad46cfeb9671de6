"""The work that makes batches, in pieces that any thread may run."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import torch

from yolo_data.batch import Batch, TrainBatch
from yolo_data.devices.allocation import allocating
from yolo_data.devices.lanes import Lane
from yolo_data.devices.obstacles import Obstacle
from yolo_data.engine.clock import StageClock
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.order.share import EpochShare
from yolo_data.pixels import EmptySlots, GpuDecoder, HostDecoder, ImagePool, Lease, UndecodableError
from yolo_data.pixels.caches import Caches
from yolo_data.pixels.files import FileReader
from yolo_data.pixels.staging import Staging
from yolo_data.plan import PlannedBatches, Planner, Recipe, Samples, labels_for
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
    reader: FileReader
    decoder: HostDecoder
    gpu_decoder: GpuDecoder | None
    caches: Caches
    renderer: Renderer
    lane: Lane  # Of the batches.
    pool_lane: Lane  # Of the decoded images. It is another only where the CPU draws for a GPU.
    render_obstacle: Obstacle | None  # Why the CPU draws for a GPU.
    decode_obstacle: Obstacle | None  # Why the host decodes for a pool on a GPU.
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
            **copy.deepcopy(self.recipe.saved),
        }
        if self.planner.weights is not None:
            run["image_weights"] = self.planner.weights_digest
        return run

    def plan(self, epoch: int, step: int, stop: int | None = None) -> Iterator[PlannedBatches]:
        return self.planner.batches(self.share, epoch, step, self.batches_per_job, stop)

    def decodes_on_gpu(self, image_ids: np.ndarray) -> np.ndarray:
        if self.gpu_decoder is None:
            return np.zeros(len(image_ids), bool)
        stored = self.caches.store.count if self.caches.store else 0  # The host fills a store.
        return np.asarray(self.gpu_decoder.suits[image_ids] & (image_ids >= stored))

    def decode_on_host(self, pool: ImagePool, group: EmptySlots) -> dict[int, str]:
        """Fill places, and return the reason for each image whose file cannot be decoded."""
        pairs = list(zip(group.image_ids.tolist(), group.places.tolist()))
        with self.clock.running("read"):
            wanted = [(i, place) for i, place in pairs if not self._loaded(i, place, pool)]
            files = self.reader.read(np.array([image_id for image_id, _ in wanted], np.int64))
        failures = {}
        with self.clock.running("decode"):
            for (image_id, place), data in zip(wanted, files.each()):
                try:
                    with pool.writing(image_id, place) as out:
                        self._decode(image_id, data, out)
                except UndecodableError as error:
                    failures[image_id] = str(error)
                except Exception as error:
                    path = self.index.path(image_id)
                    raise DataError(f"Decoding {path} failed: {error!r}") from error
        self.reader.recycle(files)
        self.clock.decoded["host"] += len(wanted) - len(failures)
        return failures

    def decode_on_gpu(
        self,
        decoder: GpuDecoder,
        pool: ImagePool,
        group: EmptySlots,
        stagings: SimpleQueue[Staging],
    ) -> np.ndarray:
        """Fill places, and return a mask of those that were filled."""
        with self.clock.running("read"):
            files = decoder.reader.read(group.image_ids)
        with self.clock.running("decode"):
            is_filled = decoder.decode(
                group.image_ids, files, pool.addresses[group.places], stagings
            )
        decoder.reader.recycle(files)
        self.clock.decoded["gpu"] += int(is_filled.sum())
        return is_filled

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
            is_lone = len(samples) == batch_size

            batch_class = TrainBatch if self.recipe.is_training else Batch
            deliveries = []
            for start in range(0, len(samples), batch_size):
                rows = slice(start, start + batch_size)
                own_tensors = tensors if is_lone else [tensor[rows] for tensor in tensors]
                batch = batch_class(self._new_images(), *own_tensors)
                own = {image: why for image, why in failures.items() if image in image_ids[rows]}
                deliveries.append(Delivery(batch, int(labels.cut[rows].sum()), own))
            images = [delivery.batch.images for delivery in deliveries]
            return Prepared(deliveries, self.renderer.drawings(scene, images))

    def draw(self, drawing: Callable[[], None]) -> None:
        with self.clock.running("render"):
            drawing()

    def free_memory(self) -> None:
        self.reader.free_memory()
        self.caches.free_memory()
        self.renderer.free_memory()
        if self.gpu_decoder:
            self.gpu_decoder.close()

    def _new_images(self) -> torch.Tensor:
        batch_bytes = self.share.batch_size * self.renderer.image_format.sample_bytes
        remedy = "Lower the batch size, model.image_size or dataset.train.block_size."
        with allocating("another batch", batch_bytes, self.lane.device, remedy):
            return self.renderer.new_images()

    def _loaded(self, image_id: int, place: int, pool: ImagePool) -> bool:
        store = self.caches.store
        if store is None:
            return False
        with pool.writing(image_id, place) as out:
            return store.load(image_id, out)

    def _decode(self, image_id: int, data: np.ndarray, out: np.ndarray) -> None:
        # Python's own reading says why a file gave no bytes.
        self.decoder.decode(image_id, data if len(data) else self.decoder.read(image_id), out)
        if self.caches.store:
            self.caches.store.save(image_id, out)
