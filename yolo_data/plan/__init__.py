"""Stage 2: every random choice, and the final labels. It touches no pixel and no file.

The labels need Numba and the choices do not, so import those from `yolo_data.plan.labels`.
"""

from yolo_data.plan.epoch import PlannedBatches, Planner
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples

__all__ = ["PlannedBatches", "Planner", "Recipe", "Samples"]
