"""Collecting the images that a scan yields, one by one, into the flat arrays of an Index."""

from __future__ import annotations

import os
from array import array
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header
from yolo_data.index import Index
from yolo_data.index.geometry import Geometry, Skeleton, points_in
from yolo_data.index.notes import Kind, Note, excerpt
from yolo_data.index.parts import CocoIds, Part, ScoringMarks
from yolo_data.reading.bands import with_measured_values
from yolo_data.reading.labels.image_labels import Box, GeometryEntry, ImageLabels
from yolo_data.reading.labels.object_geometry import NO_GEOMETRY, POINT_BYTES
from yolo_data.storage.containers import Container
from yolo_data.storage.files import Storage
from yolo_data.support import limits

# The whole numbers that are collected for each image.
_IMAGE_ROW = np.dtype(
    [
        ("wh", np.int64, 2),  # This and the next three are the fields of a Header.
        ("orientation", np.int64),
        ("bands", np.int64, 3),
        ("has_more_pages", np.int64),
        ("content_key", np.int64),
        ("span", np.int64, 3),
        ("version", np.int64, 2),
        ("box_count", np.int64),
    ]
)
_OUTLINE_FAULTS = (Kind.SHORT_POLYGON, Kind.BAD_OUTLINE, Kind.LARGE_OUTLINE)
# For each task that needs a shape for every object, the note on an object that has none.
_MISSING_SHAPE = {"segment": Kind.NO_OUTLINE, "obb": Kind.NO_ORIENTATION, "pose": Kind.NO_KEYPOINTS}
_FAR_OUTSIDE = 2.0  # As a fraction of the image.
_LEAST_OVERLAP = 0.3  # The IoU of a box with the box around its outline.
_ROUNDED_PIXELS = 4  # A box as thin as this may miss its outline through rounding alone.
_NO_ENTRY = GeometryEntry(NO_GEOMETRY, 0, "")


class InspectedImage(NamedTuple):
    """What the first bytes of an image tell."""

    header: Header
    content_key: int


class Item(NamedTuple):
    """One usable image with its labels, whether it is a file, lies in one, or is a record."""

    path: str
    image: InspectedImage
    span: Sequence[int]  # Its container's position in `Contents.containers`, an offset, a length.
    version: Sequence[int]  # Two numbers that change when the image does.
    labels: ImageLabels


class Schema(NamedTuple):
    """What a dataset states about all of its images and labels."""

    names: tuple[str, ...] | None = None  # Of the classes.
    class_count: int = 0  # Serves without `names`. If it is 0 too, the largest class id tells.
    skeleton: Skeleton | None = None
    channels: int = 0


class Contents(NamedTuple):
    items: Iterable[Item | Note]  # A note stands for an image or a file that cannot be used.
    schema: Schema
    containers: Sequence[Container] = ()
    coco_ids: CocoIds | None = None  # With an image id for each of `items`.
    notes: Sequence[Note] = ()  # On the split as a whole.


def build_index(
    contents: Contents,
    task: str,
    root: str,
    origin: str,
    label_paths: tuple[str, ...],
    storage: Storage,
) -> Index:
    """Go once through a split's items. With a `task`, also collect the geometry of the objects."""
    images = _ImageBuilder()
    shapes = _GeometryBuilder(task) if task else None
    notes, kept = [], []
    for number, item in enumerate(contents.items):
        if isinstance(item, Note):
            notes.append(item)
            continue
        kept.append(number)
        images.add(item)
        if item.labels.notes:
            notes += [note._replace(image=item.path) for note in item.labels.notes]
        if shapes:
            shapes.add(item.path, item.labels)

    schema, ids, arrays = contents.schema, contents.coco_ids, images.arrays()
    if ids:
        ids = ids._replace(image_ids=[ids.image_ids[number] for number in kept])
    index = new_index(arrays, schema, root, origin, label_paths, contents.containers, ids)
    part = replace(index.parts[0], marks=images.marks())
    index = replace(index, parts=(part,), polygon_count=images.polygon_count)
    if shapes:
        index = replace(index, geometry=shapes.finish(schema.skeleton))
        notes += [*shapes.notes, *shapes.notes_on_stray_outlines(index)]
    notes += [*images.notes_on_further_pages(), *contents.notes]
    return with_measured_values(replace(index, notes=tuple(notes)), storage)


def new_index(
    arrays: dict[str, Any],
    schema: Schema,
    root: str,
    origin: str,
    label_paths: tuple[str, ...],
    containers: Sequence[Container],
    coco_ids: CocoIds | None,
) -> Index:
    """Return an Index of one part, from the arrays of its images and boxes. It has no notes yet."""
    names = class_names_of(schema, arrays["box_rows"])
    part = Part(
        root,
        origin,
        names,
        class_of=tuple(range(len(names))),
        coco_ids=coco_ids,
        containers=tuple(containers),
        stated_channels=schema.channels,
    )
    image_count = len(arrays["image_wh"])
    return Index(
        **arrays,
        part_ids=np.zeros(image_count, np.int64),
        part_rows=np.arange(image_count),
        parts=(part,),
        names=names,
        origin=origin,
        label_paths=label_paths,
        has_names=bool(schema.names),
    )


def class_names_of(schema: Schema, box_rows: np.ndarray) -> tuple[str, ...]:
    """Return the stated names, or else number the classes."""
    count = schema.class_count or int(box_rows[:, 0].max(initial=-1)) + 1
    return schema.names or tuple(map(str, range(count)))


class _ImageBuilder:
    """Collects images and their boxes in flat buffers, since a million objects would be slow."""

    def __init__(self) -> None:
        self.polygon_count = 0
        self._paths: list[str] = []
        self._rows = array("q")  # Of _IMAGE_ROW.
        self._boxes = array("f")
        self._marked_objects, self._regions = array("d"), array("d")  # The rows of ScoringMarks.

    def add(self, item: Item) -> None:
        path, (header, content_key), span, version, labels = item
        if labels.difficult or labels.regions:
            self._add_marks(len(self._paths), labels)
        self._paths.append(path)
        self._rows.extend((*header, content_key, *span, *version, len(labels.boxes)))
        self._boxes.fromlist(list(chain.from_iterable(labels.boxes)))
        self.polygon_count += labels.polygon_count

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their names in Index."""
        rows = np.frombuffer(self._rows, _IMAGE_ROW)
        paths = list(map(os.fsencode, self._paths))
        return {
            "path_bytes": np.frombuffer(bytearray().join(paths), np.uint8),
            "path_offsets": np.cumsum([0, *map(len, paths)], dtype=np.int64),
            "image_wh": rows["wh"].copy(),
            "orientations": rows["orientation"].astype(np.uint8),
            "bands": rows["bands"].clip(max=255).astype(np.uint8),
            "content_keys": rows["content_key"].copy(),
            "spans": rows["span"].copy(),
            "versions": rows["version"].copy(),
            "box_rows": np.array(self._boxes, np.float32).reshape(-1, 5),
            "box_offsets": np.append(0, np.cumsum(rows["box_count"])),
        }

    def marks(self) -> ScoringMarks:
        objects = np.array(self._marked_objects, np.float64).reshape(-1, 7)
        difficult_count, box_count = objects[:, -1].sum(), len(self._boxes) // 5
        if difficult_count == box_count:  # A flag on every object is a tool's default.
            objects = objects[:0]
        return ScoringMarks(objects, np.array(self._regions, np.float64).reshape(-1, 6))

    def notes_on_further_pages(self) -> Iterator[Note]:
        for image in np.flatnonzero(np.frombuffer(self._rows, _IMAGE_ROW)["has_more_pages"]):
            yield Note(Kind.FURTHER_PAGES, self._paths[image], image=self._paths[image])

    def _add_marks(self, image: int, labels: ImageLabels) -> None:
        difficult_boxes = {labels.boxes[position][1:] for position in labels.difficult}
        for position, box in enumerate(labels.boxes):
            if box[1:] in difficult_boxes:
                self._marked_objects.extend((image, *box, position in labels.difficult))
        for region in labels.regions:
            self._regions.extend((image, *region))


class _Object(NamedTuple):
    """An object that may get a note once the whole split has been read."""

    row: int  # In `Index.box_rows`.
    entry: GeometryEntry
    label_file: str
    image: str
    box: Box

    def note(self, kind: Kind, preface: str = "") -> Note:
        detail = excerpt(f"{preface}{self.entry.detail}")
        return Note(kind, self.label_file, self.entry.line, detail, self.image, self.box[1:])


class _GeometryBuilder:
    """Collects the outlines and keypoints of the objects, and the notes on them."""

    def __init__(self, task: str) -> None:
        self.notes: list[Note] = []
        self._task, self._is_pose = task, task == "pose"
        self._noted_faults = (Kind.BAD_KEYPOINTS,) if self._is_pose else _OUTLINE_FAULTS
        self._points, self._point_counts = bytearray(), array("q")
        self._poses: list[tuple[_Object, np.ndarray]] = []  # Each with its (n, 3) keypoints.
        self._without_shape: list[_Object] = []
        self._label_files: list[str] = []  # For each image.

    def add(self, image: str, labels: ImageLabels) -> None:
        self._label_files.append(labels.path)
        if self._task not in _MISSING_SHAPE and not (labels.outlines or labels.geometries):
            self._point_counts.extend([0] * len(labels.boxes))
            return
        outlines = labels.outlines or self._examine_objects(image, labels)
        self._point_counts.extend([len(outline) // POINT_BYTES for outline in outlines])
        if content := b"".join(outlines):
            points = labels.as_fractions(points_in(content))
            self._points += points.astype(np.float32).tobytes()

    def finish(self, stated: Skeleton | None) -> Geometry:
        """Return the geometry of all objects, and complete `notes`."""
        skeleton = self._choose_skeleton(stated or Skeleton())
        points = points_in(self._points)
        # If no object has its shape, one note on the whole dataset will say so.
        if len(self._poses if self._is_pose else points):
            self.notes += [each.note(_MISSING_SHAPE[self._task]) for each in self._without_shape]
        offsets = np.append(0, np.cumsum(self._point_counts, dtype=np.int64))
        return Geometry(self._task, points, offsets, self._arrange_keypoints(skeleton), skeleton)

    def notes_on_stray_outlines(self, index: Index) -> Iterator[Note]:
        """Find outlines in another unit or scale than their boxes. A file gets one note."""
        geometry = index.geometry
        if not geometry or not len(geometry.points) or self._is_pose:
            return
        rows = np.flatnonzero(geometry.has_outline)
        near, far = geometry.outline_corners()
        centres, sides = index.box_rows[rows, 1:3], index.box_rows[rows, 3:]
        shared = np.minimum(far, centres + sides / 2) - np.maximum(near, centres - sides / 2)
        overlaps, areas = shared.clip(min=0).prod(axis=1), (far - near).prod(axis=1)
        images = index.images_of(rows)
        is_stray = overlaps < _LEAST_OVERLAP * (areas + sides.prod(axis=1) - overlaps)
        is_stray &= (sides * index.image_wh[images]).min(axis=1) > _ROUNDED_PIXELS
        strays_by_file = defaultdict(list)
        for row, image in zip(rows[is_stray].tolist(), images[is_stray].tolist()):
            strays_by_file[self._label_files[image]].append((row, index.path(image)))
        for path, strays in strays_by_file.items():
            row, image = strays[0]
            detail = f"{len(strays)} in this file, first in {os.path.basename(image)}"
            box = tuple(index.box_rows[row, 1:].tolist())
            yield Note(Kind.STRAY_OUTLINE, path, 0, excerpt(detail), image, box)

    def _examine_objects(self, image: str, labels: ImageLabels) -> list[bytes]:
        """Return each object's outline, after taking its keypoints and noting its faults."""
        outlines = []
        for position, box in enumerate(labels.boxes):
            entry = labels.geometries.get(position, _NO_ENTRY)
            outline, keypoints, _, faults, is_oriented = entry.geometry
            outlines.append(outline)
            if self._is_pose:
                has_shape = bool(keypoints)
            else:
                has_shape = bool(outline) or (is_oriented and self._task == "obb")
            if has_shape and not (keypoints or faults):
                continue
            examined = _Object(len(self._point_counts) + position, entry, labels.path, image, box)
            noted = [kind for kind in dict.fromkeys(faults) if kind in self._noted_faults]
            self.notes += map(examined.note, noted)
            is_explained = self._is_pose and noted
            if not has_shape and self._task in _MISSING_SHAPE and not is_explained:
                self._without_shape.append(examined)
            if keypoints:
                values = np.array(keypoints, np.float32).reshape(-1, 3)
                values[:, :2] = labels.as_fractions(values[:, :2])
                self._poses.append((examined, values))
        return outlines

    def _choose_skeleton(self, stated: Skeleton) -> Skeleton:
        """Where no keypoints are named, the commonest number of them is the right one."""
        if not (self._poses or self._is_pose):
            return Skeleton()
        skeleton = stated
        if self._poses and not stated.names:
            [(count, _)] = Counter(len(values) for _, values in self._poses).most_common(1)
            skeleton = Skeleton.numbered(count, stated.flip_idx)
        if len(skeleton.names) <= limits.KEYPOINTS:
            return skeleton
        if self._poses and self._is_pose:
            first, _ = self._poses[0]
            raise DataError(
                f"{first.label_file} has {len(skeleton.names)} keypoints for an object, "
                f"and the limit is {limits.KEYPOINTS}."
            )
        self._poses = []
        return Skeleton()

    def _arrange_keypoints(self, skeleton: Skeleton) -> np.ndarray:
        """Return (M, K, 3) keypoints in the skeleton's order, with zeros for unlabelled ones."""
        keypoints = np.zeros((len(self._point_counts), len(skeleton.names), 3), np.float32)
        notes = []
        for owner, values in self._poses:
            arranged = skeleton.arrange(values, owner.entry.geometry.keypoint_names)
            if arranged is None:
                counts = f"{len(values)}, not {len(skeleton.names)}, in "
                notes.append(owner.note(Kind.BAD_KEYPOINTS, counts))
                continue
            keypoints[owner.row] = arranged
            if (values[values[:, 2] > 0, :2] > _FAR_OUTSIDE).any():
                notes.append(owner.note(Kind.STRAY_KEYPOINTS))
        if self._is_pose:
            self.notes += notes
        keypoints[~(np.isfinite(keypoints).all(axis=-1) & (keypoints[..., 2] > 0))] = 0
        return keypoints
