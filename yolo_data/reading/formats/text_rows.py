"""Cutting a text file of labels into rows and fields, however it was saved."""

from __future__ import annotations

import re
from typing import Iterator

from yolo_data.errors import DataError
from yolo_data.support import limits

_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_SEPARATOR_BESIDE_DECIMAL_COMMAS = re.compile(r"\s*;\s*|\s+")


def lines_of_labels(text: str, path: str) -> Iterator[tuple[int, str]]:
    if text.count("\n") > limits.LABEL_FILE_LINES:
        raise DataError(f"{path} has more than {limits.LABEL_FILE_LINES} lines.")
    return enumerate(text.split("\n"), 1)


def fields_of(line: str) -> list[str]:
    line = line.lstrip("\ufeff")  # Files that were joined keep each one's byte order mark.
    if line[:1] == '"' and line.count('"') == 2:  # A spreadsheet took the whole row for one cell.
        line = line.replace('"', "")
    if "," not in line and ";" not in line:
        return line.split()
    line = line.strip().rstrip(",; \t")  # Spreadsheets pad short and empty rows.
    if not line:
        return []
    # A comma is a decimal one only if it lies inside a value, and the row is whole without it.
    fields = _SEPARATOR_BESIDE_DECIMAL_COMMAS.split(line)
    is_inside = all(field.count(",") < 2 and field == field.strip(",") for field in fields)
    if len(fields) >= 5 and is_inside and "." not in line:
        return [field.replace(",", ".") for field in fields]
    return _SEPARATOR.split(line)
