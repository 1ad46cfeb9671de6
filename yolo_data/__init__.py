"""A fast data pipeline for object detection, with boxes that are right."""

from typing import TYPE_CHECKING

from yolo_data.errors import DataError, DataWarning
from yolo_data.support.imports import lazy_names

if TYPE_CHECKING:
    from yolo_data.batch import Batch
    from yolo_data.config import load_config
    from yolo_data.dataset import Dataset
    from yolo_data.index import Index, mix
    from yolo_data.loader import Loader
    from yolo_data.reading import open_index
    from yolo_data.reading.from_records.indexing import from_records
else:  # Importing torch takes seconds, and only what makes batches needs it.
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "Batch": ".batch",
            "Dataset": ".dataset",
            "Index": ".index",
            "Loader": ".loader",
            "from_records": ".reading.from_records.indexing",
            "load_config": ".config",
            "mix": ".index",
            "open_index": ".reading",
        },
    )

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
