"""Datasets that come as a zip or tar archive, on a drive or at a URL."""

from yolo_data.storage.archives.opening import PinnedUrl, is_archive, unpacked
from yolo_data.storage.archives.versions import hold_on, unpacked_folder_around

__all__ = ["PinnedUrl", "hold_on", "is_archive", "unpacked", "unpacked_folder_around"]
