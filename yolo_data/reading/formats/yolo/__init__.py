"""YOLO's format: a text file of boxes for each image."""

from yolo_data.reading.formats.yolo.manifest import Manifest
from yolo_data.reading.formats.yolo.manifests_near import manifests_in
from yolo_data.reading.formats.yolo.source import (
    LABEL_FILES,
    YoloSource,
    first_manifest,
    in_folder,
    in_manifest,
)

__all__ = [
    "LABEL_FILES",
    "Manifest",
    "YoloSource",
    "first_manifest",
    "in_folder",
    "in_manifest",
    "manifests_in",
]
