"""Finding a split of a COCO dataset, and listing its images, classes and labels."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any, NamedTuple, Sequence

from yolo_data.config.keys import AUTO
from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import CocoIds, split_of
from yolo_data.reading.builder import Schema
from yolo_data.reading.discovery.image_lists import distinct_images
from yolo_data.reading.discovery.roots import dataset_root
from yolo_data.reading.discovery.splits import annotations_by_split, exact_splits, find_split
from yolo_data.reading.discovery.view import DatasetView, Survey, memoized
from yolo_data.reading.discovery.written_paths import located_images, normalised
from yolo_data.reading.formats.base import (
    Claim,
    Format,
    Layout,
    Rank,
    ReadContext,
    ScanInputs,
    Source,
)
from yolo_data.reading.formats.coco.document import Category, Document, LabelMaker, read_document
from yolo_data.reading.labels.image_labels import ImageLabels
from yolo_data.reading.scan import Listing, LooseImages
from yolo_data.storage.paths import normal, resolved

_NOT_BOXES = ("captions", "person_keypoints", "stuff", "panoptic")
_COCO_LIST = re.compile(r'"(images|annotations)"\s*:\s*\[')
_HEAD_BYTES = 1_000_000  # Enough to get past `info`, `licenses` and `categories`.


class Coco(Format):
    """Each split is one file. All take their classes from the file of train, if there is one."""

    name, title = "coco", "COCO JSON"
    layout = Layout.FILE_PER_SPLIT
    suffixes = (".json",)
    pattern = r'\A(?=.*"(?:images|annotations)"\s*:\s*\[)(?=.*"(?:image_id|file_name)")'
    rank = Rank.COMMON_LABELS
    prevents_unwrapping = True

    def takes_by_name(self, path: str) -> bool:
        return self.has_suffix(path) and self.name == _name_of_format(path)

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        paths = (path for group in survey.groups_with(self.suffixes) for path in group.unpaired)
        files = [path for path in paths if _is_annotation_file(context.view, path)]
        files = [file for file in files if not _is_side_file(file)] or files
        return self.claim_to(sorted(file for file in files if _name_of_format(file) == self.name))

    def satisfies(self, requested: str) -> bool:
        return requested in (AUTO, Coco.name, Lvis.name)  # One reader serves both.

    def in_folder(self, context: ReadContext, folder: str, split: str) -> Source:
        files = self.claim(context, context.survey(folder)).files
        by_split = _files_by_split(folder, files)
        chosen = []
        if split_of(split) == "val":
            chosen = [f for f in files if f.endswith(os.sep + context.settings.test.annotation)]
        chosen = chosen or _of_detection(find_split(split, by_split, folder, whole=files).paths)
        if len(chosen) > 1:
            raise DataError(
                f"Several files could be the {split!r} split: {', '.join(chosen)}. Name one."
            )
        source = replace(self.in_file(context, chosen[0]), is_whole=not by_split)
        train_names = (name for name in by_split if split_of(name) == "train")
        train_files = _of_detection([file for name in train_names for file in by_split[name]])
        return replace(source, class_files=tuple(train_files)) if len(train_files) == 1 else source

    def for_task(self, context: ReadContext, source: Source) -> Source:
        """Read poses from a `person_keypoints_*.json` that lies beside `instances_*.json`."""
        file, train_file = _keypoint_file(source.paths[0]), _keypoint_file(source.class_files[0])
        if context.settings.task != "pose" or not context.view.is_file(file):
            return source
        class_file = train_file if context.view.is_file(train_file) else file
        return replace(source, paths=(file,), class_files=(class_file,))

    def in_file(self, context: ReadContext, path: str) -> Source:
        """Take the classes from a train split whose path differs only in the split's name."""
        root, split = dataset_root(context.view, os.path.dirname(path)), _split_name(path)
        train_file = path
        if split and split_of(split) != "train":
            word = re.compile(rf"(?<![^\W_]){re.escape(split)}(?![^\W_])")
            spellings = (train + _year(split) for train in ("train", "Train", "training"))
            guesses = (root + word.sub(spelling, path[len(root) :]) for spelling in spellings)
            train_file = next(filter(context.view.is_file, guesses), path)
        return Source(self, (path,), root, is_whole=True, class_files=(train_file,))

    def with_annotation(self, context: ReadContext, source: Source, named_path: str) -> Source:
        """Read the file that `dataset.test.annotation` names as val, unless a list is val."""
        if source.labelled_by:
            return super().with_annotation(context, source, named_path)
        view, name = context.view, normalised(context.settings.test.annotation)
        if source.paths[0].endswith(os.path.join(os.sep, name)):
            return source
        folders = (os.path.join(source.root, "annotations"), source.root, named_path)
        guesses = [resolved(folder, name) for folder in folders]
        guesses += view.storage.in_working_folder(name, named_path)
        found = next(filter(view.is_file, guesses), None)
        if found is None:
            raise DataError(f"dataset.test.annotation is {name!r}, but there is no {guesses[0]}.")
        if view.is_file(named_path):
            raise DataError(
                f"dataset.test.annotation is {name!r}, but the dataset is the file {named_path}. "
                "Name its folder, or leave the key out."
            )
        return replace(self.in_file(context, found), is_whole=False)

    def scan_inputs(self, context: ReadContext, source: Source) -> ScanInputs:
        base_folders = _image_folders(context.view, source.paths[0], source.root)
        files = [*source.paths, *source.class_files]
        return ScanInputs(files, base_folders, lambda: _list_split(context, source, base_folders))


class Lvis(Coco):
    """LVIS has COCO's structure, and often lies beside COCO's files."""

    name, title = "lvis", "LVIS JSON"
    pattern = r'"not_exhaustive_category_ids"|lvisdataset\.org'
    rank = Rank.LABELS


@memoized
def _read_once(view: DatasetView, path: str, with_shapes: bool) -> Document:
    return read_document(path, with_shapes, view.storage)


@memoized
def _is_annotation_file(view: DatasetView, path: str) -> bool:
    if os.path.basename(path).startswith(("instances_", "_annotations.coco")):
        return True  # Even if it is damaged, so that reading it says what is wrong.
    return bool(_COCO_LIST.search(view.storage.head_of(path, _HEAD_BYTES)))


def _is_side_file(path: str) -> bool:
    folder, name = os.path.split(path)
    is_original = os.path.basename(folder) == "raw"  # FiftyOne keeps them.
    return name.startswith(_NOT_BOXES) or "image_info" in name or is_original


def _name_of_format(path: str) -> str:
    return Lvis.name if os.path.basename(path).lower().startswith("lvis") else Coco.name


def _files_by_split(folder: str, files: Sequence[str]) -> dict[str, list[str]]:
    """Keep each split's year, as in `instances_val2017.json`. Files of no split are left out."""
    mentioned = annotations_by_split(folder, files)
    mention_in = {file: split for split, paths in mentioned.items() for file in paths}
    by_split: dict[str, list[str]] = {}
    for file in files:
        if split := _split_name(os.path.relpath(file, folder)) or mention_in.get(file):
            by_split.setdefault(split, []).append(file)
    return by_split


def _of_detection(files: Sequence[str]) -> list[str]:
    """An export may have a file for each task, of which `instances` is that of detection."""
    return [file for file in files if os.path.basename(file).startswith("instances")] or list(files)


def _keypoint_file(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, name.replace("instances", "person_keypoints", 1))


def _image_folders(view: DatasetView, file: str, root: str) -> list[str]:
    """List the folders that a file's paths may start from, those of its split first."""
    folder, name = os.path.split(file)
    split, folders = _split_name(file), []
    for other, path in exact_splits(view, root).items():
        # Another name for the split will do, but not another year.
        is_alike = split and split_of(other) == split_of(split)
        if other == split or (is_alike and not (_year(other) and _year(split or ""))):
            folders.append(path)
    subset = re.split("instances_|person_keypoints_", os.path.splitext(name)[0])[-1]
    subfolders = [f"{split}_images", f"images_{split}", f"images/{subset}", subset]
    subfolders += ["", "images", "data", "JPEGImages"]
    above = os.path.dirname(folder) if os.path.basename(folder).lower() == "annotations" else folder
    for top in (folder, above, root):
        folders += [normal(os.path.join(top, subfolder)) for subfolder in subfolders]
    return list(filter(view.is_folder, dict.fromkeys(folders)))


def _split_name(path: str) -> str | None:
    """Find a split in a file's name, or else in that of its folder, passing over `annotations`."""
    *folders, name = path.split(os.sep)
    nearest = [folder for folder in folders[-2:] if folder.lower() != "annotations"][-1:]
    return next(filter(split_of, [*reversed(re.split(r"[\W_]+", name)), *nearest]), None)


def _year(split_name: str) -> str:
    return "".join(filter(str.isdecimal, split_name))


# From a parsed file to the images, classes and labels of a split


def _list_split(context: ReadContext, source: Source, base_folders: list[str]) -> Listing:
    """List a split, whose classes start with the categories of train."""
    view, task = context.view, context.task
    file, train_file = source.paths[0], source.class_files[0]
    train = _read_once(view, train_file, bool(task) and train_file == file)
    document = _read_once(view, file, bool(task))
    classes = {key: each for key, each in train.categories.items() if not each.is_parent}
    names, class_of_key, class_notes = _match_classes(document, classes)
    written = [image["file_name"] for image in document.images.values()]
    split = split_of(_split_name(file) or "")
    paths = located_images(view, written, base_folders, source.root, split)
    images, repeats = distinct_images(paths, document.path)
    first_entry_of_path = dict(zip(reversed(paths), reversed(document.images.values())))
    entries = [first_entry_of_path[image] for image in images]
    number_of_path = {path: number for number, path in enumerate(images)}
    image_of_key = {key: number_of_path[path] for key, path in zip(document.images, paths)}

    skeleton = Skeleton.of_lists(category.keypoints for category in classes.values())
    maker = LabelMaker(document, class_of_key, skeleton, task)
    rows, offsets, left_out = maker.group_by_image(image_of_key, len(images))

    def labels_of(number: int, header: Header) -> ImageLabels:
        image_rows = rows[offsets[number] : offsets[number + 1]]
        return maker.labels_of(entries[number], image_rows, header)

    category_ids: list[Any] = [None] * len(names)
    for key, class_id in class_of_key.items():
        category_ids[class_id] = document.categories[key].id
    ids = CocoIds(document.path, category_ids, [entry["id"] for entry in entries])
    reader = LooseImages(view.storage, images, labels_of, Schema(names, skeleton=skeleton), ids)
    return Listing(reader, source.paths, source.paths, notes=class_notes + left_out + repeats)


class _MatchedClasses(NamedTuple):
    names: tuple[str, ...]
    class_of_key: dict[str, int]  # For the categories of the split that are classes.
    notes: list[Note]


def _match_classes(document: Document, classes: dict[str, Category]) -> _MatchedClasses:
    """Match a split's categories to `classes` by name, and add the new ones that it uses.

    Ids decide only between classes that share a name.
    """
    names = [category.name for category in classes.values()]
    by_both = {key_and_name: number for number, key_and_name in enumerate(zip(classes, names))}
    by_name = {name: number for (_, name), number in reversed(by_both.items())}
    class_of_key, notes = {}, []
    for key, category in document.categories.items():
        if category.is_parent and (key, category.name) not in by_both:
            notes.append(Note(Kind.PARENT_CATEGORY, document.path, detail=category.name))
        elif category.name in by_name:
            class_of_key[key] = by_both.get((key, category.name), by_name[category.name])
        elif key in document.annotations.category_codes:
            class_of_key[key] = by_name[category.name] = len(names)
            names.append(category.name)
            notes.append(Note(Kind.NEW_CATEGORY, document.path, detail=category.name))
    return _MatchedClasses(tuple(names), class_of_key, notes)
