"""Stage 1: a dataset's paths, sizes, boxes and class names, as flat arrays. It decodes nothing."""

from yolo_data.index.opening import locate, locate_splits, open_index, read_unchecked
from yolo_data.index.record import Index
from yolo_data.index.summary import summarise

__all__ = ["Index", "locate", "locate_splits", "open_index", "read_unchecked", "summarise"]
