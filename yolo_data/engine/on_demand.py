"""Making one sample at a time, in any order, on the caller's thread."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from yolo_data.batch.spec import BatchSpec
from yolo_data.config import DatasetSettings
from yolo_data.devices.backends import HostBackend
from yolo_data.engine.builder import BatchBuilder, Delivery
from yolo_data.engine.hook import Hook
from yolo_data.errors import DataError, DataWarning, warn
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.pixels.caches import Caches, open_caches
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.pool import READ_PAST_END, MemoryCache
from yolo_data.pixels.ram_cache import sharing_scope
from yolo_data.plan import Recipe
from yolo_data.plan.augment import SourceBoxes, plan_samples
from yolo_data.plan.random_streams import RandomStreams, Stream
from yolo_data.plan.samples import NO_IMAGE, Samples
from yolo_data.render import CpuRenderer


class OnDemand:
    """Makes single samples with no thread or lock, and so survives pickling and forking.

    Samples come in no known order, so they share a decoded image only through a `cache`.
    """

    def __init__(
        self,
        decoder: HostDecoder,
        recipe: Recipe,
        spec: BatchSpec,
        hook: Hook | None = None,
        cache: WorkerCache | None = None,
    ) -> None:
        self._decoder, self._index, self._recipe = decoder, decoder.index, recipe
        self._cache = cache
        renderer = CpuRenderer(spec)
        renderer.compile_for(recipe)
        self._builder = BatchBuilder(decoder, recipe, renderer, HostBackend(), hook)

    def sample(self, image_id: int, streams: RandomStreams) -> Delivery:
        """Return a batch of one. Partners are uniform over the dataset, with replacement."""
        image_ids = np.full((1, self._recipe.images_per_sample), image_id, np.int64)
        if partner_count := self._recipe.images_per_sample - 1:
            image_ids[0, 1:] = streams.uniform(Stream.PARTNERS, partner_count) * len(self._index)
        boxes = SourceBoxes(self._index.box_rows, self._index.box_offsets)
        return self.render(
            plan_samples(image_ids, self._index.image_wh, boxes, self._recipe, streams)
        )

    def render(self, samples: Samples) -> Delivery:
        """Return one planned sample as a batch of one."""
        in_view = samples.image_ids
        if self._recipe.augmentation:
            in_view = samples.without(samples.is_out_of_view(self._recipe.size)).image_ids
        pixels, failures = {}, {}
        for image_id in set(in_view.ravel().tolist()) - {NO_IMAGE}:
            try:
                pixels[image_id] = self._pixels_of(image_id)
            except UndecodableError as error:
                failures[image_id] = str(error)
        addresses = [[pixels[i].ctypes.data if i in pixels else 0 for i in in_view[0]]]
        prepared = self._builder.prepare(samples, np.array(addresses), failures)
        for call in prepared.render_calls:
            call()
        (delivery,) = prepared.finished()
        return delivery

    def _pixels_of(self, image_id: int) -> np.ndarray:
        """Return a decoded image as flat bytes, past whose end a renderer may safely read."""
        cache = None
        if self._cache:
            resident, store = self._cache.caches.resident, self._cache.caches.store
            if resident.holds(image_id):
                return resident.view_of(image_id)
            cache = store or resident
        byte_count = self._decoder.stored_bytes[image_id]
        image = np.empty(byte_count + READ_PAST_END, np.uint8)[:byte_count]
        if cache and cache.load(image_id, image):
            return image
        self._decoder.decode(image_id, self._decoder.read(image_id), image)
        if cache:
            cache.save(image_id, image)
        return image


class WorkerCache:
    """The pixel cache of a Dataset, which all the workers of a DataLoader fill and read.

    Open it before the workers start, so that it outlives those of each epoch. A forked worker
    inherits the open cache. One that gets a pickled copy joins the cache at its first use.
    """

    def __init__(self, dataset: DatasetSettings, is_training: bool, decoder: HostDecoder) -> None:
        self._dataset, self._is_training, self._decoder = dataset, is_training, decoder
        self._scope = sharing_scope(decoder.index)
        self._caches: Caches | None = self._open()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_caches": None}

    @property
    def caches(self) -> Caches:
        if self._caches is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DataWarning)  # The original has given them.
                self._caches = self._open()
        return self._caches

    def _open(self) -> Caches:
        empty = MemoryCache(self._decoder.stored_bytes, 0, HostBackend())
        try:
            caches = open_caches(
                self._dataset, self._is_training, self._decoder, HostBackend(), scope=self._scope
            )
        except DataError as error:
            warn(f"Dataset caches no images. {error}")
            return Caches(empty)
        if caches.resident.is_shared or not caches.resident.count:
            return caches
        # Each worker would fill a separate copy, which no budget has counted.
        reason = "workers cannot share memory on this system"
        if caches.choice:
            return Caches(empty, choice=f"The decoded images are not cached, since {reason}.")
        warn(f"Dataset keeps no images in RAM, since {reason}. Set cache_data to disk.")
        return Caches(empty)
