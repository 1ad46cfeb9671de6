"""Making one sample at a time, in any order, on the caller's own thread."""

from __future__ import annotations

import numpy as np

from yolo_data.batch.spec import BatchSpec
from yolo_data.devices.lanes import HostLane
from yolo_data.engine.builder import BatchBuilder, Delivery
from yolo_data.engine.hook import Hook
from yolo_data.pixels import HostDecoder, UndecodableError
from yolo_data.pixels.memory_cache import READ_PAST_END
from yolo_data.plan import Recipe
from yolo_data.plan.augment import plan_samples
from yolo_data.plan.cropping import SourceBoxes
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.samples import NO_IMAGE, Samples
from yolo_data.render import CpuRenderer


class OnDemand:
    """It has no thread, lock or open file, so it survives pickling and forking.

    With no order to go by, it cannot share a decoded image between samples as the Loader does.
    """

    def __init__(
        self, decoder: HostDecoder, recipe: Recipe, spec: BatchSpec, hook: Hook | None = None
    ) -> None:
        self._decoder, self._index, self._recipe = decoder, decoder.index, recipe
        renderer = CpuRenderer(spec)
        renderer.compile_for(recipe)
        self._builder = BatchBuilder(decoder, recipe, renderer, HostLane(), hook)

    def sample(self, image_id: int, draws: Draws) -> Delivery:
        """Return a batch of one. Partners are uniform over the dataset, with replacement."""
        partners = draws.uniform(Stream.PARTNERS, self._recipe.images_per_sample - 1) * len(
            self._index
        )
        image_ids = np.array([[image_id, *partners]], np.int64)
        boxes = SourceBoxes(self._index.box_rows, self._index.box_offsets)
        return self.made(plan_samples(image_ids, self._index.image_wh, boxes, self._recipe, draws))

    def made(self, samples: Samples) -> Delivery:
        """Draw one planned sample."""
        in_view = samples.without(samples.is_out_of_view(self._recipe.size)).image_ids
        pixels, failures = self._decoded(in_view)
        addresses = [[pixels[i].ctypes.data if i in pixels else 0 for i in in_view[0]]]
        prepared = self._builder.prepare(samples, np.array(addresses), failures)
        for drawing in prepared.drawings:
            drawing()
        (delivery,) = prepared.drawn()
        return delivery

    def _decoded(self, image_ids: np.ndarray) -> tuple[dict[int, np.ndarray], dict[int, str]]:
        pixels, failures = {}, {}
        for image_id in set(image_ids.ravel().tolist()) - {NO_IMAGE}:
            memory = np.empty(self._decoder.stored_bytes[image_id] + READ_PAST_END, np.uint8)
            try:
                data = self._decoder.read(image_id)
                self._decoder.decode(image_id, data, memory[:-READ_PAST_END])
                pixels[image_id] = memory
            except UndecodableError as error:
                failures[image_id] = str(error)
        return pixels, failures
