"""Decoding many images of an index outside a loader, to find the files that fail."""

from __future__ import annotations

from typing import Callable, Iterator

import numpy as np

from yolo_data.imaging.decoding import UndecodableError
from yolo_data.index import Tiling
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.support.parallel import map_with_progress

TOLERATED_FILES = 10
LARGE_SHARE = 0.25  # No dataset may lose more, however few files that is.
_INTACT_FILES_PER_FAILURE = 8  # With more than these, failures are rare and the survey ends.


def decode_each(
    decoder: HostDecoder,
    title: str,
    is_needed: Callable[[int], bool] = lambda image_id: True,
    use: Callable[[int, np.ndarray], None] = lambda image_id, stored: None,
) -> Iterator[tuple[int, str]]:
    """Pass each image's flat bytes to `use`. Yield an id and a reason for each file that fails."""
    tiling = Tiling.of(decoder.index)

    def attempt(parent: int) -> tuple[int, str] | None:
        tiles = [tile for tile in tiling.tiles_of(parent).tolist() if is_needed(tile)]
        if not tiles:
            return None
        try:
            data = decoder.read(tiles[0])
            whole = decoder.decode_full_size(tiles[0], data) if decoder.is_cut[tiles[0]] else None
            for tile in tiles:
                stored = np.empty(decoder.stored_bytes[tile], np.uint8)
                if whole:
                    decoder.write_stored(tile, decoder.tile_of(whole, tile), stored)
                else:
                    decoder.decode(tile, data, stored)
                use(tile, stored)
        except UndecodableError as error:
            return tiles[0], str(error)
        return None

    return filter(None, map_with_progress(attempt, range(len(tiling.whole)), title))


def widespread_failures(decoder: HostDecoder) -> dict[int, str]:
    """Try files at random. Return the reason for each that fails, but only if too many do.

    A worker of a DataLoader, or one rank of a job, sees only a part of the dataset. It may never
    count enough failures by itself, so it calls this after its first one.
    """
    tiling = Tiling.of(decoder.index)
    file_count = len(tiling.whole)
    tolerated = min(TOLERATED_FILES, LARGE_SHARE * file_count)
    most_tried = min(file_count, (TOLERATED_FILES + 1) * (_INTACT_FILES_PER_FAILURE + 1))
    failures, intact_count = {}, 0
    for parent in np.random.default_rng(0).choice(file_count, most_tried, replace=False).tolist():
        tiles = tiling.tiles_of(parent)
        if not len(tiles):  # All of them were empty, and are left out.
            continue
        image_id = int(tiles[0])
        try:
            stored = np.empty(decoder.stored_bytes[image_id], np.uint8)
            decoder.decode(image_id, decoder.read(image_id), stored)
            intact_count += 1
        except UndecodableError as error:
            failures[image_id] = str(error)
        if len(failures) > tolerated:
            return failures
        if intact_count >= _INTACT_FILES_PER_FAILURE * (len(failures) + 1):
            break
    return {}
