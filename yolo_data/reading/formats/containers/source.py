"""Finding and reading a split of tar shards or Parquet files."""

from __future__ import annotations

import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterator, Sequence

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index import Index
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Note
from yolo_data.index.parts import split_of
from yolo_data.reading.builder import IndexBuilder
from yolo_data.reading.discovery.braces import expanded
from yolo_data.reading.discovery.folders import is_under
from yolo_data.reading.discovery.splits import choose_split, dataset_root
from yolo_data.reading.formats.containers import parquet_files, series, tar_shards
from yolo_data.reading.formats.containers.classes import Classes, classes_of, stated_rules
from yolo_data.reading.formats.containers.contents import Contents, Member
from yolo_data.reading.formats.shapes import ImageShapes, labels_from, skeleton_of
from yolo_data.reading.formats.signatures import PARQUET, SHARDS
from yolo_data.reading.formats.yolo import Manifest
from yolo_data.reading.formats.yolo.label_rows import LabelRules, parse_labels
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.reading.source import Listing, ScanInputs, described, unlabelled
from yolo_data.storage import files
from yolo_data.storage.containers import Container
from yolo_data.support.parallel import map_with_progress

_READERS = {SHARDS.key: tar_shards.read_shard, PARQUET.key: parquet_files.read_file}


@dataclass(frozen=True)
class ContainerSource:
    format: str
    places: tuple[str, ...]  # The files of this split, in their order.
    all_files: tuple[str, ...]  # Those of every split, which share one list of names.
    root: str
    is_whole: bool
    box_format: str
    is_found: bool = False  # In a folder. Files that were named are all that the user wants.
    manifest: str = ""  # The one that named the files.

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole, most=1)

    def scan_inputs(self) -> ScanInputs:
        rules, name_files = stated_rules(self.all_files, self.root, self.manifest)
        gaps = series.gaps_in(self.places) if self.is_found else []

        def listing(task: str) -> Listing:
            read = partial(self._index, rules, gaps, task)
            return listing_of_containers(self.places, name_files, read)

        return ScanInputs([*self.all_files, *name_files], (rules, gaps), listing)

    def _index(self, rules: LabelRules, gaps: list[Note], task: str) -> Index:
        stamps = _each(files.stamp_of, self.places)
        contents = _each(partial(_contents, self.format, self.box_format, task), self.places)

        def all_labels() -> list[Any]:
            others = _each(
                partial(self._labels_in, task), [p for p in self.all_files if p not in self.places]
            )
            labels = [member.labels for own in contents for member in own.members]
            return labels + [each for own in others for each in own]

        tables = self.all_files if self.format == PARQUET.key else ()
        classes = classes_of(rules, dict(zip(tables, _each(_declared_names, tables))), all_labels)
        builder = IndexBuilder(task)
        containers: list[Container] = []
        for stamp, own in zip(stamps, contents):
            for member in own.members:
                number, offset, length = member.span
                span = (len(containers) + number, offset, length)
                version = (container_version(*stamp[1:]), offset)
                builder.add(
                    member.path, member.image, span, version, _labels(member, classes, task)
                )
            builder.notes += own.notes
            containers += own.containers
        return builder.index(
            self.root,
            self.origin,
            classes.rules.names,
            class_count=len(classes.by_id),
            last_notes=gaps,
            label_places=self.places,
            containers=containers,
            skeleton=_skeleton_in(contents, rules.skeleton, task),
            stated_channels=rules.channels,
        )

    def _labels_in(self, task: str, path: str) -> Sequence[Any]:
        if self.format == SHARDS.key:
            return [
                each.labels for each in _contents(self.format, self.box_format, task, path).members
            ]
        with _reading(path) as size:
            return parquet_files.read_labels(path, size, self.box_format, task)


def in_file(key: str, path: str, box_format: str) -> ContainerSource:
    return ContainerSource(key, (path,), (path,), os.path.dirname(path), True, box_format)


def in_pattern(pattern: str, box_format: str) -> ContainerSource:
    """Read the files whole. Shards take their classes from all splits of their dataset."""
    places = tuple(expanded(pattern))
    for file in (places[0], places[-1]):  # A mistyped range then costs no time.
        if not files.exists(file):
            raise DataError(f"{pattern} names {file}, which does not exist. Correct the braces.")
    key, root = _key_of(places[0]), dataset_root(os.path.dirname(pattern.partition("{")[0]))
    all_files = places
    if key == SHARDS.key and files.can_list(root):
        splits = series.by_split(root, series.files_under(root, ".tar"))
        in_splits = tuple(file for split_files in splits.values() for file in split_files)
        all_files = in_splits if set(places) <= set(in_splits) else places
    return ContainerSource(key, places, all_files, root, True, box_format)


def in_folder(key: str, folder: str, split: str, box_format: str) -> ContainerSource:
    found = series.files_under(folder, ".tar" if key == SHARDS.key else ".parquet")
    places = series.by_split(folder, found)
    chosen = choose_split(split, places, folder) if places else series.in_order(found)
    if places:
        series.refuse_several(folder, chosen)
    in_use = tuple(file for own in places.values() for file in own) or chosen
    return ContainerSource(key, chosen, in_use, dataset_root(folder), not places, box_format, True)


def in_manifest(manifest: Manifest, split: str, box_format: str) -> ContainerSource | None:
    """Return None unless the split's entries name shards or Parquet files, or folders of them."""
    entries = manifest.image_places(split)
    if not (places := series.files_at(entries)):
        return None
    all_files: list[str] = []
    for other in filter(split_of, manifest.content):
        with ignoring_bad_input():
            all_files += series.files_at(manifest.image_places(other))
    key, is_found = _key_of(places[0]), all(map(files.is_folder, entries))
    root = manifest.home if is_under(places[0], manifest.home) else os.path.dirname(places[0])
    in_use = tuple(dict.fromkeys([*all_files, *places]))
    return ContainerSource(key, places, in_use, root, False, box_format, is_found, manifest.path)


def _key_of(file: str) -> str:
    return SHARDS.key if file.lower().endswith(".tar") else PARQUET.key


def container_version(modified: Any, changed: Any) -> Any:
    """Fold a file's two times into one number. They may be arrays."""
    return modified ^ changed << 1


def listing_of_containers(
    places: tuple[str, ...], manifests: Sequence[str], read: Callable[[], Index]
) -> Listing:
    """Its images are unknown until it is read, so another split's inventory reads nothing."""
    no_labels: Any = None
    return Listing(
        [], no_labels, None, places, label_files=places, manifests=manifests, read_containers=read
    )


def _each(function: Callable[[str], Any], paths: Sequence[str]) -> list[Any]:
    return list(map_with_progress(function, paths, "Scanning", True, unit=" files", are_large=True))


def _contents(key: str, box_format: str, task: str, path: str) -> Contents:
    with _reading(path) as size:
        return _READERS[key](path, size, box_format, task)


def _declared_names(path: str) -> list[str]:
    with _reading(path) as size:
        return parquet_files.declared_names(path, size)


@contextmanager
def _reading(path: str) -> Iterator[int]:
    """Give a file's size. Any fault is an error, since a whole shard is too much to leave out."""
    try:
        if (size := files.stamp_of(path)[0]) <= 0:
            files.read(path, 0, 1)  # This says why.
        yield size
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Replace or remove it.") from None


def _skeleton_in(contents: Sequence[Contents], stated: Skeleton, task: str) -> Skeleton:
    labels = (member.labels for own in contents for member in own.members)
    named = skeleton_of((each for each in labels if isinstance(each, ImageShapes)), task)
    return named if named and named.names else stated


def _labels(member: Member, classes: Classes, task: str) -> ImageLabels:
    if member.labels is None:
        return unlabelled(member.path)
    if isinstance(member.labels, str):
        return parse_labels(member.labels, member.label_path, classes.rules, task)
    header = member.image.header
    class_ids = classes.by_id if member.labels.has_class_ids else classes.by_name
    return labels_from(member.label_path, member.labels, class_ids, header, "its image", task)
