"""The work that makes batches, in pieces that any thread may run."""

from __future__ import annotations

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Callable, Iterator

import numpy as np
import torch

from yolo_data.devices.backends import Backend
from yolo_data.devices.choice import Fallback
from yolo_data.devices.trials import Agreement
from yolo_data.engine.builder import BatchBuilder, Prepared
from yolo_data.errors import DataError
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.index import Index
from yolo_data.order.share import EpochShare
from yolo_data.pixels.caches import Caches
from yolo_data.pixels.decoder import FullSize, HostDecoder
from yolo_data.pixels.file_reader import FileReader
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.pixels.nvidia_codec import Staging
from yolo_data.pixels.pool import EmptySlots, ImagePool, Lease
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan import Planner, Recipe, Samples
from yolo_data.redaction import redacted_cause
from yolo_data.support.imports import MissingExtraError


class StageClock:
    """The time in each stage. It is elapsed time, so that waiting for a drive or a GPU shows."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(["plan", "read", "decode", "render"], 0.0)
        self.decoded = {"host": 0, "gpu": 0}  # How many images each has decoded.

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        self.seconds[stage] += elapsed  # No lock: a fork could copy it held. A race costs little.

    @property
    def gpu_decoded_share(self) -> float:
        return self.decoded["gpu"] / max(sum(self.decoded.values()), 1)


@dataclass(frozen=True, eq=False)
class Stages:
    """The parts that make one loader's batches. A Schedule decides when each method is called."""

    index: Index
    planner: Planner
    share: EpochShare
    reader: FileReader
    decoder: HostDecoder
    gpu_decoder: GpuDecoder | None
    caches: Caches
    builder: BatchBuilder
    pool_backend: Backend  # Of the decoded images. It is the host if the CPU renders for a GPU.
    allocate_pool: Callable[[int], torch.Tensor]  # Gives that many bytes in the pool's backend.
    render_fallback: Fallback | None  # Why the CPU renders for a GPU.
    decode_fallback: Fallback | None  # Why the host decodes for a pool on a GPU.
    trials: tuple[Agreement, ...]  # How a GPU's pixels compared with the CPU's at the start.
    storage_timeout: float
    clock: StageClock = field(default_factory=StageClock)

    @property
    def recipe(self) -> Recipe:
        return self.planner.recipe

    @property
    def backend(self) -> Backend:
        """Where the batches lie."""
        return self.builder.backend

    @property
    def pools_on_gpu(self) -> bool:
        return self.pool_backend.device.type != "cpu"

    @property
    def is_all_cached(self) -> bool:
        """Whether the cache that the renderer reads directly can hold every image."""
        return self.caches.resident.count == len(self.index)

    @property
    def batches_per_job(self) -> int:
        renderer = self.builder.renderer
        factor = renderer.cached_job_factor if self.is_all_cached else 1
        return max(factor * renderer.samples_per_job // self.share.batch_size, 1)

    def is_cached(self, image_id: int) -> bool:
        """Say whether an image's file need not be read."""
        resident, store, tiling = self.caches.resident, self.caches.store, self.index.tiling
        tiles = tiling.tiles_of(tiling.parents[image_id]).tolist() if tiling else [image_id]
        return all(resident.holds(tile) or (store and store.holds(tile)) for tile in tiles)

    def decodes_on_gpu(self, image_ids: np.ndarray) -> np.ndarray:
        if self.gpu_decoder is None:
            return np.zeros(len(image_ids), bool)
        stored = self.caches.store.count if self.caches.store else 0  # The host fills a store.
        return np.asarray(self.gpu_decoder.suits[image_ids] & (image_ids >= stored))

    def decode_on_host(
        self, pool: ImagePool, reads: ReadAhead, group: EmptySlots
    ) -> dict[int, str]:
        """Decode images into their slots. Return the reason for each one that fails."""
        pairs = list(zip(group.image_ids.tolist(), group.slots.tolist()))
        with self.clock.timing("read"):
            wanted = [pair for pair in pairs if not self._load_from_store(*pair, pool)]
            image_ids = np.array([image_id for image_id, _ in wanted], np.int64)
            files, failures = reads.read(image_ids, self.reader)
        with self.clock.timing("decode"):
            for (image_id, slot), data in zip(wanted, files.each()):
                with self._noting_failure(image_id, failures), pool.writing(image_id, slot) as out:
                    self.decoder.decode(image_id, data, out)
                    self._save_to_store(image_id, out)
        self.reader.recycle(files)
        self.clock.decoded["host"] += len(wanted) - len(failures)
        return failures

    def decode_tiles(
        self, reads: ReadAhead, tiles: np.ndarray, are_views: bool
    ) -> dict[int, FullSize | str]:
        """Return some tiles of one image, or for each the reason why it cannot be decoded.

        With `are_views`, the tiles are not copied, and so keep the whole image in memory.
        """
        assert self.index.tiling
        first = self.index.tiling.first_siblings(tiles[:1])
        with self.clock.timing("read"):
            files, failures = reads.read(first, self.reader)
        found: dict[int, FullSize | str] = {}
        with self.clock.timing("decode"), self._noting_failure(first.item(), failures):
            whole = self.decoder.decode_full_size(first.item(), files.each()[0])
            for tile in tiles.tolist():
                view = self.decoder.tile_of(whole, tile)
                found[tile] = view if are_views else view._replace(pixels=view.pixels.copy())
        self.reader.recycle(files)
        return found or dict.fromkeys(tiles.tolist(), failures[first.item()])

    def copy_tiles(
        self, pool: ImagePool, group: EmptySlots, tiles: list[FullSize | str]
    ) -> dict[int, str]:
        """Copy tiles into their slots. Return the reason for each one whose image has failed."""
        failures = {}
        with self.clock.timing("decode"):
            for image_id, slot, tile in zip(group.image_ids.tolist(), group.slots.tolist(), tiles):
                if isinstance(tile, str):
                    failures[image_id] = tile
                    continue
                with pool.writing(image_id, slot) as out:
                    self.decoder.write_stored(image_id, tile, out)
                    self._save_to_store(image_id, out)
        self.clock.decoded["host"] += len(tiles) - len(failures)
        return failures

    def decode_on_gpu(
        self,
        decoder: GpuDecoder,
        pool: ImagePool,
        reads: ReadAhead,
        group: EmptySlots,
        stagings: SimpleQueue[Staging],
    ) -> np.ndarray:
        """Decode images into their slots on the GPU. Return a mask of those that succeeded."""
        with self.clock.timing("read"):
            files, _ = reads.read(group.image_ids, decoder.reader)  # The host reports a failure.
        with self.clock.timing("decode"):
            is_filled = decoder.decode(
                group.image_ids, files, pool.addresses[group.slots], stagings
            )
        decoder.reader.recycle(files)
        self.clock.decoded["gpu"] += int(is_filled.sum())
        return is_filled

    def prepare(self, samples: Samples, lease: Lease, failures: dict[int, str]) -> Prepared:
        """Make the labels and the render calls, now that it is known which images decoded."""
        with self.clock.timing("plan"):
            return self.builder.prepare(samples, lease.addresses, failures)

    def render(self, call: Callable[[], None]) -> None:
        with self.clock.timing("render"):
            call()

    def free_memory(self) -> None:
        self.reader.free_memory()
        self.caches.free_memory()
        self.builder.renderer.free_memory()
        if self.gpu_decoder:
            self.gpu_decoder.close()

    def _load_from_store(self, image_id: int, slot: int, pool: ImagePool) -> bool:
        store = self.caches.store
        if store is None:
            return False
        if self.pools_on_gpu and not store.holds(image_id):
            return False  # Or an empty buffer would be uploaded.
        with pool.writing(image_id, slot) as out:
            return store.load(image_id, out)

    @contextmanager
    def _noting_failure(self, image_id: int, failures: dict[int, str]) -> Iterator[None]:
        try:
            yield
        except UndecodableError as error:
            failures.setdefault(image_id, str(error))
        except (DataError, MissingExtraError):
            raise
        except Exception as error:
            problem = f"Decoding {self.index.path(image_id)} failed: {error!r}"
            raise DataError(problem) from redacted_cause(error)

    def _save_to_store(self, image_id: int, out: np.ndarray) -> None:
        if self.caches.store:
            self.caches.store.save(image_id, out)
