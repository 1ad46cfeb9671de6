"""YOLO's format: a text file of boxes for each image."""

from yolo_data.index.formats.yolo.source import has_manifest, in_file, in_folder, named_by_a_file

__all__ = ["has_manifest", "in_file", "in_folder", "named_by_a_file"]
