"""Examining a dataset, and reporting on it as text, JSON or a page."""

from yolo_data.check.checking import Report, check
from yolo_data.check.json_report import as_json
from yolo_data.check.page import as_html
from yolo_data.check.report import check_dataset
from yolo_data.check.text import as_text

__all__ = ["Report", "as_html", "as_json", "as_text", "check", "check_dataset"]
