"""Stage 1: a dataset's paths, sizes, boxes and class names, as flat arrays."""

from yolo_data.index.mixing import mix
from yolo_data.index.record import Index
from yolo_data.index.summary import summarise

__all__ = ["Index", "mix", "summarise"]
