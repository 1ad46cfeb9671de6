"""The summary that tells a user what was read."""

from __future__ import annotations

from collections import Counter

from yolo_data.config import TrainSettings
from yolo_data.config.dataset_keys import OUTLINES
from yolo_data.index.index import Index
from yolo_data.index.notes import Kind
from yolo_data.support.wording import capitalised, counted, printable


def summarise(index: Index, training: TrainSettings | None = None) -> str:
    """`training` is the recipe that the index will be trained with, if any."""
    lines = [f"{contents(index)}, in {index.origin}."]
    if training and not training.data_aug:
        lines.append(
            "Training has no augmentation, since dataset.train.data_aug is off. To start from the "
            "default recipe, put 'base: training-640' in your config file."
        )
    if has_polygons_as_boxes(index):
        lines.append(polygons_as_boxes(index))
    notes = [note for note in index.notes if note.kind is not Kind.SHARED_IMAGES]  # Those warn.
    first_notes = {note.kind: note for note in reversed(notes)}
    for kind, count in Counter(note.kind for note in notes).most_common():
        lines.append(f"{capitalised(kind.happened(count))}. See {first_notes[kind].place}.")
    return "\n  ".join(map(printable, lines))


def has_polygons_as_boxes(index: Index) -> bool:
    return bool(index.polygon_count) and (not index.geometry or index.geometry.task == OUTLINES)


def polygons_as_boxes(index: Index) -> str:
    return (
        f"The label files have {counted(index.polygon_count, 'polygon row')}, read as boxes. "
        "If they are poses, set kpt_shape in data.yaml."
    )


def contents(index: Index) -> str:
    line = counted(len(index), "image")
    if index.tiling:
        images = len(set(index.tiling.parents.tolist()))
        line = f"{counted(len(index), 'tile')} of {counted(images, 'image')}"
    line += f", {counted(len(index.box_rows), 'box')}, {counted(len(index.names), 'class')}"
    if geometry := index.geometry:
        if geometry.task == "pose":
            size = counted(len(geometry.skeleton.names), "keypoint")
            return f"{line}, {counted(int(geometry.has_keypoints.sum()), 'pose')} of {size}"
        if len(geometry.points) or geometry.task != OUTLINES:
            return f"{line}, {counted(int(geometry.has_outline.sum()), 'outline')}"
    return line
