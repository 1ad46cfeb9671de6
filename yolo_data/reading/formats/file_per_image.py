"""The base of the formats that have a label file for each image."""

from __future__ import annotations

import re
from typing import Iterable, Mapping, Sequence

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.reading.builder import Schema
from yolo_data.reading.discovery.image_lists import (
    distinct_images,
    folder_of_image_set,
    images_at,
    images_in_sets,
    is_image_set,
    is_list_of_paths,
)
from yolo_data.reading.discovery.names import is_image_name
from yolo_data.reading.discovery.pairing import LabelFinder
from yolo_data.reading.discovery.roots import dataset_root, folder_of_images
from yolo_data.reading.discovery.splits import (
    PathsBySplit,
    find_split,
    image_sets_by_split,
    images_by_split,
)
from yolo_data.reading.discovery.view import Survey, memoized
from yolo_data.reading.formats.base import (
    Claim,
    Format,
    LabelFile,
    Layout,
    ReadContext,
    ScanInputs,
    Source,
    format_of_most,
    head_for_patterns,
)
from yolo_data.reading.labels.image_labels import ImageLabels, unlabelled
from yolo_data.reading.labels.shapes import ImageShapes, labels_from, number_classes, skeleton_of
from yolo_data.reading.scan import Listing, LooseImages
from yolo_data.support import limits
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import listed


class FilePerImage(Format):
    """A label file has its image's name, with the one suffix in `suffixes`.

    A subclass writes `parse`. Its classes are the names that any split uses, in sorted order.
    """

    layout = Layout.FILE_PER_IMAGE
    label_folders: tuple[str, ...] = ()  # Each may stand for `images` in an image's path.
    mismatch = "has another format"  # What an error says of a file that `parse` gives None for.

    def parse(self, file: LabelFile, task: str) -> ImageShapes | None:
        """Return the named shapes of one image, or None for a file of another format."""
        raise NotImplementedError

    def parse_member(self, context: ReadContext, file: LabelFile) -> ImageShapes | None:
        head = head_for_patterns(
            file.path, lambda size: file.content[:size].decode("utf-8-sig", "replace")
        )
        is_foreign = head.strip() and not self.recognises(file.path, head)
        return None if is_foreign else self.parse(file, context.task)

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        files = self.paired_files(context, survey)
        return self.claim_to(files, f"has the name of an image and holds {self.title}")

    def in_folder(self, context: ReadContext, folder: str, split: str) -> Source:
        image_sets = image_sets_by_split(context.view, context.survey(folder).folders, split)
        by_split = image_sets or images_by_split(context.view, folder, split)
        return self._source(context, folder, by_split, split)

    def in_file(self, context: ReadContext, path: str) -> Source:
        """Read a list of ids, or the one image that a label file belongs to."""
        if path.lower().endswith(".txt") and not is_image_set(path):
            raise DataError(f"{path} holds one image's {self.title}. Name the dataset's folder.")
        root = dataset_root(context.view, folder_of_image_set(path))
        return Source(self, (path,), root, is_whole=True)

    def label_finder(self, context: ReadContext, root: str) -> LabelFinder:
        def has_format(files: Sequence[str]) -> bool:
            return format_of_most(context, files) is self

        return LabelFinder(context.view, root, self.suffixes[0], self.label_folders, has_format)

    def scan_inputs(self, context: ReadContext, source: Source) -> ScanInputs:
        images, repeats = distinct_images(self._images(context, source), listed(source.paths))
        pairing = self.label_finder(context, source.root).pair(images)
        notes = [*repeats, *pairing.notes]
        label_files = list(filter(None, pairing.label_files))
        # One list of names serves all splits. A file with no image, such as a backup, has no say.
        in_any_split = filter(None, _label_file_by_image(context, self, source.root).values())
        class_files = tuple(sorted({*in_any_split, *label_files}))

        def listing() -> Listing:
            parsed = _parse_files(context, self, class_files)
            reader = self._reader(context, images, pairing.label_files, parsed)
            return Listing(reader, label_files, pairing.folders, notes=notes)

        return ScanInputs(class_files, (notes, "\n".join(images), pairing.label_files), listing)

    def _source(
        self, context: ReadContext, folder: str, by_split: PathsBySplit, split: str
    ) -> Source:
        whole = () if by_split else [folder_of_images(context.view, folder)]
        found = find_split(split, by_split, folder, whole)
        return Source(self, found.paths, dataset_root(context.view, folder), found.is_whole)

    def _images(self, context: ReadContext, source: Source) -> Iterable[str]:
        view, first = context.view, source.paths[0]
        if is_image_set(first) or (first.endswith(".txt") and not is_list_of_paths(view, first)):
            return images_in_sets(view, source.paths)
        if self.has_suffix(first) and not first.lower().endswith(".txt"):
            label_files = _label_file_by_image(context, self, source.root)
            return (image for image, file in label_files.items() if file == first)
        return images_at(view, source.paths, source.root)[0]

    def _reader(
        self,
        context: ReadContext,
        images: list[str],
        label_files: Sequence[str | None],
        parsed: Mapping[str, ImageShapes | None],
    ) -> LooseImages:
        """`label_files` has each image's file, if any, and `parsed` has the files of all splits."""
        task, all_shapes = context.task, list(filter(None, parsed.values()))
        names, class_ids = number_classes(all_shapes)
        keypoint_names = skeleton_of(all_shapes).names if task else ()
        # LabelMe's points come in the order in which they were clicked.
        skeleton = Skeleton.of_lists([sorted(keypoint_names, key=_with_padded_numbers)])

        def labels_of(number: int, header: Header) -> ImageLabels:
            path = label_files[number]
            if path is None:
                return unlabelled(images[number])
            shapes = parsed[path]
            if shapes is None:
                raise DataError(f"{path} {self.mismatch}.")
            return labels_from(path, shapes, class_ids, header, task)

        return LooseImages(context.storage, images, labels_of, Schema(names, skeleton=skeleton))


@memoized
def _label_file_by_image(
    context: ReadContext, format: FilePerImage, root: str
) -> dict[str, str | None]:
    """Pair every image of a dataset."""
    images = sorted(filter(is_image_name, context.view.files_under(root, [])))
    return dict(zip(images, format.label_finder(context, root).pair(images).label_files))


@memoized
def _parse_files(
    context: ReadContext, format: FilePerImage, files: tuple[str, ...]
) -> dict[str, ImageShapes | None]:
    def parse(path: str) -> ImageShapes | None:
        content = context.storage.read_bytes(path, limits.LABEL_FILE_BYTES)
        return format.parse(LabelFile(path, content), context.task)

    return dict(zip(files, map_with_progress(parse, files, "Reading", holds_gil=True)))


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
