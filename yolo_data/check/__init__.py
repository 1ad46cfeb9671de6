"""Examining a dataset, and reporting on it as text, JSON or a page."""

from yolo_data.check.checking import check
from yolo_data.check.report import Report

__all__ = ["Report", "check"]
