"""Finding a split of a COCO dataset: its annotation file, the train split's, and its images."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Iterable, Sequence

from yolo_data.errors import DataError
from yolo_data.index.formats.coco.document import read_document
from yolo_data.index.formats.coco.listing import listing_of
from yolo_data.index.layout.splits import choose_split, dataset_root, split_of, split_places
from yolo_data.index.reader import Listing, ScanInputs, described

_NOT_BOXES = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")
_COCO_LIST = re.compile(rb'"(images|annotations)"\s*:\s*\[')
_HEAD_BYTES = 1_000_000  # Enough to get past `info`, `licenses` and `categories`.


@dataclass(frozen=True)
class CocoSource:
    file: str
    train_file: str  # Whose categories are the classes.
    root: str
    is_whole: bool

    @property
    def origin(self) -> str:
        return described([self.file], self.is_whole)

    def scan_inputs(self) -> ScanInputs:
        homes = self._image_homes()

        def listing() -> Listing:
            is_train = self.file == self.train_file
            train = None if is_train else read_document(self.train_file).categories
            document = read_document(self.file)
            return listing_of(document, document.categories if train is None else train, homes)

        return ScanInputs([self.file, self.train_file], homes, listing)

    def _image_homes(self) -> list[str]:
        """List where file names may start from, this split's own folders first."""
        beside, name = os.path.split(self.file)
        subset, own = os.path.splitext(name)[0].rpartition("instances_")[2], _split_name(self.file)
        places = split_places(self.root)
        # Another name for the split will do, but not another year.
        alike = [name for name in places if own and split_of(name) == split_of(own)]
        homes = [
            places[name] for name in alike if name == own or not (_year(name) and _year(own or ""))
        ]
        above = (
            os.path.dirname(beside) if os.path.basename(beside).lower() == "annotations" else beside
        )
        ways = [
            f"{own}_images",
            f"images_{own}",
            f"images/{subset}",
            subset,
            "",
            "images",
            "data",
            "JPEGImages",
        ]
        homes += [
            os.path.normpath(os.path.join(top, way))
            for top in (beside, above, self.root)
            for way in ways
        ]
        return list(filter(os.path.isdir, dict.fromkeys(homes)))


def annotation_files(paths: Iterable[str]) -> list[str]:
    """Pick the COCO files of boxes from some paths."""
    files = [path for path in paths if _is_coco(path)]
    return sorted([file for file in files if not _is_side_file(file)] or files)


def in_file(path: str) -> CocoSource:
    """Take the classes from a train split that is kept in the same way, if there is one."""
    beside = os.path.dirname(path)
    root, own = dataset_root(beside), _split_name(path)
    train_file = path
    if own and split_of(own) != "train":
        word = re.compile(rf"(?<![^\W_]){re.escape(own)}(?![^\W_])")
        trains = (train + _year(own) for train in ("train", "Train", "training"))
        twins = (root + word.sub(train, path[len(root) :]) for train in trains)
        train_file = next(filter(os.path.isfile, twins), path)
    return CocoSource(path, train_file, root, is_whole=True)


def in_folder(folder: str, files: Sequence[str], split: str, val_name: str) -> CocoSource:
    """Choose among a folder's annotation files. `val_name` is `dataset.test.annotation`."""
    if not files:
        raise DataError(f"There is no COCO annotation file in {folder}.")
    by_split: dict[str, list[str]] = {}
    for file in files:
        by_split.setdefault(_split_name(os.path.relpath(file, folder)) or "", []).append(file)
    unnamed = by_split.pop("", [])
    chosen = [f for f in files if split == "val" and os.path.basename(f) == val_name]
    chosen = chosen or (choose_split(split, by_split, folder) if by_split else unnamed)
    if len(chosen) > 1:
        raise DataError(
            f"Several files could be the {split!r} split: {', '.join(chosen)}. Name one."
        )
    trains = [file for name in by_split if split_of(name) == "train" for file in by_split[name]]
    alone = in_file(chosen[0])
    train_file = trains[0] if len(trains) == 1 else alone.train_file
    return CocoSource(alone.file, train_file, alone.root, is_whole=not by_split)


def _split_name(path: str) -> str | None:
    """Find a split in a file's name, else in the names of the two folders above it."""
    *folders, name = path.split(os.sep)
    above = [folder for folder in folders[-2:] if folder.lower() != "annotations"][-1:]
    return next(filter(split_of, [*reversed(re.split(r"[\W_]+", name)), *above]), None)


def _year(split_name: str) -> str:
    return "".join(filter(str.isdecimal, split_name))


def _is_side_file(path: str) -> bool:
    folder, name = os.path.split(path)
    return name.startswith(_NOT_BOXES) or os.path.basename(folder) == "raw"  # FiftyOne's originals.


def _is_coco(path: str) -> bool:
    if os.path.basename(path).startswith(("instances_", "_annotations.coco")):
        return True  # Even if it is damaged, so that reading it says what is wrong.
    try:
        with open(path, "rb") as file:
            return bool(_COCO_LIST.search(file.read(_HEAD_BYTES)))
    except OSError:
        return False
