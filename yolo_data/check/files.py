"""The checks that read whole image files."""

from __future__ import annotations

import numpy as np

from yolo_data.config import Settings
from yolo_data.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.pixels import HostDecoder, UndecodableError
from yolo_data.support.progress import map_with_progress


def undecodable_images(index: Index, settings: Settings) -> list[Note]:
    model = settings.model
    decoder = HostDecoder(index, model.size, model.input_channels, settings.dataset.storage_timeout)

    def attempt(image_id: int) -> Note | None:
        try:
            out = np.empty(decoder.stored_bytes[image_id], np.uint8)
            decoder.decode(image_id, decoder.read(image_id), out)
        except UndecodableError as error:
            return Note(Kind.UNDECODABLE_IMAGE, index.path(image_id), detail=str(error))
        return None

    return list(filter(None, map_with_progress(attempt, range(len(index)), "Decoding")))
