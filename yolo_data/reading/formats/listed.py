"""A list of images whose labels lie in the annotation files of their dataset."""

from __future__ import annotations

from dataclasses import dataclass, replace

from yolo_data.imaging.headers import Header
from yolo_data.reading.discovery.image_lists import images_at
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.reading.source import (
    Listing,
    ScanInputs,
    Source,
    described,
    inputs_of,
    listing_of,
    unlabelled,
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
            known = {
                image: (split, number)
                for split in reversed(range(len(listings)))
                for number, image in enumerate(listings[split].images)
            }

            def labels_of(number: int, header: Header) -> ImageLabels:
                if images[number] not in known:
                    return unlabelled(images[number])
                split, place = known[images[number]]
                return listings[split].labels_of(place, header)

            used = [listings[n] for n in sorted({known.get(i, (0,))[0] for i in images})]
            ids = used[0].coco_ids if len(used) == 1 and known.keys() >= set(images) else None
            if ids:
                ids = ids._replace(image_ids=[ids.image_ids[known[image][1]] for image in images])
            files = tuple(file for split in used for file in split.label_files)
            notes = [*repeats, *(note for split in used for note in split.notes)]
            names, class_count = used[0].names, used[0].class_count
            own = Listing(images, labels_of, names, files, notes, class_count, ids, files)
            return replace(own, skeleton=used[0].skeleton)

        files = [file for split in inputs for file in split.files]
        return ScanInputs(files, ([split.facts for split in inputs], "\n".join(images)), listing)
