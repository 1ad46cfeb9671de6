"""Examining a dataset, and reporting on it as text, JSON or a page."""

from yolo_data.check.checking import Report, check

__all__ = ["Report", "check"]
