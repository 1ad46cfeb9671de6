"""A fast data pipeline for object detection, with boxes that are right."""

from yolo_data.batch import Batch
from yolo_data.config import load_config
from yolo_data.dataset import Dataset
from yolo_data.errors import DataError, DataWarning
from yolo_data.index import Index, from_records, mix, open_index
from yolo_data.loader import Loader

__all__ = [
    "Batch",
    "DataError",
    "DataWarning",
    "Dataset",
    "Index",
    "Loader",
    "from_records",
    "load_config",
    "mix",
    "open_index",
]
__version__ = "0.3.0"
