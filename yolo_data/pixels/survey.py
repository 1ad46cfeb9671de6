"""Finding out whether an image that has failed is one of many.

A worker of a DataLoader, or one rank of a job, sees only a part of the dataset. It may never count
enough failures by itself, so after its first one it tries some other files.
"""

from __future__ import annotations

import numpy as np

from yolo_data.index import Tiling
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.formats import UndecodableError

TOLERATED_FILES = 10
LARGE_SHARE = 0.25  # No dataset may lose more, however few files that is.
_SOUND_FILES_PER_FAILURE = 8  # With more than these, failures are rare and the survey ends.


def widespread_failures(decoder: HostDecoder) -> dict[int, str]:
    """Try files at random. Return the reason for each that fails, but only if too many do."""
    tiling = Tiling.of(decoder.index)
    file_count = len(tiling.whole)
    tolerated = min(TOLERATED_FILES, LARGE_SHARE * file_count)
    most_tried = min(file_count, (TOLERATED_FILES + 1) * (_SOUND_FILES_PER_FAILURE + 1))
    failures, sound_count = {}, 0
    for parent in np.random.default_rng(0).choice(file_count, most_tried, replace=False).tolist():
        tiles = tiling.tiles_of(parent)
        if not len(tiles):  # All of them were empty, and are left out.
            continue
        image_id = int(tiles[0])
        try:
            held = np.empty(decoder.stored_bytes[image_id], np.uint8)
            decoder.decode(image_id, decoder.read(image_id), held)
            sound_count += 1
        except UndecodableError as error:
            failures[image_id] = str(error)
        if len(failures) > tolerated:
            return failures
        if sound_count >= _SOUND_FILES_PER_FAILURE * (len(failures) + 1):
            break
    return {}
