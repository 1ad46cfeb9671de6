"""The table of formats."""

from __future__ import annotations

from yolo_data.reading.formats.base import Format

FORMATS: tuple[Format, ...] = ()
