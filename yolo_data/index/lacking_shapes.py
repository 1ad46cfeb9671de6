"""Telling that a dataset has none of the shapes that a task needs, and what it has instead."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from yolo_data.index.geometry.record import Geometry
from yolo_data.index.notes import Kind, Note
from yolo_data.support.wording import counted

if TYPE_CHECKING:
    from yolo_data.index.record import Index

_NEEDED = {"segment": "polygons or masks", "obb": "oriented boxes or polygons", "pose": "keypoints"}


def notes_on_lack(geometry: Geometry | None, task: str, origin: str) -> list[Note]:
    if not geometry or task not in _NEEDED or not len(geometry.keypoints):
        return []
    outlines, poses = geometry.has_outline.sum(), geometry.has_keypoints.sum()
    if poses if task == "pose" else outlines:
        return []
    found = counted(len(geometry.keypoints), "box")
    found += (
        f", {outlines} with polygons" if outlines else f", {poses} with keypoints" * bool(poses)
    )
    return [Note(Kind.NO_SHAPES, origin, detail=f"{task} needs {_NEEDED[task]}; found {found}")]


def notes_on_left_out(index: Index, rows: np.ndarray) -> list[Note]:
    """Note the rows that segmentation leaves out, where no label file is at hand to point to."""
    has_outline = index.geometry.has_outline[rows] if index.geometry else np.zeros(len(rows), bool)
    lacking = rows[~has_outline] if has_outline.any() else rows[:0]
    paths = map(index.path, index.images_of(lacking))
    return [
        Note(Kind.NO_OUTLINE, path, 0, index.names[int(class_id)], path, tuple(box))
        for path, (class_id, *box) in zip(paths, index.box_rows[lacking].tolist())
    ]
