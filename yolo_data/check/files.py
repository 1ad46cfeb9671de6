"""The checks that read whole image files."""

from __future__ import annotations

import hashlib
import os

import numpy as np

from yolo_data.batching.letterbox import OutputSize
from yolo_data.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.pixels import HostDecoder, UndecodableError
from yolo_data.support.progress import map_with_progress


def undecodable_images(index: Index, size: OutputSize, channels: int) -> list[Note]:
    decoder = HostDecoder(index, size, channels)

    def attempt(image_id: int) -> Note | None:
        try:
            out = np.empty(decoder.stored_bytes[image_id], np.uint8)
            decoder.decode(image_id, decoder.read(image_id), out)
        except UndecodableError as error:
            return Note(Kind.UNDECODABLE_IMAGE, index.path(image_id), detail=str(error))
        return None

    return list(filter(None, map_with_progress(attempt, range(len(index)), "Decoding")))


def shared_images(train: Index, val: Index) -> list[tuple[str, str]]:
    """Pair each validation image with a training image of the same bytes, if it has one."""
    shapes = [
        {
            index.path(i): (*index.image_wh[i].tolist(), _size(index.path(i)))
            for i in range(len(index))
        }
        for index in (train, val)
    ]
    common = set(shapes[0].values()) & set(shapes[1].values())  # Only these need to be read.
    trains, vals = ([path for path in split if split[path] in common] for split in shapes)
    paths = sorted({*trains, *vals})
    digests = dict(zip(paths, map_with_progress(_digest, paths, "Comparing")))
    train_by_digest = {digests[path]: path for path in reversed(trains)}
    return [
        (train_by_digest[digests[path]], path) for path in vals if digests[path] in train_by_digest
    ]


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else -1


def _digest(path: str) -> bytes | str:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).digest()
    except OSError:
        return path  # It then matches only itself.
