"""The checks that read whole image files."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from yolo_data.check.decoding import decoder_for
from yolo_data.config import Settings
from yolo_data.index import Index
from yolo_data.index.contrast import some_values, usual_range
from yolo_data.index.notes import Kind, Note
from yolo_data.index.raw_pixels import raw_pixels
from yolo_data.pixels import DecodedForm, HostDecoder, UndecodableError
from yolo_data.pixels.every_image import decode_each
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.probing import evenly_spaced

_MEASURED_IMAGES = 256


def undecodable_images(index: Index, settings: Settings) -> list[Note]:
    """An image whose bands do not fit has a note already."""
    unfit = {note.path for note in index.notes if note.kind is Kind.BAND_COUNT}
    decoder = _test_decoder(index, settings)
    failures = decode_each(decoder, "Decoding", lambda image: index.path(image) not in unfit)
    return [Note(Kind.UNDECODABLE_IMAGE, index.path(image), detail=why) for image, why in failures]


def suggested_range(index: Index, settings: Settings) -> tuple[float, float] | None:
    """Return the range that holds nearly all the values of the deep images, if there are any."""
    decoder = _test_decoder(index, settings)

    def values_of(image_id: int) -> np.ndarray:
        with suppress(UndecodableError):
            if (pixels := raw_pixels(decoder.read(image_id))) is not None:
                return some_values(pixels)
        return np.empty(0)

    deep = evenly_spaced(np.flatnonzero(index.bands[:, 2]).tolist(), _MEASURED_IMAGES)
    values = np.concatenate([[], *map_with_progress(values_of, deep, "Measuring")])
    low, high = usual_range(values) if len(values) else (0, 0)
    return (low, high) if low < high else None


def _test_decoder(index: Index, settings: Settings) -> HostDecoder:
    form = DecodedForm.of(settings, is_training=False)
    return decoder_for(index, form, settings.dataset.storage_timeout)
