"""What an export holds: each split, with all the shapes that its source has."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError, StorageError
from yolo_data.index import Index, renumber_classes, take_images
from yolo_data.index.geometry import Geometry
from yolo_data.index.parts import LOOSE_FILE, NO_CLASS, Part
from yolo_data.reading.reader import reread_part, with_geometry
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import is_url
from yolo_data.support.log import inform

FORMAT_VERSION = 2
ALL_SHAPES = "export"  # What a dataset is read for where no task is named. It requires no shape.
BOXES_ONLY = "To write only the boxes, pass --boxes-only or boxes_only=True."
_TASKS = ("segment", "obb", "pose")
_NUDGE = 1e-11  # Too little to show in a float32.


@dataclass(frozen=True)
class ExportedSplit:
    name: str
    index: Index  # Either all splits have a geometry, with one skeleton, or none has.
    file_names: Sequence[str]  # Of its images, in `images/<name>`. They may have folders.

    def make_folders(self, base_folder: Path) -> None:
        for folder in {"", *map(os.path.dirname, self.file_names)}:
            (base_folder / folder).mkdir(parents=True, exist_ok=True)


def named_task(indexes: Sequence[Index]) -> str:
    """Return the `dataset.task` that the user opened the splits for, or "" for detection."""
    tasks = set()
    for index in indexes:
        task = index.geometry.task if index.geometry else ""
        has_records = not all(part.request for part in index.parts)
        # Records with polygons have the task segment even if the user did not name it.
        if task in _TASKS and not (task == "segment" and has_records):
            tasks.add(task)
    if len(tasks) > 1:
        raise DataError("The splits have different kinds of shapes. Open all with one config.")
    return tasks.pop() if tasks else ""


def stated_channels(splits: Sequence[ExportedSplit]) -> int:
    """Return the `channels` of the sources' manifests, or 0 if they state none."""
    parts = [part for split in splits for part in split.index.parts]
    origins = {part.stated_channels: part.origin for part in parts if part.stated_channels}
    if len(origins) > 1:
        stated = ", ".join(f"{count} for {origin}" for count, origin in origins.items())
        raise DataError(
            f"The manifests give different 'channels': {stated}. Export each by itself."
        )
    return next(iter(origins), 0)


def without_shapes(indexes: Mapping[str, Index]) -> dict[str, Index]:
    return {name: replace(index, geometry=None) for name, index in indexes.items()}


def with_all_shapes(indexes: Mapping[str, Index], task: str) -> dict[str, Index]:
    """Read the shapes that the splits were opened without, and give them all one skeleton."""
    geometries = list(map(_geometry_of, indexes.values()))
    joined = Geometry.joined([replace(geometry, task=ALL_SHAPES) for geometry in geometries])
    if not joined.skeleton.names and any(map(_has_keypoints, geometries)):
        raise _different_keypoints("splits")
    if not (task or len(joined.points) or _has_keypoints(joined)):
        return without_shapes(indexes)
    edges = np.cumsum([0, *(len(index.box_rows) for index in indexes.values())])
    return {
        name: replace(index, geometry=joined.taken(np.arange(start, stop)))
        for (name, index), start, stop in zip(indexes.items(), edges, edges[1:])
    }


def _geometry_of(index: Index) -> Geometry:
    lacks_shapes = any(
        p.request and p.request.task not in (*_TASKS, ALL_SHAPES) for p in index.parts
    )
    if lacks_shapes:
        index = _read_again(index)
    geometry = index.geometry or Geometry.empty(len(index.box_rows))
    if len(index.parts) > 1 and not geometry.skeleton.names:  # A mix drops those that differ.
        requests = (part.request for part in index.parts if part.request)
        if any(_has_keypoints(reread_part(request).geometry) for request in requests):
            raise _different_keypoints("datasets of the mix")
    return geometry


def _read_again(index: Index) -> Index:
    """Read the labels again, this time with all their shapes."""
    try:
        with_shapes = with_geometry(index, ALL_SHAPES)
    except StorageError:
        raise
    except DataError:
        paths = map(index.path, np.flatnonzero(index.spans[:, 0] == LOOSE_FILE).tolist())
        missing = next((path for path in paths if not (is_url(path) or os.path.exists(path))), "")
        change = f"{missing} is gone" if missing else f"The labels of {index.origin} have changed"
        raise DataError(f"{change} since the index was opened. Open it again.") from None
    known = set(index.notes)
    if flaws := [note for note in with_shapes.notes if note not in known]:
        inform(f"{flaws[0]}. Notes on the shapes that are exported: {len(flaws)}.")
    return with_shapes


def _has_keypoints(geometry: Geometry | None) -> bool:
    return geometry is not None and bool(geometry.has_keypoints.any())


def _different_keypoints(owners: str) -> DataError:
    return DataError(
        f"The {owners} have different keypoints, and an export holds only one kind. Export each by "
        f"itself. {BOXES_ONLY}"
    )


def keypoint_file_of(part: Part) -> str:
    """Return the COCO file that `dataset.task pose` would have read instead, or ""."""
    if not (part.coco_ids and part.request) or Storage().is_file(part.request.path):
        return ""
    folder, name = os.path.split(part.coco_ids.annotation_file)
    file = os.path.join(folder, name.replace("instances", "person_keypoints", 1))
    return file if "instances" in name and Storage().is_file(file) else ""


def pose_split_of(split: ExportedSplit) -> ExportedSplit | None:
    """Read the split's images and classes from its source's `person_keypoints_*.json`.

    That file has other objects than the `instances` file beside it. The split must not be a mix.
    """
    (part,) = split.index.parts
    assert part.request
    dataset = replace(part.request.dataset, task="pose")
    poses = reread_part(part.request._replace(dataset=dataset, task="pose"))
    name_of_path = dict(zip(split.index.paths(), split.file_names))
    positions = np.flatnonzero([path in name_of_path for path in poses.paths()])
    poses = _with_classes_of(take_images(poses, positions, ""), split.index)
    if not len(poses) or not poses.names:
        return None
    return ExportedSplit(split.name, poses, [name_of_path[path] for path in poses.paths()])


def _with_classes_of(poses: Index, index: Index) -> Index:
    """Drop and rename the classes of `poses` as was done to those of `index`."""
    (part,) = index.parts
    new_name_of = {
        name: index.names[class_id]
        for name, class_id in zip(part.names, part.class_of)
        if class_id != NO_CLASS
    }
    names = tuple(dict.fromkeys(new_name_of[name] for name in poses.names if name in new_name_of))
    class_of = {old: names.index(new) for old, new in new_name_of.items() if new in names}
    return renumber_classes(poses, [class_of.get(name, NO_CLASS) for name in poses.names], names)


def rounded(values: np.ndarray, decimals: int) -> list[float]:
    """Return a flat list of numbers for a text file, in which whole numbers are ints."""
    numbers = values.astype(np.float64).round(decimals).ravel().tolist()
    return [int(number) if number.is_integer() else number for number in numbers]


def distinct_boxes(rows: np.ndarray, decimals: int) -> list[tuple[int, list[float]]]:
    """Return the class and the four numbers of each of one image's rows.

    Two objects may have one box. The second is nudged, or a reader would drop it as a repeat.
    """
    boxes = []
    seen: Counter[tuple[float, ...]] = Counter()
    for row in map(tuple, rows.astype(np.float64).round(decimals).tolist()):
        class_id, x, y, w, h = row
        boxes.append((int(class_id), [x, y, w - seen[row] * _NUDGE, h]))
        seen[row] += 1
    return boxes
