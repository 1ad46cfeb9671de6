"""An Index of the user's own source."""

from yolo_data.reading.records.indexing import from_records

__all__ = ["from_records"]
