"""The base of the formats whose annotation files each describe many images."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Iterable, NamedTuple, Sequence

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header
from yolo_data.reading.builder import Schema
from yolo_data.reading.discovery.image_lists import distinct_images
from yolo_data.reading.discovery.manifest import manifests_in, name_files_near, stated_classes
from yolo_data.reading.discovery.names import split_in_path, split_word_in
from yolo_data.reading.discovery.roots import dataset_root
from yolo_data.reading.discovery.splits import PathsBySplit, annotations_by_split, find_split
from yolo_data.reading.discovery.view import Survey, memoized
from yolo_data.reading.discovery.written_paths import located_images, normalised
from yolo_data.reading.formats.base import Claim, Format, Layout, ReadContext, ScanInputs, Source
from yolo_data.reading.labels.image_labels import ImageLabels
from yolo_data.reading.labels.shapes import (
    ImageShapes,
    count_class_ids,
    labels_from,
    number_classes,
    skeleton_of,
    used_names,
)
from yolo_data.reading.scan import Listing, LooseImages
from yolo_data.support.wording import listed


class ImageEntry(NamedTuple):
    written_path: str
    subset: str  # The tool's name for its split, if any.
    labelled: ImageShapes


class AnnotationFile(NamedTuple):
    entries: Sequence[ImageEntry]
    names: Sequence[str] = ()  # The classes that it declares, in their order.


class FilePerSplit(Format):
    """A subclass writes `read`. A file's split is in its path, or else in each of its entries.

    Its classes are those that the files declare, and then the other names that they use, sorted.
    """

    layout = Layout.FILE_PER_SPLIT

    def read(self, context: ReadContext, path: str) -> AnnotationFile:
        raise NotImplementedError

    def split_hints(self, context: ReadContext, path: str) -> Iterable[tuple[str, str]]:
        """Yield subsets and written paths of entries, either of which may be empty.

        This is asked even when the label cache still holds, so a search of the text pays.
        """
        entries = _read_once(context, self, path).entries
        return ((entry.subset, entry.written_path) for entry in entries)

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        return self.claim_to(self.unpaired_files(context, survey))

    def in_folder(self, context: ReadContext, folder: str, split: str) -> Source:
        all_files = _train_first(set(self.claim(context, context.survey(folder)).files), folder)
        by_path = annotations_by_split(folder, all_files)
        by_split = by_path or _files_by_subset(context, self, all_files)
        found = find_split(split, by_split, folder, whole=all_files)
        root, subset = dataset_root(context.view, folder), "" if by_path else found.name
        return Source(self, found.paths, root, found.is_whole, all_files, subset)

    def in_file(self, context: ReadContext, path: str) -> Source:
        """Read a file whole, with the classes of its namesakes in the other splits' folders."""
        view, (folder, name) = context.view, os.path.split(path)
        root, files = dataset_root(view, folder), {path}
        if root != folder:
            split_folders = filter(split_word_in, view.names_in(root))
            files.update(filter(view.is_file, (os.path.join(root, f, name) for f in split_folders)))
        return Source(self, (path,), root, is_whole=True, class_files=_train_first(files, root))

    def scan_inputs(self, context: ReadContext, source: Source) -> ScanInputs:
        name_files = name_files_near(context.view, _folders_of(source), source.root)
        manifests = manifests_in(context.view, source.root)
        if manifests:
            name_files.append(manifests[0].path)
        files = [*source.class_files, *name_files]
        return ScanInputs(files, (), lambda: self._listing(context, source, name_files))

    def _listing(self, context: ReadContext, source: Source, name_files: list[str]) -> Listing:
        view, task = context.view, context.task
        files = [_read_once(context, self, path) for path in source.class_files]
        found, entries_of = [], defaultdict(list)
        file_of: dict[str, str] = {}  # The annotation file of each image.
        for path in source.paths:
            for image, entry in self._locate_images(context, source, path):
                if file_of.setdefault(image, path) != path:
                    raise DataError(f"{file_of[image]} and {path} both describe {image}. Name one.")
                found.append(image)
                entries_of[image].append(entry)
        images, repeats = distinct_images(found, listed(source.paths))

        all_shapes = [entry.labelled for file in files for entry in file.entries]
        has_class_ids = all(shapes.has_class_ids for shapes in all_shapes)
        if has_class_ids:
            names = stated_classes(view, source.root, (), _folders_of(source)).rules.names
            count = len(names) if names else count_class_ids(used_names(all_shapes))
            class_ids = {str(class_id): class_id for class_id in range(count)}
        else:
            declared = [name for file in files for name in file.names if name]
            names, class_ids = number_classes(all_shapes, declared)
        skeleton = skeleton_of(all_shapes) if task else None
        if skeleton and not skeleton.names:
            manifests = manifests_in(view, source.root)
            skeleton = manifests[0].label_rules().skeleton if manifests else None

        def labels_of(number: int, header: Header) -> ImageLabels:
            file, entries = file_of[images[number]], entries_of[images[number]]
            first = entries[0]
            shapes = [shape for entry in entries for shape in entry.labelled.shapes]
            joined = first.labelled._replace(shapes=shapes)
            return labels_from(file, joined, class_ids, header, task, first.written_path)

        schema = Schema(names, len(class_ids), skeleton)
        reader = LooseImages(context.storage, images, labels_of, schema)
        manifests_used = name_files if has_class_ids else []
        return Listing(reader, source.paths, source.paths, manifests_used, repeats)

    def _locate_images(
        self, context: ReadContext, source: Source, file: str
    ) -> Iterable[tuple[str, ImageEntry]]:
        """Yield each of a file's entries of the split, after the path at which its image lies."""
        by_subset = defaultdict(list)
        for entry in _read_once(context, self, file).entries:
            if not source.subset or source.subset == _split_of(entry.subset, entry.written_path):
                by_subset[entry.subset].append(entry)
        split = source.subset or split_in_path(file, source.root)
        for subset, entries in by_subset.items():
            base_folders = [
                os.path.join(top, subfolder)
                for top in (os.path.dirname(file), source.root)
                for subfolder in (os.path.join("images", subset), subset, "", "images")
            ]
            written = [entry.written_path for entry in entries]
            images = located_images(context.view, written, base_folders, source.root, split)
            yield from zip(images, entries)


@memoized
def _read_once(context: ReadContext, format: FilePerSplit, path: str) -> AnnotationFile:
    return format.read(context, path)


@memoized
def _files_by_subset(
    context: ReadContext, format: FilePerSplit, files: tuple[str, ...]
) -> PathsBySplit:
    by_split: PathsBySplit = defaultdict(tuple)
    for file in files:
        splits = {_split_of(*hint) for hint in set(format.split_hints(context, file))}
        for split in sorted(filter(None, splits)):
            by_split[split] += (file,)
    return dict(by_split)


def _folders_of(source: Source) -> list[str]:
    return [os.path.dirname(file) for file in source.class_files]


def _train_first(files: set[str], top: str) -> tuple[str, ...]:
    return tuple(sorted(files, key=lambda file: (split_in_path(file, top) != "train", file)))


def _split_of(subset: str, written_path: str) -> str | None:
    """Return the split of an entry."""
    folder = os.path.dirname(normalised(written_path))
    return split_word_in(subset) or split_in_path(folder, is_exact=True)
