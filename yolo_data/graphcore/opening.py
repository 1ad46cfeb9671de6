"""Opening data as Graphcore's Dataset does: a split, or the one image of `test_inference`."""

from __future__ import annotations

import os
import tempfile
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.reading import index_of_images
from yolo_data.reading.formats.table import DEFAULT_FORMAT
from yolo_data.reading.opening import open_for_mode
from yolo_data.reading.value_range import with_value_range
from yolo_data.storage.archives.download import download
from yolo_data.storage.paths import is_http, public_part
from yolo_data.storage.retries import Retrier
from yolo_data.synthetic import synthetic_jpeg


def open_as_graphcore_does(root: Any, settings: Settings, is_training: bool) -> Index:
    """Open a split. If the list file that Graphcore's app would read exists, use that one."""
    dataset, data = settings.dataset, root
    key = "train.file" if is_training or dataset.val_fraction else "test.file"
    if isinstance(root, (str, os.PathLike)) and DEFAULT_FORMAT.satisfies(dataset.format):
        name = attrgetter(key)(dataset)
        for folder in (f"{root}{dataset.name}", f"{root}/{dataset.name}"):
            if os.path.isfile(f"{folder}/{name}"):
                # A list that was given is found from its folder, and so is the other split's.
                data = folder if dataset.given(key) else f"{folder}/{name}"
                break
    index = open_for_mode(data, settings, is_training)
    if is_training and index.shares:
        raise DataError(
            "Dataset cannot follow the weights of a mix, since its sampler chooses the images. Use "
            "Loader, or mix without weights."
        )
    if not index.has_names:  # Then the scan had no count of classes to check against.
        _check_classes(index, settings.model.n_classes)
    return index


def _check_classes(index: Index, class_count: int) -> None:
    bad_rows = np.flatnonzero(index.box_rows[:, 0] >= class_count)
    if len(bad_rows):
        row = bad_rows[0]
        image_id = int(index.images_of(row))
        raise DataError(
            f"The labels of {index.path(image_id)} have class {index.box_rows[row, 0]:.0f}, which "
            f"is outside 0..{class_count - 1}. Correct the label, or raise model.n_classes."
        )


class LoneImageDecoder(HostDecoder):
    """Decodes the image of `test_inference` from memory, anew for each sample."""

    def __init__(self, settings: Settings) -> None:
        source = settings.dataset.test.image
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "image")
            if is_http(source):
                download(source, file, Retrier(settings.dataset.storage_timeout))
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
