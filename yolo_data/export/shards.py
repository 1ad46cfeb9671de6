"""Packing splits into tar shards, with an index of each."""

from __future__ import annotations

import io
import os
import tarfile
from dataclasses import replace
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import cv2
import numpy as np
import simplejpeg

from yolo_data.errors import DataError
from yolo_data.export.coco import CocoFiles
from yolo_data.export.contents import ExportedSplit
from yolo_data.export.yolo import YoloRows, task_of_shapes, write_data_yaml
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.imaging.jpegs import JPEG_START
from yolo_data.imaging.tiffs import Layout
from yolo_data.index import marks_of
from yolo_data.index.image_bytes import content_key
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.reading.formats import packs
from yolo_data.support.parallel import map_with_progress

SHARD_BYTES = 256_000_000
_QUALITY = 95
_RGB = (3, Layout.PICTURE, False)  # The `bands` of an image that has been shrunk.


class _Image(NamedTuple):
    name: str
    content: bytes
    wh: Sequence[int]
    orientation: int


class _Packed(NamedTuple):
    shards: list[Path]
    member_names: list[str]
    image_wh: np.ndarray  # (N, 2) int64, after any shrinking


def write_shards(
    splits: Sequence[ExportedSplit],
    folder: Path,
    max_side: int | None,
    named_task: str,
    boxes_only: bool,
) -> None:
    """Write the tar files, and beside them the files from which we read all labels.

    The YOLO rows inside the tar files are only for other programs.
    """
    task = named_task or task_of_shapes([split.index for split in splits])
    write_data_yaml(splits, folder, {}, task, with_skeleton=True)
    from_coco = [split for split in splits if any(part.coco_ids for part in split.index.parts)]
    coco_files = CocoFiles(from_coco, boxes_only) if from_coco else None
    shards, stems_with_coco = {}, []
    for split in splits:
        stem = split.name or packs.WHOLE_STEM
        rows = YoloRows(split.index, task, bool(named_task))
        packed = _write_split(split, rows, stem, folder, max_side)
        shards[stem] = packed.shards
        if coco_files and split.name in coco_files.image_ids:
            file = folder / packs.coco_name(stem)
            coco_files.write(replace(split, file_names=packed.member_names), file, packed.image_wh)
            ids = coco_files.category_ids[split.name], coco_files.image_ids[split.name]
            packs.write_ids(folder, stem, *ids)
            stems_with_coco.append(stem)
    if coco_files:
        coco_files.say_which_keys_are_left_out()
    packs.write_manifest(folder, shards, stems_with_coco)


def _write_split(
    split: ExportedSplit, labels: YoloRows, stem: str, folder: Path, max_side: int | None
) -> _Packed:
    index, names = split.index, []
    shards: list[Path] = []
    rows: list[tuple[int, ...]] = []
    images = enumerate(_prepared_images(split, max_side))
    while len(rows) < len(index):
        shards.append(folder / f"{stem}-{len(shards):06}.tar")
        with tarfile.open(shards[-1], "w", format=tarfile.PAX_FORMAT) as tar:
            for image_id, (name, content, wh, orientation) in images:
                span = (len(shards) - 1, _add_member(tar, name, content), len(content))
                _add_member(tar, f"{name.rpartition('.')[0]}.txt", labels.text(image_id).encode())
                names.append(name)
                rows.append((*wh, orientation, content_key(len(content), content), *span))
                if tar.offset >= SHARD_BYTES:
                    break
    table = np.array(rows, np.int64)
    joined_names = b"".join(os.fsencode(name) + b"\0" for name in names)
    arrays = {
        "member_names": np.frombuffer(joined_names, np.uint8),
        "image_wh": table[:, :2],
        "orientations": table[:, 2],
        "bands": np.where((table[:, :2] == index.image_wh).all(1)[:, None], index.bands, _RGB),
        "content_keys": table[:, 3],
        "spans": table[:, 4:],
        "box_counts": np.diff(index.box_offsets),
        "box_rows": index.box_rows,
    }
    packs.write_index(folder, stem, arrays)
    marks = marks_of(index)
    if any(map(len, marks)):
        packs.write_marks(folder, stem, marks)
    if index.geometry:
        packs.write_shapes(folder, stem, index.geometry)
    return _Packed(shards, names, table[:, :2])


def _add_member(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Add a file to a tar, and return the offset of its bytes."""
    info = tarfile.TarInfo(name)
    info.size = len(content)
    tar.addfile(info, io.BytesIO(content))
    padding = -info.size % tarfile.BLOCKSIZE
    return tar.offset - padding - info.size


def _prepared_images(split: ExportedSplit, max_side: int | None) -> Iterator[_Image]:
    """Yield each image's file as it is, or shrunk to `max_side` and encoded again."""
    index = split.index
    side = max_side or int(index.image_wh.max())
    decoder = HostDecoder(index, DecodedForm(OutputSize(side, side), channels=3))
    is_plain = (index.bands[:, 1:] == _RGB[1:]).all(axis=1)
    wants_rgb = np.array([part.stated_channels in (0, 1, 3) for part in index.parts])
    is_plain &= wants_rgb[index.part_ids]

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
        if content.startswith(JPEG_START):
            suffix, content = ".jpg", simplejpeg.encode_jpeg(pixels, _QUALITY, "BGR", "420")
        else:
            suffix, content = ".png", bytes(cv2.imencode(".png", pixels)[1])
        height, width, _ = pixels.shape
        return _Image(name.rpartition(".")[0] + suffix, content, (width, height), orientation=1)

    return map_with_progress(prepared, range(len(index)), "Packing")
