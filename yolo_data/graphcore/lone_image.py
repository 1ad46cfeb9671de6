"""The one image that the mode `test_inference` repeats."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.pixels import DecodedForm, HostDecoder
from yolo_data.reading import index_of_images
from yolo_data.reading.value_range import with_value_range
from yolo_data.storage.archives.download import download
from yolo_data.storage.paths import is_http, public_part
from yolo_data.storage.synthetic import synthetic_jpeg


class LoneImageDecoder(HostDecoder):
    """Keeps its file in memory, and decodes it anew for each sample as a real dataset would."""

    def __init__(self, settings: Settings) -> None:
        source = settings.dataset.test.image
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "image")
            if is_http(source):
                download(source, file)
            elif source:
                file = Path(source).expanduser()
            else:
                file.write_bytes(synthetic_jpeg())
            index = index_of_images([str(file)])
            if not len(index):
                reason = index.notes[0].kind.reason
                raise DataError(f"Cannot use dataset.test.image, {public_part(source)}: {reason}.")
            self._data = file.read_bytes()
            self.settings = with_value_range(settings, index, index, is_training=False)
        # Graphcore gives the image one label of ones.
        labelled = replace(index, box_rows=np.ones((1, 5), np.float32), box_offsets=np.arange(2))
        super().__init__(labelled, DecodedForm.of(self.settings, is_training=False))

    def read(self, image_id: int) -> bytes:
        return self._data
