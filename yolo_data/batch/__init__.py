"""What the loaders hand out: the `Batch`, its methods, and the spec of its fields."""

from yolo_data.batch.batch import Batch

__all__ = ["Batch"]
