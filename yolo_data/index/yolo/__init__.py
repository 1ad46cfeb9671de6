"""YOLO's format: a text file of boxes for each image."""

from yolo_data.index.yolo.source import in_file, in_folder, named_by_a_file

__all__ = ["in_file", "in_folder", "named_by_a_file"]
