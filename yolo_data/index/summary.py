"""The summary that tells a user what was read."""

from __future__ import annotations

from collections import Counter

import numpy as np

from yolo_data.config import TrainSettings
from yolo_data.config.dataset_keys import OUTLINES
from yolo_data.index.arrays import IndexArrays
from yolo_data.index.notes import Kind
from yolo_data.support.wording import capitalised, counted, printable


def summarise(index: IndexArrays, training: TrainSettings | None = None) -> str:
    """Describe an index and its notes. `training` is the recipe it will be trained with, if any."""
    lines = [f"{describe_contents(index)}, in {index.origin}."]
    if training and not training.data_aug:
        lines.append(
            "Training has no augmentation, since dataset.train.data_aug is off. To start from the "
            "default recipe, put 'base: training-640' in your config file."
        )
    if remark := describe_polygons_as_boxes(index):
        lines.append(remark)
    # Shared images have a warning of their own.
    notes = [note for note in index.notes if note.kind is not Kind.SHARED_IMAGES]
    first_notes = {note.kind: note for note in reversed(notes)}
    for kind, count in Counter(note.kind for note in notes).most_common():
        lines.append(f"{capitalised(kind.happened(count))}. See {first_notes[kind].location}.")
    return "\n  ".join(map(printable, lines))


def describe_polygons_as_boxes(index: IndexArrays) -> str | None:
    """Return a remark if the labels have polygons, and the task uses only their boxes."""
    if not index.polygon_count or (index.geometry and index.geometry.task != OUTLINES):
        return None
    return (
        f"The label files have {counted(index.polygon_count, 'polygon row')}, read as boxes. "
        "If they are poses, set kpt_shape in data.yaml."
    )


def describe_contents(index: IndexArrays) -> str:
    """Return a line such as `128 images, 929 boxes, 80 classes`."""
    line = counted(len(index), "image")
    if index.tiling:
        image_count = len(np.unique(index.tiling.parents))
        line = f"{counted(len(index), 'tile')} of {counted(image_count, 'image')}"
    line += f", {counted(len(index.box_rows), 'box')}, {counted(len(index.names), 'class')}"
    geometry = index.geometry
    if geometry and geometry.task == "pose":
        keypoints = counted(len(geometry.skeleton.names), "keypoint")
        line += f", {counted(int(geometry.has_keypoints.sum()), 'pose')} of {keypoints}"
    elif geometry and (len(geometry.points) or geometry.task != OUTLINES):
        line += f", {counted(int(geometry.has_outline.sum()), 'outline')}"
    return line
