"""The checks that read whole image files."""

from __future__ import annotations

from yolo_data.check.decoding import decoder_for
from yolo_data.config import Settings
from yolo_data.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.pixels.decoder import DecodedForm
from yolo_data.pixels.surveys import decode_each


def undecodable_images(index: Index, settings: Settings) -> list[Note]:
    """An image whose bands do not fit has a note already."""
    unfit = {note.path for note in index.notes if note.kind is Kind.BAND_COUNT}
    form = DecodedForm.of(settings, is_training=False)
    decoder = decoder_for(index, form, settings.dataset.storage_timeout)
    failures = decode_each(decoder, "Decoding", lambda image: index.path(image) not in unfit)
    return [Note(Kind.UNDECODABLE_IMAGE, index.path(image), detail=why) for image, why in failures]
