"""What a format of labels must provide, and the context that it is given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from yolo_data.config import DatasetSettings
from yolo_data.reading.discovery.view import DatasetView


@dataclass(frozen=True, eq=False)
class ReadContext:
    """All that one open of a dataset depends on. It is passed to whatever finds or reads files."""

    view: DatasetView
    settings: DatasetSettings
    task: str  # Which shapes to read beside the boxes. It is empty for boxes alone.
    formats: Sequence[Format]  # The rows of the table.
    memo: dict[Any, Any] = field(default_factory=dict)  # For `memoized` functions of the context.


class Format:
    """One format of labels. Each is a subclass in its own module, and a row of `table.FORMATS`."""

    name = ""  # Its value of `dataset.format`.
    title = ""  # What messages call it.
    suffixes: tuple[str, ...] = ()  # Of its files, in lower case.
