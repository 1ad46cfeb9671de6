"""A digest of a dataset's image files that every true copy shares, wherever it lies."""

from __future__ import annotations

import hashlib

import numpy as np

from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.storage import files
from yolo_data.storage.containers import RowGroup
from yolo_data.storage.files import watching
from yolo_data.support.fingerprint import evenly_spaced, fingerprint_of
from yolo_data.support.parallel import map_with_progress

_PROBED_IMAGES = 64
_PROBED_BYTES = 2**19  # Of each, from its middle.


def digest_of_files(index: Index, storage_timeout: float) -> str:
    """Cover the length and the start of every file, which the scan has read, and more of a few.

    The few tell apart uncompressed images whose first rows agree, and records never read.
    """
    index = index.whole
    images = ImageBytes(index)

    def probe(image_id: int) -> bytes:
        container = images.container_of(image_id)
        if isinstance(container, RowGroup):  # One image would cost its whole group.
            return b""
        try:
            if container is None:
                start = _start_of_probe(index.spans.item(image_id, 2))
                content = files.read(index.path(image_id), start, _PROBED_BYTES)
            else:
                content = images.read(image_id)
                content = content[_start_of_probe(len(content)) :][:_PROBED_BYTES]
        except OSError:  # It is reported when a batch needs it.
            return b""
        return hashlib.sha256(content).digest()

    with watching(storage_timeout):
        probed = evenly_spaced(range(len(index)), _PROBED_IMAGES)
        probes = b"".join(map_with_progress(probe, probed, "Comparing"))
    return fingerprint_of(index.content_keys, np.frombuffer(probes, np.uint8))


def _start_of_probe(length: int) -> int:
    return max(length - _PROBED_BYTES, 0) // 2
