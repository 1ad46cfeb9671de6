"""From the path that the user named to the Source of a split.

Each key under `dataset` that locates data is obeyed here, or refused by name.
"""

from __future__ import annotations

import os
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Union

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index import Index
from yolo_data.index.parts import SPLITS, cache_folder_of, split_of
from yolo_data.reading.discovery.image_lists import (
    IMAGE_SET_FOLDERS,
    first_listed_image,
    folder_of_image_set,
    is_image_set,
)
from yolo_data.reading.discovery.manifest import (
    Manifest,
    is_manifest_name,
    main_manifest,
    manifests_in,
    read_manifest,
)
from yolo_data.reading.discovery.names import is_image_name, is_under
from yolo_data.reading.discovery.roots import dataset_root, root_above_images, unwrapped_archive
from yolo_data.reading.discovery.splits import MissingSplitError, exact_splits
from yolo_data.reading.discovery.view import DatasetView, memoized
from yolo_data.reading.discovery.written_paths import first_named, is_pattern, normalised
from yolo_data.reading.formats import arbiter, table
from yolo_data.reading.formats.base import Layout, ReadContext, Source
from yolo_data.reading.formats.table import DEFAULT_FORMAT
from yolo_data.storage.archives import is_archive, unpacked
from yolo_data.storage.drive import refuse_special_file
from yolo_data.storage.files import Storage, watching
from yolo_data.storage.paths import StrPath, dataset_path, is_http, is_url, normal, resolved
from yolo_data.support.wording import listed, quoted

Data = Union[StrPath, Index, Sequence[StrPath]]  # Several datasets are mixed.
# All that `find_source` goes by. An open that differs in none of them may take the fast start.
LOCATING_KEYS = (
    *("name", "format", "box_format", "task"),
    *("train.file", "test.file", "test.annotation"),
)
_FILE_KEYS = {"train": "train.file", "val": "test.file"}


class DatasetSplits(NamedTuple):
    sources: Mapping[str, Source]  # By split, for the splits that could be found.
    folder: str | None  # The one that the user named, if any.
    has_manifest: bool  # Whether the user named a manifest, and not a list or an annotation file.

    def partner_of(self, source: Source) -> Source | None:
        """Return val for train, and train for val."""
        train, val = self.sources.get("train"), self.sources.get("val")
        if source.is_whole or source not in (train, val):
            return None
        return val if source == train else train


@contextmanager
def read_context(
    storage: Storage, settings: DatasetSettings, task: str = ""
) -> Iterator[ReadContext]:
    """Give the context of one open. Its splits share most of their listing and parsing."""
    choices = table.format_choices()
    if not choices.holds(settings.format):
        raise DataError(f"dataset.format must be {choices.wording}, not {quoted(settings.format)}.")
    context = ReadContext(DatasetView(storage), settings, task, table.FORMATS)
    try:
        yield context
    finally:  # The results refer back to their owners, which would keep them in memory.
        context.memo.clear()
        context.view.memo.clear()


def reach_dataset(storage: Storage, path: str, split: str, settings: DatasetSettings) -> str:
    """Return a dataset's absolute path or URL, after unpacking the archive if `path` is one."""
    view, cache = DatasetView(storage), cache_folder_of(split, settings)
    if is_pattern(view, path):
        storage.reach(first_named(view, path))
        return dataset_path(path)
    refuse_special_file(dataset_path(path) if path.startswith("file://") else path)
    if is_archive(path, cache, storage):
        return unwrapped_archive(view, unpacked(path, cache, settings.trust_cache, storage))
    return storage.reach(path)


def find_source(context: ReadContext, path: str, split: str) -> Source:
    """Find a split of the dataset at an absolute path or a URL."""
    view, key = context.view, given_file_key(context.settings, split)
    if is_pattern(view, path):
        if key:
            raise DataError(
                f"dataset.{key} names a file, but the dataset is the files {path}. "
                "Leave the key out."
            )
        format = next(f for f in context.formats if f.has_suffix(path))
        return _allowed_by_keys(context, format.in_file(context, path))
    if not (view.exists(path) or arbiter.indexed_format(context, path)):
        hint = " The server must list its files, unless they are exported shards."
        raise DataError(f"The dataset {path} does not exist.{hint if is_http(path) else ''}")
    path = _named_subfolder(context, path)
    if key:
        source = _in_given_file(context, path, split, key)
    elif view.is_file(path):
        source = _in_file(context, path, split)
    else:
        source = _in_folder(context, path, split)
    if split_of(split) == "val" and context.settings.given("test.annotation"):
        source = source.format.with_annotation(context, source, path)
    return _allowed_by_keys(context, source)


def find_splits(context: ReadContext, path: str) -> DatasetSplits:
    """Find those of train, val and test that the dataset has."""
    sources = {}
    for split in SPLITS:
        with ignoring_bad_input():
            sources[split] = find_source(context, path, split)
    folder = _named_subfolder(context, path) if context.view.is_folder(path) else None
    return DatasetSplits(sources, folder, is_manifest_name(path))


def found_sources(path: str, split: str, settings: DatasetSettings) -> Mapping[str, Source]:
    """Find the splits of a dataset outside an open. If it has none, say why it lacks `split`."""
    with watching(settings.storage_timeout) as storage:
        path = reach_dataset(storage, path, split, settings)
        with read_context(storage, settings) as context:
            return find_splits(context, path).sources or {split: find_source(context, path, split)}


def roots_of(paths: Sequence[str], split: str, settings: DatasetSettings) -> list[str]:
    """Return some datasets' local paths and folders, which nothing may be written into."""
    roots = list(paths)
    for path in paths_in(paths):
        roots += [source.root for source in found_sources(path, split, settings).values()]
    return [root for root in roots if not is_url(root)]


def expected_label_files(images: list[str], root: str) -> list[str]:
    """Return where each image's label file is in the default format, or where it would be."""
    with read_context(Storage(), DatasetSettings()) as context:
        return DEFAULT_FORMAT.label_finder(context, root).expected_paths(images)


def paths_in(data: Any) -> list[str]:
    paths = data if isinstance(data, (list, tuple)) else [data]
    if not paths or not all(isinstance(p, (str, os.PathLike)) and os.fspath(p) for p in paths):
        raise DataError(
            "data must be the path of a dataset, a list of such paths, or an Index, "
            f"not {quoted(data)}. Several indexes are joined with mix(), and from_records() makes "
            "one from your own source."
        )
    return [os.path.expanduser(path) for path in paths]


def given_file_key(settings: DatasetSettings, split: str) -> str | None:
    """Return the key by which the user has said which file a split is, if any."""
    key = _FILE_KEYS.get(split_of(split) or "")
    return key if key and settings.given(key) else None


def _allowed_by_keys(context: ReadContext, source: Source) -> Source:
    """Refuse a source that contradicts `dataset.format` or `dataset.box_format`."""
    settings, format = context.settings, source.format
    if not format.satisfies(settings.format):
        raise DataError(
            f"dataset.format is {settings.format!r}, but {source.origin} is read as {format.name}."
        )
    if settings.given("box_format") and not format.takes_box_format:
        names = sorted({other.name for other in context.formats if other.takes_box_format})
        raise DataError(
            f"dataset.box_format is for the formats {', '.join(names)}, but {source.origin} is "
            f"read as {format.name}, which has its own convention."
        )
    return replace(source, facts=(source.facts, settings.box_format))


# Folders


def _in_folder(context: ReadContext, folder: str, split: str) -> Source:
    """Try a pack's index, a manifest, a usual list and a wrapped dataset, then the label files."""
    view, settings = context.view, context.settings
    for format in context.formats:
        if format.satisfies(settings.format) and format.has_index(view, folder):
            return format.in_folder(context, folder, split)
    if DEFAULT_FORMAT.satisfies(settings.format):
        if manifest := main_manifest(view, folder):
            return _in_manifest(context, manifest, split)
        if split_of(split) in _FILE_KEYS:  # Graphcore's `train2017.txt` or `val2017.txt`.
            usual_list = os.path.join(folder, settings.split(split_of(split) == "train").file)
            if view.is_file(usual_list):
                return _in_list(context, usual_list, dataset_root(view, folder), is_whole=False)
    if wrapped := _wrapped_dataset(context, folder):
        return _in_folder(context, wrapped, split)
    format = arbiter.format_of_folder(context, folder)
    return format.for_task(context, format.in_folder(context, folder, split))


def _named_subfolder(context: ReadContext, path: str) -> str:
    """Step into the subfolder `dataset.name`, as Graphcore's root of many datasets needs."""
    view, name, is_given = context.view, context.settings.name, context.settings.given("name")
    subfolder = os.path.join(path, name)
    if not name or not view.is_folder(path):
        return path
    if view.is_folder(subfolder):
        is_dataset = _has_usual_folders(view, path) or main_manifest(view, path)
        is_part_of_it = split_of(name) or name.lower() == "images"
        return path if is_dataset and (is_part_of_it or not is_given) else normal(subfolder)
    if is_given and name not in path:  # Elsewhere the name is only a label for the dataset.
        wrapped = _wrapped_dataset(context, path)
        if wrapped and name not in wrapped:
            raise DataError(f"dataset.name is {name!r}, but there is no {subfolder}.")
    return path


@memoized
def _wrapped_dataset(context: ReadContext, folder: str) -> str | None:
    """Find the dataset in a folder that only wraps it, whose splits would otherwise be merged."""
    view = context.view
    if _has_usual_folders(view, folder) or any(m.splits for m in manifests_in(view, folder)):
        return None
    if arbiter.is_read_by_annotation_files(context, folder):
        return None
    files, subfolders = view.listing(folder)
    has_only_notes = all(name.lower().startswith(("readme", "license")) for name in files)
    if len(subfolders) == 1 and has_only_notes:
        only = os.path.join(folder, subfolders[0])
        return None if os.path.islink(only) else only  # A link may lead round in a circle.

    survey, roots = context.survey(folder), set()
    for path in survey.folders:
        if split_of(os.path.basename(path)):
            roots.add(dataset_root(view, path))
        if view.can_list(path) and manifests_in(view, path):
            roots.add(path)
    inner_roots = sorted(root for root in roots if root.startswith(folder + os.sep))
    datasets = {
        next((root for root in inner_roots if is_under(images, root)), "")
        for images in survey.image_folders
    }
    if not datasets or "" in datasets:
        return None
    if len(datasets) > 1:
        raise DataError(
            f"{folder} holds several datasets: {', '.join(sorted(datasets))}. Name one."
        )
    return datasets.pop()


def _has_usual_folders(view: DatasetView, folder: str) -> bool:
    return bool(exact_splits(view, folder)) or "images" in map(str.lower, view.names_in(folder))


# Files


def _in_file(context: ReadContext, path: str, split: str) -> Source:
    if is_image_name(path):
        raise DataError(f"{path} is one image. Name its folder, or a list of images.")
    if is_manifest_name(path):
        return _in_manifest(context, read_manifest(context.view, path), split)
    if format := arbiter.format_of_named_file(context, path):
        return format.in_file(context, path)
    return _in_list(context, path, dataset_root(context.view, os.path.dirname(path)), is_whole=True)


def _in_manifest(context: ReadContext, manifest: Manifest, split: str) -> Source:
    """Read the split that a manifest names. If its folders are gone, use the shards beside it."""
    folder = manifest.folder
    try:
        manifest.paths_of(split)
    except MissingSplitError:
        if manifest.leads_anywhere():
            raise
        format = arbiter.indexed_format(context, folder)
        format = format or arbiter.format_of_containers(context, folder)
        if format is None:
            raise
        return format.in_folder(context, folder, split)
    sources = (each.in_manifest(context, manifest, split) for each in context.formats)
    return next(filter(None, sources))  # The default format takes any manifest.


def _in_list(context: ReadContext, list_file: str, root: str, is_whole: bool) -> Source:
    """Read a list of images with the labels of the dataset that they lie in, wherever it is."""
    image = first_listed_image(context.view, list_file, root)  # It is None for a list of ids.
    label_root = root_above_images(context.view, os.path.dirname(image)) if image else root
    if image and not is_under(image, root):
        root = label_root
    by_default = Source(DEFAULT_FORMAT, (list_file,), root, is_whole)
    may_be_default = DEFAULT_FORMAT.satisfies(context.settings.format)
    finder = DEFAULT_FORMAT.label_finder(context, root)
    if may_be_default and image and finder.pair([image]).label_files[0]:
        return by_default
    # With nothing to show the dataset's folder, the labels may lie in the one above the images.
    if is_under(label_root, root) and not arbiter.loose_formats(context, label_root):
        label_root = root
    if may_be_default and DEFAULT_FORMAT in arbiter.loose_formats(context, label_root):
        return by_default

    format = arbiter.format_of_folder(context, label_root)
    if format.layout is Layout.FILE_PER_IMAGE and format is not DEFAULT_FORMAT:
        return Source(format, (list_file,), label_root, is_whole)
    sources: dict[Source, None] = {}
    if format.layout is Layout.FILE_PER_SPLIT:
        # Not `for_task`, whose files may number the classes differently in each split.
        for split in SPLITS:
            with ignoring_bad_input():
                sources[format.in_folder(context, label_root, split)] = None
    if not sources:
        return by_default
    return Source(format, (list_file,), label_root, is_whole, labelled_by=tuple(sources))


# The keys `dataset.train.file` and `dataset.test.file`


def _in_given_file(context: ReadContext, path: str, split: str, key: str) -> Source:
    view, name = context.view, normalised(context.settings.given(key))
    has_manifest = view.is_file(path) and is_manifest_name(path)
    if view.is_file(path) and not has_manifest:
        if not path.endswith(os.sep + os.path.basename(name)):
            raise DataError(
                f"dataset.{key} is {name!r}, but the dataset is the file {path}. Name its folder, "
                "or leave the key out."
            )
        return _in_file(context, path, split)

    folder = os.path.dirname(path) if has_manifest else path
    files = _files_called(context, name, folder, key)
    first = files[0]
    if is_image_set(first):
        inside = folder if first.startswith(folder) else folder_of_image_set(first)
        root = dataset_root(view, inside)
        return Source(arbiter.format_of_image_set(context, first), files, root, is_whole=False)
    if first.lower().endswith(context.suffixes_of(Layout.FILE_PER_SPLIT)):
        return replace(_in_file(context, first, split), is_whole=False)
    source = _in_list(context, first, dataset_root(view, folder), is_whole=False)
    if has_manifest and source.format is DEFAULT_FORMAT:
        return replace(source, manifest=path, facts=read_manifest(view, path).label_rules())
    return source


def _files_called(context: ReadContext, name: str, folder: str, key: str) -> tuple[str, ...]:
    """Look in the dataset, then among VOC's lists of every year, then in the working folder."""
    view, direct = context.view, resolved(folder, name)
    if view.is_file(direct):
        return (direct,)
    if view.is_folder(direct):
        raise DataError(
            f"dataset.{key} must name a file, but {direct} is a folder. Open it by itself."
        )
    subfolders = context.survey(folder).folders
    set_folders = [path for path in subfolders if path.endswith(IMAGE_SET_FOLDERS)]
    for guesses in (
        [resolved(path, name) for path in set_folders],
        [resolved(path.rpartition("/ImageSets")[0], name) for path in set_folders],
        [resolved(_wrapped_dataset(context, folder) or folder, name)],
        view.storage.in_working_folder(name, folder),
    ):
        if found := tuple(filter(view.is_file, dict.fromkeys(guesses))):
            return found
    others = f", nor such a file in {listed(set_folders)}" if set_folders else ""
    raise DataError(f"dataset.{key} is {name!r}, but there is no {direct}{others}.")
