"""Stage 1: a dataset's paths, sizes, boxes and class names, as flat arrays. It decodes nothing."""

from yolo_data.index.opening import locate, locate_splits, open_for_mode, open_index, read_unchecked
from yolo_data.index.record import Index
from yolo_data.index.scan import index_of_images
from yolo_data.index.summary import summarise

__all__ = [
    "Index",
    "index_of_images",
    "locate",
    "locate_splits",
    "open_for_mode",
    "open_index",
    "read_unchecked",
    "summarise",
]
