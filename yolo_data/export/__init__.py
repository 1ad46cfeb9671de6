"""Writing indexes out as a new YOLO or COCO dataset."""

from yolo_data.export.folder import export

__all__ = ["export"]
