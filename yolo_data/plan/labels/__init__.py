"""The labels of planned samples: boxes, outlines and keypoints, moved as their pixels are.

Importing this folder loads Numba. `objects.py` decides which objects a sample keeps, and
`targets.py` makes their masks, keypoints or oriented boxes.
"""

from yolo_data.plan.labels.objects import Labels, has_tight_boxes, kept_objects, labels_for
from yolo_data.plan.labels.targets import flip_idx_for, target_for

__all__ = ["Labels", "flip_idx_for", "has_tight_boxes", "kept_objects", "labels_for", "target_for"]
