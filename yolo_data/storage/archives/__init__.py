"""Datasets that come as a zip or tar archive, on disk or at a URL."""

from yolo_data.storage.archives.store import PATTERN, folder_for, is_archive, unpacked

__all__ = ["PATTERN", "folder_for", "is_archive", "unpacked"]
