"""Shards that `export` has packed together with their index, so that opening them needs no scan.

`shards.json` lists each split's shards with their sizes, and names its index, an `.npz` file.
Any outlines and keypoints lie in a second one, which detection never reads.
"""

from __future__ import annotations

import io
import json
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.formats.containers.source import described_shards, listing_of_containers
from yolo_data.index.formats.signatures import SHARDS
from yolo_data.index.formats.yolo import Manifest
from yolo_data.index.formats.yolo.label_rows import LabelRules
from yolo_data.index.geometry.drawn import task_in_reading
from yolo_data.index.geometry.record import ARRAYS as _SHAPE_ARRAYS
from yolo_data.index.geometry.record import Geometry, Skeleton
from yolo_data.index.lacking_shapes import notes_on_left_out
from yolo_data.index.layout.folders import names_in
from yolo_data.index.layout.splits import choose_split
from yolo_data.index.parts import Part
from yolo_data.index.reader import ScanInputs
from yolo_data.index.record import Index
from yolo_data.index.stamps import Stamps, packed
from yolo_data.storage.containers import ByteRanges
from yolo_data.storage.files import is_file
from yolo_data.storage.textfiles import parse_json, read_bytes, read_text
from yolo_data.support import limits

FORMAT_VERSION = 1
WHOLE_STEM = "data"  # Of the files of a dataset without splits.
_MANIFEST, _MARK = "shards.json", "yolo_data_shards"
# The dtype of each array of an index, and the shape of one row.
_ARRAYS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "member_names": (np.uint8, ()),  # Each ends in a zero.
    "image_wh": (np.int64, (2,)),
    "orientations": (np.uint8, ()),
    "bands": (np.uint8, (3,)),
    "content_keys": (np.int64, ()),
    "spans": (np.int64, (3,)),  # The shard, in ascending order, the offset and the length.
    "box_counts": (np.int64, ()),
    "box_rows": (np.float32, (5,)),
}


def write_index(folder: Path, stem: str, arrays: Mapping[str, Any]) -> None:
    typed: Any = {
        name: np.asarray(arrays[name], dtype).reshape(-1, *row)
        for name, (dtype, row) in _ARRAYS.items()
    }
    np.savez(folder / f"{stem}.index.npz", **typed)


def write_shapes(folder: Path, stem: str, geometry: Geometry) -> None:
    arrays: Any = {name: getattr(geometry, name) for name in _SHAPE_ARRAYS}
    np.savez(folder / f"{stem}.shapes.npz", **arrays)


def write_manifest(folder: Path, shards: Mapping[str, Sequence[Path]]) -> None:
    sizes = {stem: {file.name: file.stat().st_size for file in own} for stem, own in shards.items()}
    (folder / _MANIFEST).write_text(json.dumps({_MARK: FORMAT_VERSION, "splits": sizes}, indent=1))


def is_pack(folder: str) -> bool:
    """Once other shards have been added to it, a pack is scanned like any folder of them."""
    splits = _splits_in(folder)
    known = {name for shards in splits.values() for name in shards}
    return bool(splits) and known >= {name for name in names_in(folder) if name.endswith(".tar")}


def in_folder(folder: str, split: str) -> PackSource:
    splits = _splits_in(folder)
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
        return described_shards(self.places, self.is_whole)

    @property
    def _shape_file(self) -> str:
        return os.path.join(self.root, f"{self.stem}.shapes.npz")

    def scan_inputs(self) -> ScanInputs:
        names = (f"{self.stem}.index.npz", "data.yaml", _MANIFEST)
        own = [os.path.join(self.root, name) for name in names]
        own += [self._shape_file] * bool(task_in_reading())
        rules = Manifest.read(own[1]).label_rules() if is_file(own[1]) else LabelRules()
        listing = listing_of_containers(self.places, own, partial(self._index, own[0], rules))
        return ScanInputs([*self.places, *own], rules, lambda: listing)

    def _index(self, file: str, rules: LabelRules) -> Index:
        stamps = Stamps(packed(self.places))
        for path, size, packed_size in zip(self.places, stamps.sizes, self.sizes):
            if size != packed_size:
                found = f"has {size} bytes in place of {packed_size}" if size >= 0 else "is missing"
                raise DataError(
                    f"{path} {found}. Copy it again. If you changed it on purpose, remove "
                    f"{_MANIFEST}, and the shards are scanned."
                )
        arrays = _arrays_in(file, _ARRAYS, partial(_are_sound, sizes=np.array(self.sizes)))
        member_names, box_counts = arrays.pop("member_names"), arrays.pop("box_counts")
        used = int(arrays["box_rows"][:, 0].max(initial=-1)) + 1
        count = used if rules.class_count == limits.CLASSES else rules.class_count
        names = rules.names or tuple(map(str, range(count)))
        if used > len(names):
            raise DataError(
                f"{self.root}/data.yaml has {len(names)} classes, but the shards use {used}."
            )
        shard_ids, (_, modified, changed) = arrays["spans"][:, 0], stamps.values.T
        index = Index(
            **arrays,
            **_paths(member_names, shard_ids, self.places),
            versions=np.column_stack([(modified ^ changed << 1)[shard_ids], arrays["spans"][:, 1]]),
            box_offsets=np.append(0, np.cumsum(box_counts)),
            part_ids=np.zeros(len(shard_ids), np.int64),
            part_rows=np.arange(len(shard_ids)),
            parts=(
                Part.as_read(self.root, self.origin, names, None, [*map(ByteRanges, self.places)]),
            ),
            names=names,
            notes=(),
            polygon_count=0,
            origin=self.origin,
            label_places=self.places,
            has_names=bool(rules.names),
            geometry=self._geometry(len(arrays["box_rows"]), rules) if task_in_reading() else None,
        )
        if task_in_reading() != "segment":
            return index
        return replace(index, notes=(*notes_on_left_out(index, np.arange(len(index.box_rows))),))

    def _geometry(self, box_count: int, rules: LabelRules) -> Geometry:
        if not is_file(self._shape_file):
            return replace(Geometry.empty(box_count), task=task_in_reading())
        are_sound = partial(_are_sound_shapes, box_count=box_count)
        arrays = _arrays_in(self._shape_file, _SHAPE_ARRAYS, are_sound)
        skeleton = Skeleton.numbered(arrays["keypoints"].shape[1], rules.flip_idx)
        return Geometry(task_in_reading(), **arrays, skeleton=skeleton)


def _splits_in(folder: str) -> dict[str, dict[str, int]]:
    path = os.path.join(folder, _MANIFEST)
    if not is_file(path) or _MARK not in (text := read_text(path, limits.JSON_BYTES)):
        return {}  # The name may be another program's too.
    content = parse_json(text, path)
    version, splits = (
        content.get(key) if isinstance(content, dict) else None for key in (_MARK, "splits")
    )
    if version != FORMAT_VERSION:
        raise DataError(f"{path} has format version {version!r}. Upgrade yolo_data to read it.")
    if not isinstance(splits, dict) or not all(
        stem.isalpha()
        and isinstance(shards, dict)
        and shards
        and all(map(_is_shard, shards.items()))
        for stem, shards in splits.items()
    ):
        raise DataError(f"{path} is damaged. Remove it, and the shards are scanned.")
    return splits


def _is_shard(item: tuple[str, Any]) -> bool:
    name, size = item
    return "/" not in name and name.isprintable() and type(size) is int and 0 <= size < 2**62


def _arrays_in(file: str, names: Iterable[str], are_sound: Callable[[Any], bool]) -> dict[str, Any]:
    content = io.BytesIO(read_bytes(file, limits.INDEX_BYTES))
    try:
        with np.load(content, allow_pickle=False) as stored:
            if sum(info.file_size for info in stored.zip.infolist()) <= len(content.getbuffer()):
                arrays = {name: np.ascontiguousarray(stored[name]) for name in names}
                if are_sound(arrays):
                    return arrays
    except Exception:  # zipfile and numpy have many errors for damage.
        pass
    raise DataError(f"{file} is damaged. Copy it again, or remove {_MANIFEST} to scan the shards.")


def _are_sound(arrays: Mapping[str, np.ndarray], sizes: np.ndarray) -> bool:
    """Compiled loops trust an index, and this one comes from a file."""
    if any((a.dtype, a.shape[1:]) != _ARRAYS[name] for name, a in arrays.items()):
        return False
    names, wh, orientations, bands, keys, spans, counts, boxes = arrays.values()
    columns = (wh, orientations, bands, keys, spans, counts)
    shards, offsets, lengths = spans.T
    return bool(
        len({np.count_nonzero(names == 0), *map(len, columns)}) == 1
        and 1 <= wh.min() <= wh.max() <= limits.IMAGE_PIXELS
        and wh.prod(axis=1).max() <= limits.IMAGE_PIXELS
        and 1 <= orientations.min() <= orientations.max() <= 8
        and 0 <= spans.min() <= spans.max() <= max(sizes.max(), len(sizes))
        and (np.diff(shards) >= 0).all()
        and (offsets + lengths <= sizes[shards]).all()
        and 0 <= counts.min() <= counts.max() <= counts.sum() == len(boxes)
        and 0 <= boxes.min(initial=0) <= boxes.max(initial=0) < limits.CLASSES
        and boxes[:, 1:].max(initial=0) <= 1
        and (boxes[:, 0] % 1 == 0).all()
    )


def _are_sound_shapes(arrays: Mapping[str, np.ndarray], box_count: int) -> bool:
    points, offsets, keypoints = arrays.values()
    lengths, ends = np.diff(offsets), np.flatnonzero(np.isnan(points[:, 0]))
    return bool(
        points.dtype == keypoints.dtype == np.float32
        and offsets.dtype == np.int64
        and (points.shape, offsets.shape) == ((offsets[-1], 2), (box_count + 1,))
        and keypoints.shape == (box_count, min(keypoints.shape[1], limits.KEYPOINTS), 3)
        and offsets.min() == offsets[0] == 0 <= lengths.min(initial=0)
        and lengths.max(initial=0) <= limits.OUTLINE_POINTS
        and np.isnan(points[offsets[1:][lengths > 0] - 1, 0]).all()
        and np.isnan(points[ends, 1]).all()
        and np.diff(ends, prepend=-1).min(initial=4) >= 4
        and np.count_nonzero(np.isfinite(points)) == 2 * (len(points) - len(ends))
        and np.isfinite(keypoints).all()
    )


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
