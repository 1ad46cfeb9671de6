"""Making the new dataset's folder, which appears whole or not at all."""

from __future__ import annotations

import os
import tempfile
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Mapping

from yolo_data.errors import DataError, warn
from yolo_data.export.labels import WRITERS, ExportedSplit
from yolo_data.export.shapes import manifest_keys
from yolo_data.export.shards import write_shards
from yolo_data.index import WHOLE, Index
from yolo_data.index.choosing.classes import with_joined_classes
from yolo_data.index.identical import shared_images
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.layout.folders import is_image_name
from yolo_data.index.layout.splits import SPLITS
from yolo_data.storage.paths import dataset_holding, is_url, real_path
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.arguments import whole_number
from yolo_data.support.defaults import EXPORT_FORMATS
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import counted, quoted

_LEAST_SIDE = 32


def export(
    splits: Index | Mapping[str, Index],
    out: StrPath,
    format: str = "yolo",
    *,
    copy: bool = False,
    max_side: int | None = None,
) -> Path:
    """Write some splits, with their cleaned labels, into the new folder `out`, and return its path.

    Args:
        splits: Indexes under the names `"train"`, `"val"` and `"test"`, whose classes are joined
            by name. One Index alone makes a dataset without splits. An index that was opened for a
            `dataset.task` is written with its shapes.
        format: `"yolo"`, `"coco"`, or `"shards"` for tar shards with an index.
        copy: Copy the images, in place of making symbolic links to them. An image that is not a
            local file is always copied.
        max_side: For shards, shrink any image whose longer side has more pixels than this.
    """
    indexes = _with_same_names(_checked(splits))
    if not isinstance(format, str) or format not in EXPORT_FORMATS:
        raise DataError(f"format must be 'yolo', 'coco' or 'shards', not {quoted(format)}.")
    is_packed, max_side = format == "shards", checked_max_side(max_side, format)
    folder = new_folder(out, [part.root for index in indexes.values() for part in index.parts])
    _check_tasks(list(indexes.values()), format)
    if any(index.shares for index in indexes.values()):
        warn("The weights of a mix are not exported. Each image is written once.")
    for name in sorted(indexes.keys() - {"train"}) if "train" in indexes else ():
        if shared := shared_images(indexes["train"], indexes[name]):
            warn(f"Train and {name} share {counted(len(shared), 'image')}, such as {shared[0][1]}.")
    exported = [
        ExportedSplit(name, index, _file_names(index, is_packed)) for name, index in indexes.items()
    ]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
            partial = Path(scratch, "data")
            if is_packed:
                write_shards(exported, partial, max_side)
            else:
                for split in exported:
                    _place_images(split, partial / "images" / split.name, copy)
                WRITERS[format](exported, partial)
            partial.rename(folder)  # It fails if another program has filled `folder` meanwhile.
    except OSError as error:
        cause = f"{error.strerror} ({error.filename})" if error.filename else error
        raise DataError(f"Cannot export to {folder}: {cause}.") from None
    return folder


def checked_max_side(max_side: int | None, format: str) -> int | None:
    if max_side is not None and format != "shards":
        raise DataError("Only the format 'shards' can shrink images to a max_side.")
    return None if max_side is None else whole_number("max_side", max_side, _LEAST_SIDE)


def new_folder(out: StrPath, roots: list[str]) -> Path:
    """Refuse a place that holds anything, or lies in one of some datasets."""
    if not isinstance(out, (str, os.PathLike)) or not os.fspath(out):
        raise DataError(f"out must be the path of a new folder, not {quoted(out)}.")
    if is_url(os.fspath(out)):
        raise DataError("out must be a local folder. Export there, and then upload that folder.")
    folder = real_path(out)
    if root := dataset_holding(folder, roots):
        raise DataError(f"{folder} is inside the dataset {root}. Name a folder outside it.")
    if os.path.exists(folder) and (not folder.is_dir() or any(folder.glob("*"))):
        raise DataError(f"{folder} already exists, and is not an empty folder. Name a new one.")
    return folder


def _checked(splits: object) -> dict[str, Index]:
    indexes = {WHOLE: splits} if isinstance(splits, Index) else splits
    if (
        not isinstance(indexes, Mapping)
        or not all(isinstance(index, Index) for index in indexes.values())
        or not (indexes.keys() == {WHOLE} or set() < indexes.keys() <= set(SPLITS))
    ):
        raise DataError(
            "splits must be an Index, or a dict of them under 'train', 'val' and 'test', "
            f"not {quoted(splits)}."
        )
    if any(index.tiling for index in indexes.values()):
        raise DataError(
            "Tiles cannot be exported, since they are cut as they are loaded. Export the whole "
            "images, without tiles() or dataset.tile_size."
        )
    return {name: _without_donor_shapes(index) for name, index in indexes.items()}


def _without_donor_shapes(index: Index) -> Index:
    """Outlines that were read only for copy-paste do not make a dataset one for segmentation."""
    is_for_pasting = index.geometry and index.geometry.task == "copy_paste"
    return replace(index, geometry=None) if is_for_pasting else index


def _check_tasks(indexes: list[Index], format: str) -> None:
    first, *others = (manifest_keys(index.geometry) for index in indexes)
    if any(keys != first for keys in others):
        raise DataError("The splits have different kinds of shapes. Open all with one config.")
    geometry = indexes[0].geometry
    if format == "coco" and "flip_idx" in first and geometry and not geometry.skeleton.has_names:
        warn(f"COCO has no place for flip_idx. Set dataset.flip_idx to {first['flip_idx']}.")


def _with_same_names(indexes: Mapping[str, Index]) -> dict[str, Index]:
    if len({index.names for index in indexes.values()}) == 1:
        return dict(indexes)
    return dict(zip(indexes, with_joined_classes(list(indexes.values()))))


def _file_names(index: Index, is_packed: bool) -> list[str]:
    """Keep each image's name, but number those whose label files would have one name."""
    names, taken = [], {"classes"}  # A label file of that name would be taken for a list of names.
    repeats: Counter[str] = Counter()
    for path in index.paths():
        name = os.path.basename(path).replace("\\", "_").lstrip(".~")
        stem, _, suffix = (name if is_image_name(name) else f"{name}.jpg").rpartition(".")
        unique = stem = stem.replace(".", "_") if is_packed else stem  # A key ends at a dot.
        while _as_compared(unique) in taken:
            repeats[stem] += 1
            unique = f"{stem}_{repeats[stem] + 1}"
        taken.add(_as_compared(unique))
        names.append(f"{unique}.{suffix}")
    return names


def _as_compared(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()  # As macOS and Windows compare names.


def _place_images(split: ExportedSplit, folder: Path, copy: bool) -> None:
    def place(image_id: int) -> None:
        source, target = split.index.path(image_id), folder / split.file_names[image_id]
        if copy or is_url(source) or images.container_of(image_id):
            try:
                content = images.read(image_id)
            except OSError as error:
                raise OSError(error.errno, error.strerror, source) from None
            target.write_bytes(content)
        else:
            os.stat(source)  # A link to a file that is gone would be made without complaint.
            os.symlink(source, target)

    images = ImageBytes(split.index)
    folder.mkdir(parents=True)
    for _ in map_with_progress(place, range(len(split.index)), "Exporting"):
        pass
