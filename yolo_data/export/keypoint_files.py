"""COCO's `person_keypoints_*.json`, which has other objects than the `instances` file beside it."""

from __future__ import annotations

import os
from dataclasses import replace

import numpy as np

from yolo_data.export.contents import ExportedSplit
from yolo_data.index import Index, renumbered, taken
from yolo_data.index.parts import NO_CLASS, Part
from yolo_data.reading.reader import read_part
from yolo_data.storage.files import is_file


def keypoint_file_of(part: Part) -> str:
    """Return the file that `dataset.task pose` would have read instead, or nothing."""
    if not (part.coco_ids and part.request) or is_file(part.request.place):
        return ""
    folder, name = os.path.split(part.coco_ids.annotation_file)
    file = os.path.join(folder, name.replace("instances", "person_keypoints", 1))
    return file if "instances" in name and is_file(file) else ""


def poses_beside(split: ExportedSplit) -> ExportedSplit | None:
    """Choose the same images and classes from that file, for a split of one dataset."""
    (part,) = split.index.parts
    assert part.request
    dataset = replace(part.request.dataset, task="pose")
    poses = read_part(part.request._replace(dataset=dataset, task="pose"))
    name_of_path = dict(zip(split.index.paths(), split.file_names))
    positions = np.flatnonzero([path in name_of_path for path in poses.paths()])
    poses = _with_classes_of(taken(poses, positions, ""), split.index)
    if not len(poses) or not poses.names:
        return None
    return ExportedSplit(split.name, poses, [name_of_path[path] for path in poses.paths()])


def _with_classes_of(poses: Index, index: Index) -> Index:
    (part,) = index.parts
    new_name_of = {
        name: index.names[class_id]
        for name, class_id in zip(part.names, part.class_of)
        if class_id != NO_CLASS
    }
    names = tuple(dict.fromkeys(new_name_of[name] for name in poses.names if name in new_name_of))
    class_of = {old: names.index(new) for old, new in new_name_of.items() if new in names}
    return renumbered(poses, [class_of.get(name, NO_CLASS) for name in poses.names], names)
