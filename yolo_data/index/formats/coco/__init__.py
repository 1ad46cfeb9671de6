"""COCO's format: one JSON file for each split."""

from yolo_data.index.formats.coco.source import annotation_files, in_file, in_folder

__all__ = ["annotation_files", "in_file", "in_folder"]
