"""COCO's format: one JSON file for each split."""

from yolo_data.reading.formats.coco.document import Document, key_of, read_document
from yolo_data.reading.formats.coco.ground_truth import TrueBoxes, true_boxes
from yolo_data.reading.formats.coco.source import (
    CocoSource,
    annotation_files,
    format_of_file,
    in_file,
    in_folder,
    with_keypoints,
)

__all__ = [
    "CocoSource",
    "Document",
    "TrueBoxes",
    "annotation_files",
    "format_of_file",
    "in_file",
    "in_folder",
    "key_of",
    "read_document",
    "true_boxes",
    "with_keypoints",
]
