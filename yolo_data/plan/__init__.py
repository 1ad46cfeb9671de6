"""Stage 2: every random choice, and the final boxes. It touches no pixel and no file."""

from typing import TYPE_CHECKING

from yolo_data.plan.epoch import PlannedBatches, Planner
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples
from yolo_data.support.lazy_names import lazy_names

if TYPE_CHECKING:
    from yolo_data.plan.labels import Labels, labels_for
else:  # These need Numba, and planning does not.
    __getattr__, __dir__ = lazy_names(__name__, {"Labels": ".labels", "labels_for": ".labels"})

__all__ = ["Labels", "PlannedBatches", "Planner", "Recipe", "Samples", "labels_for"]
