"""Writing and checking the files that `export` puts beside its shards.

`shards.json` lists each split's shards with their sizes, and names its index, an `.npz` file.
Any outlines and keypoints lie in a second one, which detection never reads. Any difficult objects
and ignored regions lie in a third.

Version 2 adds two files to a split that came from COCO. `.ids.json` has the ids of its classes and
images, and `.coco` is an annotation file with its crowds and areas, for scores and later exports.
That name does not end in `.json`, or a scan of the folder would take it for a COCO dataset.
"""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.geometry import ARRAYS as _SHAPE_ARRAYS
from yolo_data.index.geometry import Geometry
from yolo_data.index.parts import ANY_CLASS, CocoIds, ScoringMarks
from yolo_data.storage.files import is_file, read_bytes, read_text
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)

WHOLE_STEM = "data"  # Of the files of a dataset without splits.

MANIFEST, _MARK = "shards.json", "yolo_data_shards"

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


def write_index(folder: Path, stem: str, arrays: Mapping[str, Any]) -> None:
    typed: Any = {
        name: np.asarray(arrays[name], dtype).reshape(-1, *row)
        for name, (dtype, row) in INDEX_ARRAYS.items()
    }
    np.savez(folder / f"{stem}.index.npz", **typed)


def write_shapes(folder: Path, stem: str, geometry: Geometry) -> None:
    arrays: Any = {name: getattr(geometry, name) for name in _SHAPE_ARRAYS}
    np.savez(folder / f"{stem}.shapes.npz", **arrays)


def marks_name(stem: str) -> str:
    return f"{stem}.marks.npz"


def write_marks(folder: Path, stem: str, marks: ScoringMarks) -> None:
    np.savez(folder / marks_name(stem), objects=marks.objects, regions=marks.regions)


def marks_in(file: str, class_count: int) -> ScoringMarks:
    def are_sound(arrays: Mapping[str, np.ndarray]) -> bool:
        objects, regions = arrays.values()
        classes = np.append(objects[:, 1], regions[regions[:, 1] != ANY_CLASS, 1])
        return bool(
            (objects.shape[1:], regions.shape[1:]) == ((7,), (6,))
            and np.isfinite(objects).all()
            and np.isfinite(regions).all()
            and np.isin(classes, range(class_count)).all()
        )

    return ScoringMarks(**arrays_in(file, ScoringMarks._fields, are_sound))


def coco_name(stem: str) -> str:
    return f"{stem}.coco"


def ids_name(stem: str) -> str:
    return f"{stem}.ids.json"


def write_ids(folder: Path, stem: str, category_ids: list[Any], image_ids: list[Any]) -> None:
    content = {"category_ids": category_ids, "image_ids": image_ids}
    (folder / ids_name(stem)).write_text(json.dumps(content))


def ids_in(folder: str, stem: str, class_count: int, image_count: int) -> CocoIds:
    path = os.path.join(folder, ids_name(stem))
    content = parse_json(read_text(path, limits.JSON_BYTES), path)
    categories, images = (
        content.get(key) if isinstance(content, dict) else None
        for key in ("category_ids", "image_ids")
    )
    if (
        not (isinstance(categories, list) and isinstance(images, list))
        or len(images) != image_count
    ):
        raise DataError(
            f"{path} is damaged. Copy it again, or remove {MANIFEST} to scan the shards."
        )
    categories = [*categories, *[None] * class_count][:class_count]  # `data.yaml` may have more.
    return CocoIds(os.path.join(folder, coco_name(stem)), categories, images)


def has_coco(folder: str, stem: str) -> bool:
    path = os.path.join(folder, MANIFEST)
    stems = parse_json(read_text(path, limits.JSON_BYTES), path).get("with_coco")
    return isinstance(stems, list) and stem in stems


def write_manifest(
    folder: Path, shards: Mapping[str, Sequence[Path]], stems_with_coco: list[str]
) -> None:
    sizes = {stem: {file.name: file.stat().st_size for file in own} for stem, own in shards.items()}
    content = {_MARK: FORMAT_VERSION, "splits": sizes, "with_coco": stems_with_coco}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1))


def splits_in(folder: str) -> dict[str, dict[str, int]]:
    path = os.path.join(folder, MANIFEST)
    if not is_file(path) or _MARK not in (text := read_text(path, limits.JSON_BYTES)):
        return {}  # The name may be another program's too.
    content = parse_json(text, path)
    version, splits = (
        content.get(key) if isinstance(content, dict) else None for key in (_MARK, "splits")
    )
    if version not in _READABLE_VERSIONS:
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


def arrays_in(file: str, names: Iterable[str], are_sound: Callable[[Any], bool]) -> dict[str, Any]:
    content = io.BytesIO(read_bytes(file, limits.INDEX_BYTES))
    try:
        with np.load(content, allow_pickle=False) as stored:
            if sum(info.file_size for info in stored.zip.infolist()) <= len(content.getbuffer()):
                arrays = {name: np.ascontiguousarray(stored[name]) for name in names}
                if are_sound(arrays):
                    return arrays
    except Exception:  # zipfile and numpy have many errors for damage.
        pass
    raise DataError(f"{file} is damaged. Copy it again, or remove {MANIFEST} to scan the shards.")


def is_sound_index(arrays: Mapping[str, np.ndarray], sizes: np.ndarray) -> bool:
    """Compiled loops trust an index, and this one comes from a file."""
    if any((a.dtype, a.shape[1:]) != INDEX_ARRAYS[name] for name, a in arrays.items()):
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


def are_sound_shapes(arrays: Mapping[str, np.ndarray], box_count: int) -> bool:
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
