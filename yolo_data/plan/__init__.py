"""Stage 2: every random choice, and the final boxes. It touches no pixel and no file."""

from yolo_data.plan.epoch import PlannedBatches, Planner
from yolo_data.plan.labels import Labels, labels_for
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples

__all__ = ["Labels", "PlannedBatches", "Planner", "Recipe", "Samples", "labels_for"]
