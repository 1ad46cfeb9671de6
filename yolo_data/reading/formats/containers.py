"""The base of the formats whose files are containers of both images and labels."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar, Union

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.builder import Contents, InspectedImage, Item
from yolo_data.reading.discovery.manifest import (
    LabelRules,
    Manifest,
    Names,
    agreed_names,
    stated_classes,
)
from yolo_data.reading.discovery.names import is_image_name, is_under, split_in_path, split_word_in
from yolo_data.reading.discovery.roots import dataset_root
from yolo_data.reading.discovery.splits import PathsBySplit, containers_by_split, find_split
from yolo_data.reading.discovery.view import DatasetView, Survey, memoized
from yolo_data.reading.discovery.written_paths import expanded, is_pattern
from yolo_data.reading.formats.base import (
    Claim,
    Format,
    Layout,
    Rank,
    ReadContext,
    ScanInputs,
    Source,
)
from yolo_data.reading.formats.yolo import count_classes, parse_labels
from yolo_data.reading.labels.fields import class_name
from yolo_data.reading.labels.image_labels import ImageLabels, unlabelled
from yolo_data.reading.labels.shapes import (
    ImageShapes,
    count_class_ids,
    labels_from,
    number_classes,
    skeleton_of,
    used_names,
)
from yolo_data.reading.scan import Listing
from yolo_data.reading.stamps import Stamps
from yolo_data.storage.containers import Container
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.wording import listed

Result = TypeVar("Result")
MemberLabels = Union[str, ImageShapes, None]  # The text of YOLO rows, named shapes, or nothing.
_NUMBERED = re.compile(
    r"(?:(?:\A|[-_])(?!(?:19|20)\d\d(?:\d{4})?\.)\d+|(?<!\d)0\d+)"  # Not a year or a date.
    r"(?:-of-\d+[-\w]*)?\.(?:parquet|tar|tar\.gz|tgz)\Z"
)
_ONE_OF_SEVERAL = re.compile(r"(.*?)[0-9]+-of-([0-9]{1,9})[^/]*")


class Member(NamedTuple):
    """An image in a container. Its labels get their class ids once all files have been read."""

    path: str  # That of the file, followed by the image's name in it.
    image: InspectedImage
    span: tuple[int, int, int]  # A position in `FileMembers.containers`, an offset and a length.
    label_path: str
    labels: MemberLabels


class FileMembers(NamedTuple):
    members: list[Member]
    containers: list[Container]
    notes: list[Note]


class ContainerFormat(Format):
    """A subclass writes `read_members`."""

    layout = Layout.CONTAINERS
    takes_box_format = True
    declares_names = False  # Whether its files can, so that `declared_names` must be asked.

    def read_members(self, context: ReadContext, path: str, size: int) -> FileMembers:
        """Read the image headers and the labels in one file of `size` bytes."""
        raise NotImplementedError

    def read_labels(self, context: ReadContext, path: str, size: int) -> list[MemberLabels]:
        """Read only the labels in one file."""
        return [member.labels for member in self.read_members(context, path, size).members]

    def declared_names(self, context: ReadContext, path: str, size: int) -> Names:
        raise NotImplementedError

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        """Yield to loose images, unless only the containers' paths name splits."""

        def name_splits(paths: Iterable[str]) -> bool:
            return any(split_in_path(path, survey.folder) for path in paths)

        files = survey.files_with(self.suffixes)
        if not files:
            return self.claim_to([], "was found")
        is_series = any(map(is_numbered, files))
        is_whole_dataset = is_series and name_splits(files)
        if survey.image_folders and (name_splits(survey.image_folders) or not is_whole_dataset):
            return Claim(self, Rank.ON_REQUEST, files, "The folder has loose images.")
        return Claim(self, Rank.NUMBERED_CONTAINERS if is_series else Rank.CONTAINERS, files)

    def in_folder(self, context: ReadContext, folder: str, split: str) -> Source:
        all_files = _files_under(context.view, folder, self.suffixes)  # They may lie at any depth.
        by_split = containers_by_split(folder, all_files)
        found = find_split(split, by_split, folder, whole=all_files)
        if by_split:
            _refuse_several_datasets(folder, found.paths)
        root, class_files = dataset_root(context.view, folder), _joined(by_split) or found.paths
        return Source(self, found.paths, root, found.is_whole, class_files, is_whole_series=True)

    def in_file(self, context: ReadContext, path: str) -> Source:
        """Read one file, or those of a pattern, whole."""
        view = context.view
        if not is_pattern(view, path):
            return Source(self, (path,), os.path.dirname(path), is_whole=True, class_files=(path,))
        files = tuple(expanded(view, path))
        for file in (files[0], files[-1]):  # A mistyped range then costs no time.
            if not view.exists(file):
                raise DataError(f"{path} names {file}, which does not exist. Correct the braces.")
        root, class_files = dataset_root(view, os.path.dirname(path.partition("{")[0])), files
        if not self.declares_names and view.can_list(root):
            in_splits = _joined(containers_by_split(root, _files_under(view, root, self.suffixes)))
            if set(files) <= set(in_splits):  # Then all splits must number their classes alike.
                class_files = in_splits
        return Source(self, files, root, is_whole=True, class_files=class_files)

    def in_manifest(self, context: ReadContext, manifest: Manifest, split: str) -> Source | None:
        entries = manifest.paths_of(split)
        files = _containers_at(context, entries)
        if not files or not self.has_suffix(files[0]):
            return None
        class_files: list[str] = []
        for other in manifest.splits:
            with ignoring_bad_input():
                class_files += _containers_at(context, manifest.paths_of(other))
        return Source(
            self,
            files,
            manifest.folder if is_under(files[0], manifest.folder) else os.path.dirname(files[0]),
            is_whole=False,
            class_files=tuple(dict.fromkeys([*class_files, *files])),
            manifest=manifest.path,
            is_whole_series=all(map(context.view.is_folder, entries)),
        )

    def scan_inputs(self, context: ReadContext, source: Source) -> ScanInputs:
        folders = list(dict.fromkeys(map(os.path.dirname, source.class_files)))
        stated = stated_classes(context.view, source.root, folders, folders, source.manifest)
        gaps = _gaps_in(context.view, source.paths) if source.is_whole_series else []
        reader = _ContainerReader(self, context, source, stated.rules, gaps)
        listing = Listing(reader, source.paths, source.paths, stated.files)
        files = [*source.class_files, *stated.files]
        return ScanInputs(files, (stated.rules, gaps), lambda: listing)


def is_numbered(path: str) -> bool:
    """Tell a shard, such as `train-000000.tar`, from a backup that lies beside a dataset."""
    return bool(_NUMBERED.search(os.path.basename(path)))


def container_version(modified: Any, changed: Any) -> Any:
    """Fold a file's two times into one number. They may be arrays."""
    return modified ^ changed << 1


# Finding the files


@memoized
def _files_under(view: DatasetView, folder: str, suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Find files at any depth, and put `shard-2.tar` before `shard-10.tar`."""

    def with_numbers(path: str) -> list[int | str]:
        parts = re.split("([0-9]+)", path)  # Every second one is a number.
        return [int(part) if position % 2 else part for position, part in enumerate(parts)]

    files = (path for path in view.files_under(folder, []) if path.lower().endswith(suffixes))
    return tuple(sorted(files, key=with_numbers))


@memoized
def _containers_at(context: ReadContext, entries: tuple[str, ...]) -> tuple[str, ...]:
    """Expand folders and patterns. Give nothing if an entry is another file, or has images."""
    view = context.view
    files: list[str] = []
    suffixes = context.suffixes_of(Layout.CONTAINERS)
    for entry in entries:
        found: Sequence[str] = ()
        if not view.is_folder(entry):
            found = expanded(view, entry)
        elif _starts_with_containers(view, entry, suffixes):
            # The first kind in the table is read, since img2dataset puts a table beside each shard.
            found = next(filter(None, (_files_under(view, entry, (each,)) for each in suffixes)))
        if not found or not found[0].lower().endswith(suffixes):
            return ()
        files += found
    return tuple(dict.fromkeys(files))


def _starts_with_containers(view: DatasetView, folder: str, suffixes: tuple[str, ...]) -> bool:
    """Tell whether a walk through a folder meets containers before it meets loose images."""
    for _, names in view.walk(folder, []):
        if any(map(is_image_name, names)):
            return False
        if any(name.lower().endswith(suffixes) for name in names):
            return True
    return False


def _joined(by_split: PathsBySplit) -> tuple[str, ...]:
    return tuple(file for files in by_split.values() for file in files)


def _refuse_several_datasets(folder: str, files: Sequence[str]) -> None:
    """Folders above one split's files may be versions of one another, as on Hugging Face's hub."""
    datasets = set()
    for file in files:
        parts = file[len(folder) :].split(os.sep)
        depth = next(depth for depth, part in enumerate(parts) if split_word_in(part))
        datasets.add(folder + os.sep.join(parts[:depth]))
    if len(datasets) > 1:
        raise DataError(f"{folder} holds several datasets: {listed(sorted(datasets))}. Name one.")


def _gaps_in(view: DatasetView, files: Sequence[str]) -> list[Note]:
    """Note the missing and the compressed files of a series. Refuse files of two versions."""
    series: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        if match := _ONE_OF_SEVERAL.fullmatch(file):
            series[match[1]][int(match[2])].append(file)  # By prefix, then by the stated total.
    notes = []
    for by_total in series.values():
        (total, found), *others = by_total.items()
        if others or len(found) > total:
            other = others[0][1][0] if others else found[1]
            raise DataError(
                f"{found[0]} and {other} may belong to different versions of the dataset. Remove "
                "the files of the older one."
            )
        if len(found) < total:
            detail = f"{len(found)} of {total} found"
            notes.append(Note(Kind.MISSING_SHARD, found[0], detail=detail))
    for folder in dict.fromkeys(map(os.path.dirname, files)):
        names = set(view.names_in(folder))
        for name in sorted(filter(is_numbered, names)):
            if re.sub(r"\.(?:tar\.gz|tgz)\Z", ".tar", name) not in names:
                notes.append(Note(Kind.COMPRESSED_SHARD, os.path.join(folder, name)))
    return notes


# Reading them


class _Classes(NamedTuple):
    rules: LabelRules  # For YOLO rows. It holds the names, if there are any.
    by_id: dict[str, int]
    by_name: dict[str, int]  # An id that was written as text is here too.


@dataclass(frozen=True)
class _ContainerReader:
    format: ContainerFormat
    context: ReadContext
    source: Source
    rules: LabelRules  # What a manifest or a list of names beside the files states.
    notes: Sequence[Note]  # On the files as a series.

    def read(self, stamps: Stamps) -> Contents:
        file_stamps = _map_over_files(self.context.storage.stamp_of, self.source.paths)
        parsed = self._read_each(self.format.read_members, self.source.paths)
        all_labels = [member.labels for file in parsed for member in file.members]
        classes = self._classes(all_labels)

        def items() -> Iterator[Item | Note]:
            first_container = 0
            for (_, modified, changed), file in zip(file_stamps, parsed):
                file_version = container_version(modified, changed)
                for member in file.members:
                    container, offset, length = member.span
                    span = (first_container + container, offset, length)
                    labels = self._labels_of(member, classes)
                    yield Item(member.path, member.image, span, (file_version, offset), labels)
                yield from file.notes
                first_container += len(file.containers)

        schema = classes.rules.schema._replace(class_count=len(classes.by_id))
        if self.context.task:
            named = skeleton_of(each for each in all_labels if isinstance(each, ImageShapes))
            if named.names:
                schema = schema._replace(skeleton=named)
        containers = [container for file in parsed for container in file.containers]
        return Contents(items(), schema, containers, notes=self.notes)

    def _read_each(
        self, read: Callable[[ReadContext, str, int], Result], paths: Sequence[str]
    ) -> list[Result]:
        """Call `read` with the context, and each path and its size.

        Any fault is an error and not a note, since a whole shard is too much to leave out.
        """

        def read_file(path: str) -> Result:
            try:
                size = self.context.storage.stamp_of(path)[0]
                if size <= 0:
                    self.context.storage.read(path, 0, 1)  # This says why.
                return read(self.context, path, size)
            except OSError as error:
                problem = f"Cannot read {path}: {error.strerror}."
                raise DataError(f"{problem} Replace or remove it.") from None

        return _map_over_files(read_file, paths)

    def _classes(self, labels: list[MemberLabels]) -> _Classes:
        """Take the classes that are stated, or else declared, or else used in any split."""
        files, declared = self.source.class_files, None
        if self.format.declares_names:
            by_file = dict(zip(files, self._read_each(self.format.declared_names, files)))
            declared = agreed_names(by_file, "open each file by itself and join them with mix()")
        names = self.rules.names or declared
        if names:
            count = len(names)
        else:
            other_files = [path for path in files if path not in self.source.paths]
            others = self._read_each(self.format.read_labels, other_files)
            all_labels = labels + [each for file in others for each in file]
            count, names = _used_classes(self.rules, all_labels)
        by_id = {str(class_id): class_id for class_id in range(count)}
        by_name = {class_name(name): class_id for class_id, name in enumerate(names or ())}
        return _Classes(replace(self.rules, names=names), by_id, {**by_id, **by_name})

    def _labels_of(self, member: Member, classes: _Classes) -> ImageLabels:
        labels, path = member.labels, member.label_path
        if labels is None:
            return unlabelled(member.path)
        if isinstance(labels, str):
            return parse_labels(labels, path, classes.rules, self.context.task)
        class_ids = classes.by_id if labels.has_class_ids else classes.by_name
        return labels_from(path, labels, class_ids, member.image.header, self.context.task)


def _used_classes(
    stated: LabelRules, labels: Sequence[MemberLabels]
) -> tuple[int, tuple[str, ...] | None]:
    """Return the number of classes that some labels use, and their names if any has one.

    Ids keep their numbers, and names follow them in alphabetical order.
    """
    shapes = [each for each in labels if isinstance(each, ImageShapes)]
    named = [each for each in shapes if not each.has_class_ids]
    if all(name.lstrip("-").isdecimal() for name in used_names(named)):
        named = []
    count = stated.stated_class_count
    if not count:
        in_rows = count_classes((("", each) for each in labels if isinstance(each, str)), stated)
        count = max(in_rows, count_class_ids(used_names(shapes) - used_names(named)))
    names, _ = number_classes(named, map(str, range(count)))
    return len(names), names if named else None


def _map_over_files(function: Callable[[str], Result], paths: Sequence[str]) -> list[Result]:
    return list(map_with_progress(function, paths, "Scanning", True, unit=" files", are_large=True))
