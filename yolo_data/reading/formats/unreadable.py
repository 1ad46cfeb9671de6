"""Formats that are recognised only so that an error or a note can name them."""

from __future__ import annotations

from typing import Sequence

from yolo_data.errors import DataError
from yolo_data.reading.discovery.survey import Survey
from yolo_data.reading.formats.base import Claim, FileStart, Format, Rank, ReadContext, Source
from yolo_data.support.wording import listed


class Unreadable(Format):
    """Without a `pattern`, the suffix alone tells the format."""

    def __init__(self, title: str, *suffixes: str, pattern: str = "") -> None:
        self.title, self.suffixes, self.pattern = title, suffixes, pattern

    def recognises(self, start: FileStart) -> bool:
        return not self.pattern or super().recognises(start)

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        files = self.paired_files(context, survey)
        # A project has too many other files with these suffixes to open them all.
        if not files and {".txt", ".json"}.isdisjoint(self.suffixes):
            files = self.unpaired_files(context, survey)
        if files:
            return Claim(self, Rank.UNREADABLE, files, why_unreadable(self.title, files))
        return self.claim_to([])

    def in_file(self, context: ReadContext, path: str) -> Source:
        raise DataError(why_unreadable(self.title, [path]))


def why_unreadable(title: str, files: Sequence[str]) -> str:
    return (
        f"{listed(files)} {'hold' if len(files) > 1 else 'holds'} {title}, which cannot be "
        "read. Convert the labels to YOLO, COCO or another supported format."
    )
