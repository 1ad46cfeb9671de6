"""Takes the place of the file of this name in Graphcore's YOLOv4 app."""

from yolo_data import Dataset

__all__ = ["Dataset"]
