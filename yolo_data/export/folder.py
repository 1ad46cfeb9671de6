"""Making the new dataset's folder, which appears whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Mapping

from yolo_data.errors import DataError, warn
from yolo_data.export.labels import WRITERS, ExportedSplit
from yolo_data.index import WHOLE, Index
from yolo_data.index.choosing.classes import with_joined_classes
from yolo_data.index.identical import shared_images
from yolo_data.index.layout.folders import is_image_name, is_under
from yolo_data.index.layout.splits import SPLITS
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.progress import map_with_progress
from yolo_data.support.wording import counted, quoted


def export(
    splits: Index | Mapping[str, Index], out: StrPath, format: str = "yolo", *, copy: bool = False
) -> Path:
    """Write the cleaned labels of some splits into the new folder `out`, and return its path.

    Args:
        splits: Indexes under the names `"train"`, `"val"` and `"test"`, whose classes are joined
            by name. One Index alone makes a dataset without splits.
        format: `"yolo"` or `"coco"`.
        copy: Copy the images, in place of making symbolic links to them.
    """
    indexes = _with_same_names(_checked(splits))
    if not isinstance(format, str) or format not in WRITERS:
        raise DataError(f"format must be 'yolo' or 'coco', not {quoted(format)}.")
    folder = new_folder(out, [part.root for index in indexes.values() for part in index.parts])
    if any(index.shares for index in indexes.values()):
        warn("The weights of a mix are not exported. Each image is written once.")
    for name in sorted(indexes.keys() - {"train"}) if "train" in indexes else ():
        if shared := shared_images(indexes["train"], indexes[name]):
            warn(f"Train and {name} share {counted(len(shared), 'image')}, such as {shared[0][1]}.")
    exported = [ExportedSplit(name, index, _file_names(index)) for name, index in indexes.items()]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
            partial = Path(scratch, "data")
            for split in exported:
                _place_images(split, partial / "images" / split.name, copy)
            WRITERS[format](exported, partial)
            partial.rename(folder)  # It fails if another program has filled `folder` meanwhile.
    except OSError as error:
        cause = f"{error.strerror} ({error.filename})" if error.filename else error
        raise DataError(f"Cannot export to {folder}: {cause}.") from None
    return folder


def new_folder(out: StrPath, roots: list[str]) -> Path:
    """Refuse a place that holds anything, or lies in one of some datasets."""
    if not isinstance(out, (str, os.PathLike)) or not os.fspath(out):
        raise DataError(f"out must be the path of a new folder, not {quoted(out)}.")
    folder = os.path.realpath(os.path.expanduser(out))
    for root in roots:
        if is_under(folder, os.path.realpath(root)):
            raise DataError(f"{folder} is inside the dataset {root}. Name a folder outside it.")
    if os.path.exists(folder) and (not os.path.isdir(folder) or any(Path(folder).glob("*"))):
        raise DataError(f"{folder} already exists, and an export never overwrites. Name a new one.")
    return Path(folder)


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
    return dict(indexes)


def _with_same_names(indexes: Mapping[str, Index]) -> dict[str, Index]:
    if len({index.names for index in indexes.values()}) == 1:
        return dict(indexes)
    return dict(zip(indexes, with_joined_classes(list(indexes.values()))))


def _file_names(index: Index) -> list[str]:
    """Keep each image's name, but number those whose label files would have one name."""
    names, taken = [], {"classes"}  # A label file of that name would be taken for a list of names.
    repeats: Counter[str] = Counter()
    for path in index.paths():
        name = os.path.basename(path).replace("\\", "_").lstrip(".~")
        stem, _, suffix = (name if is_image_name(name) else f"{name}.jpg").rpartition(".")
        unique = stem
        while _as_compared(unique) in taken:
            repeats[stem] += 1
            unique = f"{stem}_{repeats[stem] + 1}"
        taken.add(_as_compared(unique))
        names.append(f"{unique}.{suffix}")
    return names


def _as_compared(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()  # As macOS and Windows compare names.


def _place_images(split: ExportedSplit, folder: Path, copy: bool) -> None:
    def place(pair: tuple[str, str]) -> None:
        source, target = pair[0], folder / pair[1]
        if copy:
            shutil.copyfile(source, target)
        else:
            os.stat(source)  # A link to a file that is gone would be made without complaint.
            os.symlink(source, target)

    folder.mkdir(parents=True)
    for _ in map_with_progress(
        place, list(zip(split.index.paths(), split.file_names)), "Exporting"
    ):
        pass
