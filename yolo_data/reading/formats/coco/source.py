"""Finding a split of a COCO dataset: its annotation file, the train split's, and its images."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Iterable, Sequence

from yolo_data.errors import DataError
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.splits import (
    choose_split,
    dataset_root,
    split_places,
    splits_of_ways,
)
from yolo_data.reading.discovery.written_paths import located_images
from yolo_data.reading.formats.coco.document import Document, read_document
from yolo_data.reading.formats.coco.labels import listed_split
from yolo_data.reading.formats.signatures import COCO, LVIS, Format
from yolo_data.reading.source import Listing, ScanInputs, described
from yolo_data.storage.files import (
    ambient,
    head_of,
    is_file,
    is_folder,
)
from yolo_data.storage.paths import normal
from yolo_data.support.remembering import remembered

_NOT_BOXES = ("captions", "person_keypoints", "stuff", "panoptic")
_COCO_LIST = re.compile(r'"(images|annotations)"\s*:\s*\[')
_HEAD_BYTES = 1_000_000  # Enough to get past `info`, `licenses` and `categories`.


@dataclass(frozen=True)
class CocoSource:
    file: str
    train_file: str  # Whose categories are the classes.
    root: str
    is_whole: bool

    @property
    def places(self) -> tuple[str, ...]:
        return (self.file,)

    @property
    def format(self) -> str:
        return format_of_file(self.file).key

    @property
    def origin(self) -> str:
        return described([self.file], self.is_whole)

    def scan_inputs(self) -> ScanInputs:
        homes = self._image_homes()

        def listing(task: str) -> Listing:
            is_train = self.file == self.train_file
            train = None if is_train else _document(self.train_file, False).categories
            document = _document(self.file, bool(task))
            split = split_of(_split_name(self.file) or "")
            locate = partial(located_images, homes=homes, root=self.root, split=split)
            return listed_split(
                ambient(), document, document.categories if train is None else train, locate, task
            )

        return ScanInputs([self.file, self.train_file], homes, listing)

    def _image_homes(self) -> list[str]:
        """List where file names may start from, this split's own folders first."""
        beside, name = os.path.split(self.file)
        subset = re.split("instances_|person_keypoints_", os.path.splitext(name)[0])[-1]
        own = _split_name(self.file)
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
            normal(os.path.join(top, way)) for top in (beside, above, self.root) for way in ways
        ]
        return list(filter(is_folder, dict.fromkeys(homes)))


@remembered
def _document(path: str, with_shapes: bool) -> Document:
    return read_document(path, with_shapes, ambient())


def annotation_files(paths: Iterable[str]) -> list[str]:
    """Pick the COCO files of boxes from some paths."""
    files = [path for path in paths if _is_coco(path)]
    return sorted([file for file in files if not _is_side_file(file)] or files)


def format_of_file(path: str) -> Format:
    """LVIS has COCO's structure, and often lies beside COCO's own files."""
    return LVIS if os.path.basename(path).lower().startswith("lvis") else COCO


def in_file(path: str) -> CocoSource:
    """Take the classes from a train split that is kept in the same way, if there is one."""
    beside = os.path.dirname(path)
    root, own = dataset_root(beside), _split_name(path)
    train_file = path
    if own and split_of(own) != "train":
        word = re.compile(rf"(?<![^\W_]){re.escape(own)}(?![^\W_])")
        trains = (train + _year(own) for train in ("train", "Train", "training"))
        twins = (root + word.sub(train, path[len(root) :]) for train in trains)
        train_file = next(filter(is_file, twins), path)
    return CocoSource(path, train_file, root, is_whole=True)


def in_folder(folder: str, files: Sequence[str], split: str, preferred: str) -> CocoSource:
    """Choose among a folder's annotation files. One whose path ends in `preferred` comes first."""
    by_split: dict[str, list[str]] = {}
    ways = {file: os.path.relpath(file, folder) for file in files}
    loose = splits_of_ways(ways)
    for file, way in ways.items():
        by_split.setdefault(_split_name(way) or loose.get(file, ""), []).append(file)
    unnamed = by_split.pop("", [])
    chosen = [file for file in files if file.endswith(os.sep + preferred)]
    chosen = chosen or _of_boxes(choose_split(split, by_split, folder) if by_split else unnamed)
    if len(chosen) > 1:
        raise DataError(
            f"Several files could be the {split!r} split: {', '.join(chosen)}. Name one."
        )
    trains = _of_boxes(
        [f for name in by_split if split_of(name) == "train" for f in by_split[name]]
    )
    alone = in_file(chosen[0])
    train_file = trains[0] if len(trains) == 1 else alone.train_file
    return CocoSource(alone.file, train_file, alone.root, is_whole=not by_split)


def with_keypoints(source: CocoSource) -> CocoSource:
    """Take `person_keypoints_*.json` in place of `instances_*.json`, where it lies beside that."""
    pairs = map(os.path.split, (source.file, source.train_file))
    file, train = (os.path.join(a, b.replace("instances", "person_keypoints", 1)) for a, b in pairs)
    if not is_file(file):
        return source
    return replace(source, file=file, train_file=train if is_file(train) else file)


def _of_boxes(files: list[str]) -> list[str]:
    """An export may have a file for each task, of which `instances` is that of detection."""
    return [file for file in files if os.path.basename(file).startswith("instances")] or files


def _split_name(path: str) -> str | None:
    """Find a split in a file's name, else in the names of the two folders above it."""
    *folders, name = path.split(os.sep)
    above = [folder for folder in folders[-2:] if folder.lower() != "annotations"][-1:]
    exact = filter(split_of, [*reversed(re.split(r"[\W_]+", name)), *above])
    return next(exact, None)


def _year(split_name: str) -> str:
    return "".join(filter(str.isdecimal, split_name))


def _is_side_file(path: str) -> bool:
    folder, name = os.path.split(path)
    is_original = os.path.basename(folder) == "raw"  # FiftyOne keeps them.
    return name.startswith(_NOT_BOXES) or "image_info" in name or is_original


def _is_coco(path: str) -> bool:
    if os.path.basename(path).startswith(("instances_", "_annotations.coco")):
        return True  # Even if it is damaged, so that reading it says what is wrong.
    return bool(_COCO_LIST.search(head_of(path, _HEAD_BYTES)))
