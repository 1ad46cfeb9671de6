"""Shards that `export` has packed together with their index, so that opening them needs no scan."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.index.geometry import ARRAYS as _SHAPE_ARRAYS
from yolo_data.index.geometry import Geometry
from yolo_data.index.parts import Part
from yolo_data.reading.bands import with_measured_values
from yolo_data.reading.discovery.folders import names_in
from yolo_data.reading.discovery.splits import choose_split
from yolo_data.reading.formats.containers.pack_files import (
    INDEX_ARRAYS,
    MANIFEST,
    WHOLE_STEM,
    are_sound_shapes,
    arrays_in,
    has_coco,
    ids_in,
    ids_name,
    is_sound_index,
    marks_in,
    marks_name,
    splits_in,
)
from yolo_data.reading.formats.containers.source import container_version, listing_of_containers
from yolo_data.reading.formats.signatures import SHARDS
from yolo_data.reading.formats.yolo import Manifest
from yolo_data.reading.formats.yolo.label_rows import LabelRules
from yolo_data.reading.missing_shapes import notes_on_left_out
from yolo_data.reading.source import Listing, ScanInputs, described
from yolo_data.reading.stamps import Stamps, packed
from yolo_data.storage.containers import ByteRanges
from yolo_data.storage.files import is_file


def is_pack(folder: str) -> bool:
    """Once other shards have been added to it, a pack is scanned like any folder of them."""
    splits = splits_in(folder)
    known = {name for shards in splits.values() for name in shards}
    return bool(splits) and known >= {name for name in names_in(folder) if name.endswith(".tar")}


def in_folder(folder: str, split: str) -> PackSource:
    splits = splits_in(folder)
    stem = (
        WHOLE_STEM if WHOLE_STEM in splits else choose_split(split, {s: s for s in splits}, folder)
    )
    places = tuple(os.path.join(folder, name) for name in splits[stem])
    return PackSource(places, tuple(splits[stem].values()), folder, stem)


@dataclass(frozen=True)
class PackSource:
    places: tuple[str, ...]
    sizes: tuple[int, ...]  # That the shards had when they were packed.
    root: str
    stem: str
    format = SHARDS.key

    @property
    def is_whole(self) -> bool:
        return self.stem == WHOLE_STEM

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole, most=1)

    @property
    def _shape_file(self) -> str:
        return os.path.join(self.root, f"{self.stem}.shapes.npz")

    @property
    def _marks_file(self) -> str:
        return os.path.join(self.root, marks_name(self.stem))

    def scan_inputs(self) -> ScanInputs:
        names = (f"{self.stem}.index.npz", "data.yaml", MANIFEST)
        pack_files = [os.path.join(self.root, name) for name in names]
        index_file, data_yaml = pack_files[:2]
        if is_file(self._shape_file):
            pack_files.append(self._shape_file)
        if has_coco(self.root, self.stem):
            pack_files.append(os.path.join(self.root, ids_name(self.stem)))
        if is_file(self._marks_file):
            pack_files.append(self._marks_file)
        rules = Manifest.read(data_yaml).label_rules() if is_file(data_yaml) else LabelRules()

        def listing(task: str) -> Listing:
            read = partial(self._index, index_file, rules, task)
            return listing_of_containers(self.places, pack_files, read)

        return ScanInputs([*self.places, *pack_files], rules, listing)

    def _index(self, file: str, rules: LabelRules, task: str) -> Index:
        stamps = Stamps(packed(self.places))
        for path, size, packed_size in zip(self.places, stamps.sizes, self.sizes):
            if size != packed_size:
                found = f"has {size} bytes in place of {packed_size}" if size >= 0 else "is missing"
                raise DataError(
                    f"{path} {found}. Copy it again. If you changed it on purpose, remove "
                    f"{MANIFEST}, and the shards are scanned."
                )
        arrays = arrays_in(file, INDEX_ARRAYS, partial(is_sound_index, sizes=np.array(self.sizes)))
        member_names, box_counts = arrays.pop("member_names"), arrays.pop("box_counts")
        used = int(arrays["box_rows"][:, 0].max(initial=-1)) + 1
        count = rules.stated_class_count or used
        names = rules.names or tuple(map(str, range(count)))
        if used > len(names):
            raise DataError(
                f"{self.root}/data.yaml has {len(names)} classes, but the shards use {used}."
            )
        shard_ids, (_, modified, changed) = arrays["spans"][:, 0], stamps.values.T
        ids = None
        if has_coco(self.root, self.stem):
            ids = ids_in(self.root, self.stem, len(names), len(shard_ids))
        part = Part.as_read(self.root, self.origin, names, ids, [*map(ByteRanges, self.places)])
        if is_file(self._marks_file):
            part = replace(part, marks=marks_in(self._marks_file, len(names)))
        index = Index(
            **arrays,
            **_paths(member_names, shard_ids, self.places),
            versions=np.column_stack(
                [container_version(modified, changed)[shard_ids], arrays["spans"][:, 1]]
            ),
            box_offsets=np.append(0, np.cumsum(box_counts)),
            part_ids=np.zeros(len(shard_ids), np.int64),
            part_rows=np.arange(len(shard_ids)),
            parts=(replace(part, stated_channels=rules.channels),),
            names=names,
            notes=(),
            polygon_count=0,
            origin=self.origin,
            label_places=self.places,
            has_names=bool(rules.names),
            geometry=self._geometry(len(arrays["box_rows"]), rules, task) if task else None,
        )
        index = with_measured_values(index)
        if task != "segment":
            return index
        return replace(index, notes=(*notes_on_left_out(index, np.arange(len(index.box_rows))),))

    def _geometry(self, box_count: int, rules: LabelRules, task: str) -> Geometry:
        if not is_file(self._shape_file):
            return replace(Geometry.empty(box_count), task=task)
        are_sound = partial(are_sound_shapes, box_count=box_count)
        arrays = arrays_in(self._shape_file, _SHAPE_ARRAYS, are_sound)
        skeleton = rules.skeleton_of(arrays["keypoints"].shape[1])
        return Geometry(task, **arrays, skeleton=skeleton)


def _paths(names: np.ndarray, shard_ids: np.ndarray, shards: Sequence[str]) -> dict[str, Any]:
    """Put each shard's path before the names of its members, a whole shard at a time."""
    starts = np.append(0, np.flatnonzero(names == 0) + 1)
    edges = starts[np.searchsorted(shard_ids, range(len(shards) + 1))].tolist()
    prefixes = [os.fsencode(shard + "/") for shard in shards]
    joined = bytearray()
    for prefix, start, stop in zip(prefixes, edges, edges[1:]):
        if start < stop:
            joined += prefix + names[start : stop - 1].tobytes().replace(b"\0", prefix)
    lengths = np.diff(starts) - 1 + np.array(list(map(len, prefixes)))[shard_ids]
    return {
        "path_bytes": np.frombuffer(joined, np.uint8),
        "path_offsets": np.append(0, np.cumsum(lengths)),
    }
