"""Decoding a whole index once, outside a loader."""

from __future__ import annotations

from typing import Callable, Iterator

import numpy as np

from yolo_data.index import Tiling
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.formats import UndecodableError
from yolo_data.support.parallel import map_with_progress


def decode_each(
    decoder: HostDecoder,
    title: str,
    is_needed: Callable[[int], bool] = lambda image_id: True,
    use: Callable[[int, np.ndarray], None] = lambda image_id, held: None,
) -> Iterator[tuple[int, str]]:
    """Pass each image's flat bytes to `use`. Yield an id and a reason for each file that fails."""
    tiling = Tiling.of(decoder.index)

    def attempt(parent: int) -> tuple[int, str] | None:
        if not (tiles := list(filter(is_needed, tiling.tiles_of(parent).tolist()))):
            return None
        try:
            data = decoder.read(tiles[0])
            whole = decoder.whole(tiles[0], data) if decoder.is_cut[tiles[0]] else None
            for tile in tiles:
                held = np.empty(decoder.stored_bytes[tile], np.uint8)
                if whole:
                    decoder.hold(tile, decoder.tile_of(whole, tile), held)
                else:
                    decoder.decode(tile, data, held)
                use(tile, held)
        except UndecodableError as error:
            return tiles[0], str(error)
        return None

    return filter(None, map_with_progress(attempt, range(len(tiling.whole)), title))
