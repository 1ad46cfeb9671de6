"""Packs: shards that `export` has written together with their index, so that they need no scan.

`shards.json` lists each split's shards with their sizes. A split's other files share a stem:

    STEM.index.npz    its images and boxes
    STEM.shapes.npz   any outlines and keypoints, which detection never reads
    STEM.marks.npz    any difficult objects and ignored regions

Version 2 adds two files to a split that came from COCO:

    STEM.ids.json     the ids of its classes and images
    STEM.coco         an annotation file with its crowds and areas, for scores and later exports

That name does not end in `.json`, or a scan of the folder would take it for a COCO dataset.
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
from yolo_data.index import Index
from yolo_data.index.geometry import ARRAYS as _SHAPE_ARRAYS
from yolo_data.index.geometry import Geometry
from yolo_data.index.parts import ANY_CLASS, CocoIds, ScoringMarks
from yolo_data.reading.bands import with_measured_values
from yolo_data.reading.builder import class_names_of, new_index
from yolo_data.reading.discovery.manifest import LabelRules, read_manifest
from yolo_data.reading.discovery.splits import find_split
from yolo_data.reading.discovery.view import DatasetView, Survey, memoized
from yolo_data.reading.formats.base import (
    Claim,
    Format,
    Layout,
    Rank,
    ReadContext,
    ScanInputs,
    Source,
)
from yolo_data.reading.formats.containers import container_version
from yolo_data.reading.formats.tar_shards import TarShards
from yolo_data.reading.missing_shapes import notes_on_left_out
from yolo_data.reading.scan import Listing
from yolo_data.reading.stamps import Stamps, pack_paths
from yolo_data.storage.containers import ByteRanges
from yolo_data.storage.files import Storage
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

FORMAT_VERSION = 2
MANIFEST = "shards.json"
WHOLE_STEM = "data"  # Of the files of a dataset without splits.

_READABLE_VERSIONS = (1, 2)
_VERSION_KEY = "yolo_data_shards"
_INDEX, _SHAPES, _MARKS, _IDS = ".index.npz", ".shapes.npz", ".marks.npz", ".ids.json"
# The dtype of each array of an index, and the shape of one row.
INDEX_ARRAYS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "member_names": (np.uint8, ()),  # Each ends in a zero.
    "image_wh": (np.int64, (2,)),
    "orientations": (np.uint8, ()),
    "bands": (np.uint8, (3,)),
    "content_keys": (np.int64, ()),
    "spans": (np.int64, (3,)),  # The shard, in ascending order, the offset and the length.
    "box_counts": (np.int64, ()),
    "box_rows": (np.float32, (5,)),
}


class Pack(Format):
    name, title = TarShards.name, "a pack of shards"
    layout = Layout.CONTAINERS
    takes_box_format = True

    def has_index(self, view: DatasetView, folder: str) -> bool:
        """Once other shards have been added to it, a pack is scanned like any folder of them."""
        known = {name for shards in _shard_sizes(view, folder).values() for name in shards}
        if not known:
            return False
        return known.issuperset(name for name in view.names_in(folder) if name.endswith(".tar"))

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        return Claim(self, Rank.ABSENT, reason=f"No {MANIFEST} lists all of its shards.")

    def in_folder(self, context: ReadContext, folder: str, split: str) -> Source:
        sizes = _shard_sizes(context.view, folder)
        is_whole = WHOLE_STEM in sizes
        stem = WHOLE_STEM if is_whole else find_split(split, dict.fromkeys(sizes, ()), folder).name
        shards = tuple(os.path.join(folder, name) for name in sizes[stem])
        facts = tuple(sizes[stem].values())
        return Source(self, shards, folder, is_whole, subset=stem, facts=facts)

    def scan_inputs(self, context: ReadContext, source: Source) -> ScanInputs:
        view, folder, stem = context.view, source.root, source.subset
        files, data_yaml = _files_of_split(view, folder, stem), os.path.join(folder, "data.yaml")
        has_yaml = view.is_file(data_yaml)
        rules = read_manifest(view, data_yaml).label_rules() if has_yaml else LabelRules()
        sizes = tuple(_shard_sizes(view, folder)[stem].values())
        reader = _PackReader(context.storage, source, files, sizes, rules, context.task)
        listing = Listing(reader, source.paths, source.paths, files)
        return ScanInputs([*source.paths, *files], rules, lambda: listing)


def write_manifest(
    folder: Path, shards: Mapping[str, Sequence[Path]], stems_with_coco: list[str]
) -> None:
    sizes = {}
    for stem, files in shards.items():
        sizes[stem] = {file.name: file.stat().st_size for file in files}
    content = {_VERSION_KEY: FORMAT_VERSION, "splits": sizes, "with_coco": stems_with_coco}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1))


def write_index(folder: Path, stem: str, arrays: Mapping[str, Any]) -> None:
    typed: Any = {
        name: np.asarray(arrays[name], dtype).reshape(-1, *row)
        for name, (dtype, row) in INDEX_ARRAYS.items()
    }
    np.savez(folder / (stem + _INDEX), **typed)


def write_shapes(folder: Path, stem: str, geometry: Geometry) -> None:
    arrays: Any = {name: getattr(geometry, name) for name in _SHAPE_ARRAYS}
    np.savez(folder / (stem + _SHAPES), **arrays)


def write_marks(folder: Path, stem: str, marks: ScoringMarks) -> None:
    np.savez(folder / (stem + _MARKS), objects=marks.objects, regions=marks.regions)


def write_ids(folder: Path, stem: str, category_ids: list[Any], image_ids: list[Any]) -> None:
    content = {"category_ids": category_ids, "image_ids": image_ids}
    (folder / (stem + _IDS)).write_text(json.dumps(content))


def coco_name(stem: str) -> str:
    return f"{stem}.coco"


@memoized
def _shard_sizes(view: DatasetView, folder: str) -> dict[str, dict[str, int]]:
    """Return the size of each shard, by stem and then by name. It is empty if there is no pack."""
    path = os.path.join(folder, MANIFEST)
    text = view.storage.read_text(path, limits.JSON_BYTES) if view.is_file(path) else ""
    if _VERSION_KEY not in text:  # Another program may use the same file name.
        return {}
    content = _parse_object(text, path)
    version, splits = content.get(_VERSION_KEY), content.get("splits")
    if version not in _READABLE_VERSIONS:
        raise DataError(f"{path} has format version {version!r}. Upgrade yolo_data to read it.")
    if not isinstance(splits, dict) or not all(map(_is_valid_split, splits, splits.values())):
        raise DataError(f"{path} is damaged. Remove it, and the shards are scanned.")
    return splits


def _files_of_split(view: DatasetView, folder: str, stem: str) -> list[str]:
    """Return the paths of the files that a split is read from, other than its shards."""
    start, manifest = os.path.join(folder, stem), os.path.join(folder, MANIFEST)
    paths = [start + _INDEX, os.path.join(folder, "data.yaml"), manifest]
    paths += filter(view.is_file, [start + _SHAPES, start + _MARKS])
    content = _parse_object(view.storage.read_text(manifest, limits.JSON_BYTES), manifest)
    if isinstance(content.get("with_coco"), list) and stem in content["with_coco"]:
        paths.append(start + _IDS)
    return paths


@dataclass(frozen=True)
class _PackReader:
    storage: Storage
    source: Source
    files: list[str]  # Those beside the shards that the split has.
    sizes: tuple[int, ...]  # That the shards had when they were packed.
    rules: LabelRules  # From the pack's data.yaml.
    task: str

    def read(self, stamps: Stamps) -> Index:
        start = os.path.join(self.source.root, self.source.subset)
        files, shards, folder = self.files, self.source.paths, self.source.root
        arrays, schema = self._read_index(start + _INDEX), self.rules.schema
        class_count = len(class_names_of(schema, arrays["box_rows"]))
        used = int(arrays["box_rows"][:, 0].max(initial=-1)) + 1
        if used > class_count:
            raise DataError(
                f"{folder}/data.yaml has {class_count} classes, but the shards use {used}."
            )
        ids = None
        if start + _IDS in files:
            ids = self._read_ids(start + _IDS, class_count, len(arrays["spans"]))
        containers = list(map(ByteRanges, shards))
        index = new_index(arrays, schema, folder, self.source.origin, shards, containers, ids)
        if start + _MARKS in files:
            is_valid = partial(_are_valid_marks, class_count=class_count)
            stored = self._read_arrays(start + _MARKS, ScoringMarks._fields, is_valid)
            index = replace(index, parts=(replace(index.parts[0], marks=ScoringMarks(**stored)),))
        box_count = len(index.box_rows)
        if self.task and start + _SHAPES in files:
            index = replace(index, geometry=self._read_geometry(start + _SHAPES, box_count))
        elif self.task:
            index = replace(index, geometry=replace(Geometry.empty(box_count), task=self.task))
        index = with_measured_values(index, self.storage)
        if self.task == "segment":
            return replace(index, notes=tuple(notes_on_left_out(index, np.arange(box_count))))
        return index

    def _read_index(self, path: str) -> dict[str, np.ndarray]:
        """Return the arrays of the images and boxes, by their names in Index."""
        stamps = Stamps(pack_paths(self.source.paths), self.storage)
        for shard, size, packed_size in zip(self.source.paths, stamps.sizes, self.sizes):
            if size != packed_size:
                found = f"has {size} bytes in place of {packed_size}" if size >= 0 else "is missing"
                raise DataError(
                    f"{shard} {found}. Copy it again. If you changed it on purpose, remove "
                    f"{MANIFEST}, and the shards are scanned."
                )
        is_valid = partial(_is_valid_index, sizes=np.array(self.sizes))
        arrays = self._read_arrays(path, INDEX_ARRAYS, is_valid)
        shard_ids, offsets, _ = arrays["spans"].T
        _, modified, changed = stamps.values.T
        versions = container_version(modified, changed)[shard_ids]
        arrays["versions"] = np.column_stack([versions, offsets])
        arrays["box_offsets"] = np.append(0, np.cumsum(arrays.pop("box_counts")))
        paths = _join_paths(self.source.paths, shard_ids, arrays.pop("member_names"))
        arrays["path_bytes"], arrays["path_offsets"] = paths
        return arrays

    def _read_ids(self, path: str, class_count: int, image_count: int) -> CocoIds:
        content = _parse_object(self.storage.read_text(path, limits.JSON_BYTES), path)
        categories, images = content.get("category_ids"), content.get("image_ids")
        if not (isinstance(categories, list) and isinstance(images, list)):
            raise _damaged(path)
        if len(images) != image_count:
            raise _damaged(path)
        categories += [None] * (class_count - len(categories))  # `data.yaml` may have more.
        annotation_file = os.path.join(self.source.root, coco_name(self.source.subset))
        return CocoIds(annotation_file, categories[:class_count], images)

    def _read_geometry(self, path: str, box_count: int) -> Geometry:
        is_valid = partial(_are_valid_shapes, box_count=box_count)
        arrays = self._read_arrays(path, _SHAPE_ARRAYS, is_valid)
        skeleton = self.rules.skeleton_of(arrays["keypoints"].shape[1])
        return Geometry(self.task, **arrays, skeleton=skeleton)

    def _read_arrays(
        self, path: str, names: Iterable[str], is_valid: Callable[[Any], bool]
    ) -> dict[str, Any]:
        """Read and check an `.npz` file. Compiled loops will trust what it holds."""
        content = self.storage.read_bytes(path, limits.INDEX_BYTES)
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as stored:
                is_compressed = sum(info.file_size for info in stored.zip.infolist()) > len(content)
                if not is_compressed:  # A compressed file could unpack to any size.
                    arrays = {name: np.ascontiguousarray(stored[name]) for name in names}
                    if is_valid(arrays):
                        return arrays
        except Exception:  # zipfile and numpy have many errors for damage.
            pass
        raise _damaged(path)


def _join_paths(
    shards: Sequence[str], shard_ids: np.ndarray, names: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Put each shard's path before its members' names. Return the bytes and the offsets."""
    starts = np.append(0, np.flatnonzero(names == 0) + 1)
    edges = starts[np.searchsorted(shard_ids, range(len(shards) + 1))].tolist()
    prefixes = [os.fsencode(shard + "/") for shard in shards]
    joined = bytearray()
    for prefix, start, stop in zip(prefixes, edges, edges[1:]):
        if start < stop:
            joined += prefix + names[start : stop - 1].tobytes().replace(b"\0", prefix)
    lengths = np.diff(starts) - 1 + np.array(list(map(len, prefixes)))[shard_ids]
    return np.frombuffer(joined, np.uint8), np.append(0, np.cumsum(lengths))


def _parse_object(text: str, path: str) -> dict[str, Any]:
    """Parse JSON, and take any value that is not an object for an empty one."""
    content = parse_json(text, path)
    return content if isinstance(content, dict) else {}


def _damaged(path: str) -> DataError:
    return DataError(f"{path} is damaged. Copy it again, or remove {MANIFEST} to scan the shards.")


def _is_valid_split(stem: str, shards: Any) -> bool:
    if not (stem.isalpha() and isinstance(shards, dict) and shards):
        return False
    are_names = all("/" not in name and name.isprintable() for name in shards)
    return are_names and all(type(size) is int and 0 <= size < 2**62 for size in shards.values())


def _is_valid_index(arrays: Mapping[str, np.ndarray], sizes: np.ndarray) -> bool:
    if any((array.dtype, array.shape[1:]) != INDEX_ARRAYS[name] for name, array in arrays.items()):
        return False
    names, wh, orientations, bands, keys, spans, counts, boxes = arrays.values()
    image_count = np.count_nonzero(names == 0)
    shards, offsets, lengths = spans.T
    return bool(
        image_count > 0
        and all(len(each) == image_count for each in (wh, orientations, bands, keys, spans, counts))
        and _lies_within(wh, 1, limits.IMAGE_PIXELS)
        and wh.prod(axis=1).max() <= limits.IMAGE_PIXELS
        and _lies_within(orientations, 1, 8)
        and _lies_within(spans, 0, max(sizes.max(), len(sizes)))
        and (np.diff(shards) >= 0).all()
        and (offsets + lengths <= sizes[shards]).all()
        and _lies_within(counts, 0, len(boxes))
        and counts.sum() == len(boxes)
        and _lies_within(boxes[:, 0], 0, limits.CLASSES - 1)
        and _lies_within(boxes[:, 1:], 0, 1)
        and (boxes[:, 0] % 1 == 0).all()
    )


def _are_valid_shapes(arrays: Mapping[str, np.ndarray], box_count: int) -> bool:
    points, offsets, keypoints = arrays.values()
    lengths, ends = np.diff(offsets), np.flatnonzero(np.isnan(points[:, 0]))
    return bool(
        points.dtype == np.float32
        and keypoints.dtype == np.float32
        and offsets.dtype == np.int64
        and (points.shape, offsets.shape) == ((offsets[-1], 2), (box_count + 1,))
        and keypoints.shape == (box_count, min(keypoints.shape[1], limits.KEYPOINTS), 3)
        and (offsets[0], offsets.min()) == (0, 0)
        and _lies_within(lengths, 0, limits.OUTLINE_POINTS)
        # A row of NaNs ends each outline, and each polygon after at least three points.
        and np.isnan(points[offsets[1:][lengths > 0] - 1, 0]).all()
        and np.isnan(points[ends, 1]).all()
        and np.diff(ends, prepend=-1).min(initial=4) >= 4
        and np.count_nonzero(np.isfinite(points)) == 2 * (len(points) - len(ends))
        and np.isfinite(keypoints).all()
    )


def _are_valid_marks(arrays: Mapping[str, np.ndarray], class_count: int) -> bool:
    objects, regions = arrays.values()
    classes = np.append(objects[:, 1], regions[regions[:, 1] != ANY_CLASS, 1])
    return bool(
        (objects.shape[1:], regions.shape[1:]) == ((7,), (6,))
        and np.isfinite(objects).all()
        and np.isfinite(regions).all()
        and np.isin(classes, range(class_count)).all()
    )


def _lies_within(values: np.ndarray, least: float, most: float) -> bool:
    """A NaN lies within no range."""
    return not values.size or bool(values.min() >= least and values.max() <= most)
