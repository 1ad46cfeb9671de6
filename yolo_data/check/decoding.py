"""The decoder that a check looks at images with."""

from __future__ import annotations

from yolo_data.index import Index
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.storage.retries import DEFAULT_SECONDS

_SMALL_DATASET_PIXELS = 100_000_000


def decoder_for(index: Index, form: DecodedForm, seconds: float = DEFAULT_SECONDS) -> HostDecoder:
    """A small dataset's images keep their own size, which spares compiling the shrinking kernel."""
    if index.image_wh.prod(axis=1).sum() < _SMALL_DATASET_PIXELS:
        side = int(index.image_wh.max(initial=1))
        form = form._replace(size=OutputSize(side, side))
    return HostDecoder(index, form, seconds)
