"""`yolo-data check`: a report on a dataset."""

from __future__ import annotations

import argparse
import json

from yolo_data.check.checking import check_dataset
from yolo_data.check.page import as_html
from yolo_data.check.report import parse_kinds
from yolo_data.check.text import as_json, as_text
from yolo_data.cli import options, output
from yolo_data.reading import roots_of


def execute(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments)
    if arguments.strict:
        settings = settings.changed({"dataset.strict": True})
    data, page = options.required_data(arguments), None
    if arguments.html is not None:
        page = output.chosen_file(arguments.html, roots_of(data, "train", settings.dataset))
    report = check_dataset(data, settings, arguments.deep, parse_kinds(arguments.ignore))
    if page:
        with output.writing(page):
            page.write_text(as_html(report), encoding="utf-8")
    print(json.dumps(as_json(report), indent=2) if arguments.json else as_text(report))
    if page and not arguments.json:
        print(f"Page: {page}")
    return 1 if report.errors else 0
