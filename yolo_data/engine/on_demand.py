"""Making one sample at a time, in any order, on the caller's own thread."""

from __future__ import annotations

import numpy as np
import torch

from yolo_data.batch import Batch
from yolo_data.engine.stages import Delivery
from yolo_data.pixels import HostDecoder, UndecodableError
from yolo_data.pixels.memory_cache import READ_PAST_END
from yolo_data.plan import Recipe, Samples, labels_for
from yolo_data.plan.augment import plan_samples
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.samples import NO_IMAGE
from yolo_data.render import CpuRenderer, ImageFormat, scene_for


class OnDemand:
    """It has no thread, lock or open file, so it survives pickling and forking.

    With no order to go by, it cannot share a decoded image between samples as the Loader does.
    """

    def __init__(self, decoder: HostDecoder, recipe: Recipe, dtype: torch.dtype) -> None:
        self._decoder, self._index, self._recipe = decoder, decoder.index, recipe
        width, height = recipe.size
        self._renderer = CpuRenderer(ImageFormat(1, decoder.channels, height, width, dtype))
        # Compile now, and not once in each forked worker.
        labels_for(Samples.fillers(1, recipe), self._index, recipe)

    def sample(self, image_id: int, draws: Draws) -> Delivery:
        """Return a batch of one. Partners are uniform over the dataset, with replacement."""
        partners = draws.uniform(Stream.PARTNERS, self._recipe.tile_count - 1) * len(self._index)
        image_ids = np.array([[image_id, *partners]], np.int64)
        samples = plan_samples(image_ids, self._index.image_wh, self._recipe, draws)
        samples = samples.without(samples.is_out_of_view(self._recipe.size))  # Spare the decodes.
        pixels, failures = self._decoded(samples.image_ids)
        samples = samples.without(np.isin(image_ids, list(failures)))
        labels = labels_for(samples, self._index, self._recipe)

        addresses = [pixels[i].ctypes.data if i in pixels else 0 for i in samples.image_ids[0]]
        scene = scene_for(samples, self._decoder.stored_wh[image_ids], np.array([addresses]))
        images = self._renderer.new_images()
        for drawing in self._renderer.drawings(scene, [images]):
            drawing()
        rest = (labels.rows, self._index.image_wh[[image_id]], image_ids[:, 0])
        return Delivery(Batch(images, *map(torch.from_numpy, rest)), labels.cut.item(), failures)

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
