"""Stage 1: a dataset's paths, sizes, boxes and class names, as flat arrays."""

from yolo_data.index.locating import Data, paths_in, roots_of
from yolo_data.index.mixing import mix
from yolo_data.index.opening import check_val_mode, open_for_mode, open_index, open_split
from yolo_data.index.reading import WHOLE, read_splits
from yolo_data.index.record import Index
from yolo_data.index.records import from_records
from yolo_data.index.scan import index_of_images
from yolo_data.index.summary import summarise

__all__ = [
    "WHOLE",
    "Data",
    "Index",
    "check_val_mode",
    "from_records",
    "index_of_images",
    "mix",
    "open_for_mode",
    "open_index",
    "open_split",
    "paths_in",
    "read_splits",
    "roots_of",
    "summarise",
]
