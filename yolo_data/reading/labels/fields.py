"""Reading the rows, numbers and class names of label files, however a tool has saved them."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any, Iterator, Sequence

from yolo_data.errors import DataError
from yolo_data.support import limits

_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_SEPARATOR_BESIDE_DECIMAL_COMMAS = re.compile(r"\s*;\s*|\s+")


def numbers(fields: Sequence[Any]) -> list[float] | None:
    """Return the fields as finite numbers, or None if any is not one."""
    try:
        values = list(map(float, fields))
    except (ValueError, TypeError, OverflowError):
        return None
    return values if math.isfinite(sum(values)) else None


def number_or_zero(field: Any) -> float:
    values = numbers([field])
    return values[0] if values else 0.0


def decimals(fields: Sequence[Any]) -> list[float] | None:
    """Return the fields as finite numbers, which may have decimal commas, or else None."""
    return numbers(fields) or numbers([str(field).replace(",", ".") for field in fields])


def class_name(text: str) -> str:
    """Make names that look the same one class, however their spaces and accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def numbered_lines(text: str, path: str) -> Iterator[tuple[int, str]]:
    """Return the lines of a label file, numbered from 1. `path` names the file in an error."""
    if text.count("\n") > limits.LABEL_FILE_LINES:
        raise DataError(f"{path} has more than {limits.LABEL_FILE_LINES} lines.")
    return enumerate(text.split("\n"), 1)


def fields_of(line: str) -> list[str]:
    """Split a row at spaces, commas or semicolons."""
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
