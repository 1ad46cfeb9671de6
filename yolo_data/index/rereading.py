"""Giving an index the shapes that a task needs, whichever task it was opened for."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.config.dataset_keys import OUTLINES
from yolo_data.errors import DataError
from yolo_data.index.choosing.classes import renumbered
from yolo_data.index.choosing.subsets import taken
from yolo_data.index.geometry.record import Geometry
from yolo_data.index.lacking_shapes import notes_on_lack, notes_on_left_out
from yolo_data.index.notes import Kind
from yolo_data.index.parts import PartRequest
from yolo_data.index.runs import places_in_runs
from yolo_data.index.tiling.cutting import cut_again, with_tightness

if TYPE_CHECKING:
    from yolo_data.index.record import Index

_OF_A_TASK = (Kind.NO_SHAPES, Kind.NO_OUTLINE, Kind.NO_ORIENTATION, Kind.NO_KEYPOINTS)


def with_needed_shapes(index: Index, dataset: DatasetSettings, is_training: bool) -> Index:
    """The index may have been opened with another config, and cut into tiles by hand."""
    task = dataset.shapes_for(is_training)
    if not task and index.tiling and dataset.tight_boxes:
        task = OUTLINES
    return with_tightness(with_geometry(index, task), dataset.tight_boxes)


def with_outlines(index: Index) -> Index:
    return with_geometry(index, OUTLINES)


def with_geometry(index: Index, task: str) -> Index:
    if not task or all(part.request and part.request.task == task for part in index.parts):
        return index
    if task == OUTLINES and all(part.request.task for part in index.parts if part.request):
        return index  # The outlines are read for every task, and records always have theirs.
    if index.tiling:
        return cut_again(index, partial(with_geometry, task=task))
    known = index.geometry or Geometry.empty(len(index.box_rows))
    notes = [note for note in index.notes if known.task == task or note.kind not in _OF_A_TASK]
    parts, pieces, places = [], [], []
    for number, part in enumerate(index.parts):
        images = np.flatnonzero(index.part_ids == number)
        places.append(places_in_runs(index.box_offsets, images))
        if part.request:
            dataset = part.request.dataset  # For poses, COCO has another file.
            dataset = replace(dataset, task=task) if task == "pose" else dataset
            request = part.request._replace(dataset=dataset, task=task)
            own = _read_again(index, images, number, request)
            if not own.geometry or not np.array_equal(own.box_rows, index.box_rows[places[-1]]):
                raise _mismatch(part.origin, task)
            parts.append(replace(part, request=request))
            pieces.append(own.geometry)
            notes += [note for note in own.notes if note.kind is not Kind.SHARED_IMAGES]
        else:
            parts.append(part)
            pieces.append(known.taken(places[-1]))
            notes += notes_on_lack(pieces[-1], task, part.origin)
            if task == "segment" != known.task:
                notes += notes_on_left_out(index, places[-1])
    joined = Geometry.joined([replace(piece, task=task) for piece in pieces])
    geometry = joined.taken(np.argsort(np.concatenate(places)))
    return replace(index, geometry=geometry, parts=tuple(parts), notes=tuple(dict.fromkeys(notes)))


def _read_again(index: Index, images: np.ndarray, number: int, request: PartRequest) -> Index:
    """Choose the same images and classes from a part as `index` has."""
    part, whole, rows = index.parts[number], request.read(request), index.part_rows[images]
    if whole.names != part.names or rows.max(initial=-1) >= len(whole):
        raise _mismatch(part.origin, request.task)
    return renumbered(taken(whole, rows, ""), part.class_of, index.names)


def _mismatch(origin: str, task: str) -> DataError:
    return DataError(
        f"The index of {origin} was opened without the shapes for {task}, and those belong to "
        "other objects than it has. Give open_index() the loader's config, as in "
        "open_index(data, 'train', cfg)."
    )
