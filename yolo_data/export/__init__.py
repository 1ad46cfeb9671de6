"""Writing indexes out as a new dataset: YOLO, COCO or tar shards."""

from yolo_data.export.exporting import export

__all__ = ["export"]
