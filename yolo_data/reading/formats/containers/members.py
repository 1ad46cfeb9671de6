"""Reading a split whose images lie in containers, such as tar shards and Parquet files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar, Union

from yolo_data.errors import DataError
from yolo_data.index.notes import Note
from yolo_data.reading.builder import Contents, InspectedImage, Item
from yolo_data.reading.formats.yolo.label_rows import LabelRules, parse_labels
from yolo_data.reading.formats.yolo.names import longest_of
from yolo_data.reading.labels.fields import class_name
from yolo_data.reading.labels.image_labels import ImageLabels, unlabelled
from yolo_data.reading.labels.shapes import (
    ImageShapes,
    count_class_ids,
    labels_from,
    skeleton_of,
    used_names,
)
from yolo_data.reading.stamps import Stamps
from yolo_data.storage.containers import Container
from yolo_data.storage.files import Storage
from yolo_data.support.parallel import map_with_progress

Result = TypeVar("Result")
MemberLabels = Union[str, ImageShapes, None]  # The text of YOLO rows, named shapes, or nothing.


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


class _Classes(NamedTuple):
    rules: LabelRules  # For YOLO rows. It holds the names, if there are any.
    by_id: dict[str, int]
    by_name: dict[str, int]  # An id that was written as text is here too.


@dataclass(frozen=True)
class ContainerImages(ABC):
    """The reader of a split of containers. A subclass parses one kind of file."""

    storage: Storage
    files: tuple[str, ...]  # Of this split, in their order.
    all_files: tuple[str, ...]  # Of every split, which share one list of classes.
    rules: LabelRules  # What a manifest or a list of names beside them states.
    box_format: str
    task: str
    notes: Sequence[Note] = ()  # On the files as a series.

    @abstractmethod
    def read_members(self, path: str, size: int) -> FileMembers:
        """Read the image headers and the labels in one file of `size` bytes."""

    def read_labels(self, path: str, size: int) -> list[MemberLabels]:
        """Read only the labels in one file."""
        return [member.labels for member in self.read_members(path, size).members]

    def declared_names(self) -> dict[str, tuple[str, ...]]:
        """Return the class names that each of `all_files` declares, if its kind of file can."""
        return {}

    def read(self, stamps: Stamps) -> Contents:
        file_stamps = _map_over_files(self.storage.stamp_of, self.files)
        parsed = self.read_each(self.read_members, self.files)
        labels = [member.labels for file in parsed for member in file.members]
        classes = self._classes(labels)

        def items() -> Iterator[Item | Note]:
            first_container = 0
            for (_, modified, changed), file in zip(file_stamps, parsed):
                file_version = container_version(modified, changed)
                for member in file.members:
                    container, offset, length = member.span
                    span, version = (
                        (first_container + container, offset, length),
                        (file_version, offset),
                    )
                    yield Item(
                        member.path, member.image, span, version, self._labels_of(member, classes)
                    )
                yield from file.notes
                first_container += len(file.containers)

        schema = classes.rules.schema._replace(class_count=len(classes.by_id))
        if self.task:
            named = skeleton_of(each for each in labels if isinstance(each, ImageShapes))
            if named.names:
                schema = schema._replace(skeleton=named)
        containers = [container for file in parsed for container in file.containers]
        return Contents(items(), schema, containers, notes=self.notes)

    def read_each(self, read: Callable[[str, int], Result], paths: Sequence[str]) -> list[Result]:
        """Call `read` with each path and its size.

        Any fault is an error and not a note, since a whole shard is too much to leave out.
        """

        def read_file(path: str) -> Result:
            try:
                size = self.storage.stamp_of(path)[0]
                if size <= 0:
                    self.storage.read(path, 0, 1)  # This says why.
                return read(path, size)
            except OSError as error:
                problem = f"Cannot read {path}: {error.strerror}."
                raise DataError(f"{problem} Replace or remove it.") from None

        return _map_over_files(read_file, paths)

    def _classes(self, labels: list[MemberLabels]) -> _Classes:
        """Take the classes that are stated, or else declared, or else used in any split."""
        remedy = "open each file by itself and join them with mix()"
        declared = longest_of(self.declared_names(), remedy)
        names = self.rules.names or declared
        if names:
            count = len(names)
        else:
            other_files = [path for path in self.all_files if path not in self.files]
            others = self.read_each(self.read_labels, other_files)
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
            return parse_labels(labels, path, classes.rules, self.task)
        class_ids = classes.by_id if labels.has_class_ids else classes.by_name
        return labels_from(path, labels, class_ids, member.image.header, self.task)


def container_version(modified: Any, changed: Any) -> Any:
    """Fold a file's two times into one number. They may be arrays."""
    return modified ^ changed << 1


def _used_classes(
    stated: LabelRules, labels: Sequence[MemberLabels]
) -> tuple[int, tuple[str, ...] | None]:
    """Return the number of classes that some labels use, and their names if any has one.

    Ids keep their numbers, and names follow them in alphabetical order.
    """
    shapes = [each for each in labels if isinstance(each, ImageShapes)]
    words = used_names(each for each in shapes if not each.has_class_ids)
    if all(word.lstrip("-").isdecimal() for word in words):
        words = set()
    count = stated.stated_class_count
    if not count:
        count = count_class_ids(used_names(shapes) - words)
        for text in labels:
            if isinstance(text, str):
                ids = (int(box[0]) for box in parse_labels(text, "", stated).boxes)
                count = max(count, max(ids, default=-1) + 1)
    names = tuple(dict.fromkeys([*map(str, range(count)), *sorted(words)]))
    return len(names), names if words else None


def _map_over_files(function: Callable[[str], Result], paths: Sequence[str]) -> list[Result]:
    return list(map_with_progress(function, paths, "Scanning", True, unit=" files", are_large=True))
