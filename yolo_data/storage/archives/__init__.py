"""Datasets that come as a zip or tar archive, on disk or at a URL."""

from yolo_data.storage.archives.holds import Hold, hold_on, unpacked_folder_around
from yolo_data.storage.archives.store import checking_once, is_archive, unpacked

__all__ = ["Hold", "checking_once", "hold_on", "is_archive", "unpacked", "unpacked_folder_around"]
