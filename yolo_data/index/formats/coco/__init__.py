"""COCO's format: one JSON file for each split."""

from yolo_data.index.formats.coco.annotations import key_of
from yolo_data.index.formats.coco.document import Document, read_document
from yolo_data.index.formats.coco.ground_truth import TrueBoxes, true_boxes
from yolo_data.index.formats.coco.source import annotation_files, in_file, in_folder

__all__ = [
    "Document",
    "TrueBoxes",
    "annotation_files",
    "in_file",
    "in_folder",
    "key_of",
    "read_document",
    "true_boxes",
]
