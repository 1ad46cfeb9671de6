"""A list of images whose labels lie in the annotation files of their dataset."""

from __future__ import annotations

from dataclasses import dataclass

from yolo_data.reading.discovery.image_lists import images_at
from yolo_data.reading.scan import select_images
from yolo_data.reading.source import (
    Listing,
    ScanInputs,
    Source,
    described,
    inputs_of,
    listing_of,
)


@dataclass(frozen=True)
class ListedSource:
    places: tuple[str, ...]  # The list.
    splits: tuple[Source, ...]  # Those of the dataset, which number their classes alike.
    root: str
    is_whole: bool

    @property
    def format(self) -> str:
        return self.splits[0].format

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole)

    def scan_inputs(self) -> ScanInputs:
        images, repeats = images_at(self.places, self.root)
        inputs = list(map(inputs_of, self.splits))

        def listing(task: str) -> Listing:
            listings = [listing_of(split, task) for split in self.splits]
            return select_images(images, listings, repeats)

        files = [file for split in inputs for file in split.files]
        return ScanInputs(files, ([split.facts for split in inputs], "\n".join(images)), listing)
