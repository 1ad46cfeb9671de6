"""Packing splits into tar shards, with an index of each."""

from __future__ import annotations

import io
import os
import tarfile
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import cv2
import numpy as np
import simplejpeg

from yolo_data.batching.letterbox import OutputSize
from yolo_data.errors import DataError
from yolo_data.export.labels import ExportedSplit, write_yolo_manifest, yolo_rows
from yolo_data.index.flawed_jpegs import JPEG_START
from yolo_data.index.formats.containers import pack_files
from yolo_data.index.image_bytes import content_key
from yolo_data.index.tiffs import Layout
from yolo_data.pixels import DecodedForm, HostDecoder, UndecodableError
from yolo_data.support.parallel import map_with_progress

SHARD_BYTES = 256_000_000
_QUALITY = 95
_RGB = (3, Layout.PICTURE, False)  # The `bands` of an image that has been shrunk.


class _Image(NamedTuple):
    name: str
    content: bytes
    wh: Sequence[int]
    orientation: int


def write_shards(splits: Sequence[ExportedSplit], folder: Path, max_side: int | None) -> None:
    folder.mkdir(parents=True)
    stems = {split.name or pack_files.WHOLE_STEM: split for split in splits}
    pack_files.write_manifest(
        folder, {stem: _write_split(split, stem, folder, max_side) for stem, split in stems.items()}
    )
    write_yolo_manifest(splits, folder, {})


def _write_split(split: ExportedSplit, stem: str, folder: Path, max_side: int | None) -> list[Path]:
    index, names = split.index, []
    shards: list[Path] = []
    rows: list[tuple[int, ...]] = []
    images = enumerate(_images(split, max_side))
    while len(rows) < len(index):
        shards.append(folder / f"{stem}-{len(shards):06}.tar")
        with tarfile.open(shards[-1], "w", format=tarfile.PAX_FORMAT) as tar:
            for image_id, (name, content, wh, orientation) in images:
                span = (len(shards) - 1, _add(tar, name, content), len(content))
                _add(tar, f"{name.partition('.')[0]}.txt", yolo_rows(index, image_id).encode())
                names.append(os.fsencode(name) + b"\0")
                rows.append((*wh, orientation, content_key(len(content), content), *span))
                if tar.offset >= SHARD_BYTES:
                    break
    table = np.array(rows, np.int64)
    arrays = {
        "member_names": np.frombuffer(b"".join(names), np.uint8),
        "image_wh": table[:, :2],
        "orientations": table[:, 2],
        "bands": np.where((table[:, :2] == index.image_wh).all(1)[:, None], index.bands, _RGB),
        "content_keys": table[:, 3],
        "spans": table[:, 4:],
        "box_counts": np.diff(index.box_offsets),
        "box_rows": index.box_rows,
    }
    pack_files.write_index(folder, stem, arrays)
    if index.geometry:
        pack_files.write_shapes(folder, stem, index.geometry)
    return shards


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Return the offset of the member's bytes."""
    info = tarfile.TarInfo(name)
    info.size = len(content)
    tar.addfile(info, io.BytesIO(content))
    return tar.offset - info.size - -info.size % tarfile.BLOCKSIZE


def _images(split: ExportedSplit, max_side: int | None) -> Iterator[_Image]:
    index = split.index
    side = max_side or int(index.image_wh.max())
    decoder = HostDecoder(index, DecodedForm(OutputSize(side, side), channels=3))
    is_plain = (index.bands[:, 1:] == _RGB[1:]).all(axis=1)

    def prepared(image_id: int) -> _Image:
        name, wh = split.file_names[image_id], index.image_wh[image_id].tolist()
        try:
            content = decoder.read(image_id)
            if max(wh) <= side:
                return _Image(name, content, wh, index.orientations.item(image_id))
            if not is_plain[image_id]:
                raise UndecodableError("max_side would reduce it to three bands of 8 bits")
            pixels = decoder.decoded_bgr(image_id, content)
        except UndecodableError as error:
            raise DataError(f"Cannot export {index.path(image_id)}: {error}.") from None
        suffix, content = _encoded(pixels, is_lossy=content.startswith(JPEG_START))
        return _Image(name.partition(".")[0] + suffix, content, pixels.shape[1::-1], 1)

    return map_with_progress(prepared, range(len(index)), "Packing")


def _encoded(pixels: np.ndarray, is_lossy: bool) -> tuple[str, bytes]:
    if is_lossy:
        return ".jpg", simplejpeg.encode_jpeg(pixels, _QUALITY, "BGR", "420")
    return ".png", bytes(cv2.imencode(".png", pixels)[1])
