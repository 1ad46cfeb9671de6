"""Objects that lack the shapes which a task needs: their notes, and what becomes of them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.errors import LostObjectsError
from yolo_data.index import Index, relabel_tiles, take_boxes
from yolo_data.index.geometry import Geometry
from yolo_data.index.notes import Kind, Note
from yolo_data.support.wording import counted, quoted

_NEEDED = {"segment": "polygons or masks", "obb": "oriented boxes or polygons", "pose": "keypoints"}
# Up to these shares of all objects and of a class, objects without an outline only get notes.
_STRAY_SHARE, _MOST_OF_A_CLASS = 0.01, 0.5
_FEW, _SHARE_OF_FEW = 3, 0.1  # In a small dataset, so many pass up to this share.
_OUTCOMES = {
    "segment": (
        "have no polygon or mask, so segmentation would take them for background",
        "to take their boxes as masks",
    ),
    "obb": ("have no oriented box, so their angle is not known", "to take them as upright"),
}


def notes_on_missing_shapes(geometry: Geometry | None, task: str, origin: str) -> list[Note]:
    """Return a note if no object has the shape that a task needs. It says what they have."""
    if not geometry or task not in _NEEDED or not len(geometry.keypoints):
        return []
    outline_count, pose_count = geometry.has_outline.sum(), geometry.has_keypoints.sum()
    usable_count = pose_count if task == "pose" else outline_count
    if usable_count:
        return []
    found = counted(len(geometry.keypoints), "box")
    if outline_count:
        found += f", {outline_count} with polygons"
    elif pose_count:
        found += f", {pose_count} with keypoints"
    return [Note(Kind.NO_SHAPES, origin, detail=f"{task} needs {_NEEDED[task]}; found {found}")]


def notes_on_left_out(index: Index, rows: np.ndarray) -> list[Note]:
    """Note the objects that segmentation leaves out, where there is no label file to point to."""
    has_outline = index.geometry.has_outline[rows] if index.geometry else np.zeros(len(rows), bool)
    if not has_outline.any():  # One note on the whole dataset says so.
        return []
    lacking = rows[~has_outline]
    paths = map(index.path, index.images_of(lacking))
    return [
        Note(Kind.NO_OUTLINE, path, 0, index.names[int(class_id)], path, tuple(box))
        for path, (class_id, *box) in zip(paths, index.box_rows[lacking].tolist())
    ]


def with_missing_outlines_settled(index: Index, dataset: DatasetSettings) -> Index:
    """Drop the objects without an outline, or use their boxes, by `dataset.missing_outlines`.

    A second call changes nothing.
    """
    choice, task = dataset.missing_outlines, dataset.task
    if task not in _OUTCOMES or choice == "refuse" or not index.geometry:
        return index
    if task == "segment" and choice == "drop":  # The plan leaves them out.
        return index
    is_lacking = _lacks_outline(index, task)
    if not is_lacking.any():
        return index
    if index.tiling:
        return relabel_tiles(index, partial(with_missing_outlines_settled, dataset=dataset))
    if choice == "drop":
        return _without_notes(take_boxes(index, np.flatnonzero(~is_lacking)), Kind.NO_ORIENTATION)
    if task == "obb":  # The plan takes the box of any object that has no outline.
        return _without_notes(index, Kind.NO_ORIENTATION, Kind.NO_SHAPES)
    geometry = _with_rectangles(index.geometry, index.box_rows[:, 1:])
    return _without_notes(replace(index, geometry=geometry), Kind.NO_OUTLINE, Kind.NO_SHAPES)


def refuse_missing_outlines(index: Index, dataset: DatasetSettings) -> None:
    """Refuse a dataset in which more than a few objects lack the outline that the task needs."""
    if dataset.task not in _OUTCOMES or dataset.missing_outlines != "refuse":
        return
    whole = index.whole
    lacking = np.flatnonzero(_lacks_outline(index, dataset.task))
    if len(lacking) <= 1:
        return
    total, classes = len(whole.box_rows), whole.box_rows[:, 0].astype(np.int64)
    if len(lacking) > max(_STRAY_SHARE * total, min(_FEW, _SHARE_OF_FEW * total)):
        subject = f"{len(lacking)} of the {total} objects"
    else:
        counts = np.bincount(classes)
        lacking_counts = np.bincount(classes[lacking], minlength=len(counts))
        is_affected = lacking_counts > np.maximum(_FEW, _MOST_OF_A_CLASS * counts)
        if not is_affected.any():
            return
        class_id = int(is_affected.argmax())
        lacking = lacking[classes[lacking] == class_id]
        name = quoted(whole.names[class_id])
        subject = f"{len(lacking)} of the {counts[class_id]} objects of the class {name}"
    outcome, with_boxes = _OUTCOMES[dataset.task]
    raise LostObjectsError(
        f"In {whole.origin}, {subject} {outcome}. The first is in "
        f"{whole.path(int(whole.images_of(lacking[0])))}. Draw their outlines, or set "
        f"dataset.missing_outlines to 'box' {with_boxes}, or to 'drop' to leave them out."
    )


def _lacks_outline(index: Index, task: str) -> np.ndarray:
    """Return (M,) booleans for the boxes of `index.whole`, whose notes may be outdated."""
    whole = index.whole
    if not whole.geometry:
        return np.zeros(len(whole.box_rows), bool)
    is_lacking = ~whole.geometry.has_outline
    if task == "segment" or not is_lacking.any():
        return is_lacking
    if any(note.kind is Kind.NO_SHAPES for note in index.notes):
        return is_lacking
    # Where a format can turn its boxes, an upright one has an angle of 0, and so has no note.
    images = {note.image for note in index.notes if note.kind is Kind.NO_ORIENTATION}
    is_unknown = np.array([path in images for path in whole.paths()], bool)
    is_unknown |= np.array([not part.request for part in whole.parts])[whole.part_ids]  # Records.
    return is_lacking & is_unknown[whole.box_images()]


def _with_rectangles(geometry: Geometry, boxes: np.ndarray) -> Geometry:
    """Give each of (M, 4) cx, cy, w, h that has no outline its four corners as one."""
    rows = np.flatnonzero(~geometry.has_outline)
    signs = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [np.nan, np.nan]], np.float32)
    corners = boxes[rows, None, :2] + boxes[rows, None, 2:] / 2 * signs
    positions = geometry.point_offsets[rows].repeat(len(signs))
    points = np.insert(geometry.points, positions, corners.reshape(-1, 2), axis=0)
    lengths = np.diff(geometry.point_offsets)
    lengths[rows] = len(signs)
    return replace(geometry, points=points, point_offsets=np.append(0, np.cumsum(lengths)))


def _without_notes(index: Index, *kinds: Kind) -> Index:
    return replace(index, notes=tuple(note for note in index.notes if note.kind not in kinds))
