"""Reading every image header and label of a listing into an Index."""

from __future__ import annotations

import contextlib
from typing import Any

from yolo_data.index import Index
from yolo_data.index.image_bytes import KEY_BYTES
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import LOOSE_FILE
from yolo_data.reading.builder import IndexBuilder, Inspected, inspected
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.reading.source import Listing
from yolo_data.reading.stamps import Stamps, packed
from yolo_data.storage import files
from yolo_data.storage.files import with_retries
from yolo_data.storage.paths import is_url
from yolo_data.storage.range_file import RangeFile
from yolo_data.support.parallel import map_with_progress

_HEADER_BYTES = 2**16  # One request then covers nearly every header.


def scan(listing: Listing, task: str, origin: str, root: str, stamps: Stamps) -> Index:
    def read(number: int) -> tuple[Inspected, ImageLabels] | Note:
        image = inspected_file(listing.images[number], sizes[number])
        return (
            image if isinstance(image, Note) else (image, listing.labels_of(number, image.header))
        )

    builder, kept, sizes, versions = IndexBuilder(task), [], stamps.sizes, stamps.values[:, 1:]
    results = map_with_progress(read, range(len(listing.images)), "Scanning", holds_gil=True)
    for number, result in enumerate(results):
        if isinstance(result, Note):
            builder.notes.append(result)
        else:
            span = (LOOSE_FILE, 0, sizes[number])
            builder.add(
                listing.images[number], result[0], span, versions[number].tolist(), result[1]
            )
            kept.append(number)
    if ids := listing.coco_ids:
        ids = ids._replace(image_ids=[ids.image_ids[number] for number in kept])
    return builder.index(
        root,
        origin,
        listing.names,
        class_count=listing.class_count,
        label_places=listing.label_places,
        last_notes=listing.notes,
        coco_ids=ids,
        skeleton=listing.skeleton,
        stated_channels=listing.stated_channels,
    )


def index_of_images(paths: list[str]) -> Index:
    """Index bare images, in the order given."""
    listing = Listing(paths, lambda number, _: ImageLabels(paths[number]), None, ())
    return scan(listing, "", "images", "", Stamps(packed(paths)))


def inspected_file(path: str, size: int) -> Inspected | Note:
    """Pillow takes a failed read for damage, so only the careful way may leave an image out."""
    if size > 0 and not is_url(path):  # A pipe or a device has no size, and could block.
        with contextlib.suppress(OSError):
            if isinstance(image := with_retries(path, _inspected_quickly, path, size), Inspected):
                return image
    try:
        if size <= 0:  # It had no stamp, or is no regular file. Find out why.
            files.read(path, 0, 1)
            size = files.stamp_of(path)[0]
        file: Any
        with RangeFile(path, size, _HEADER_BYTES) as file:
            return inspected(file, size, path)
    except FileNotFoundError:
        return Note(Kind.MISSING_IMAGE, path, detail="it has just gone" * (size >= 0))
    except OSError as error:
        return Note(Kind.UNREADABLE_IMAGE, path, detail=error.strerror or "")


def _inspected_quickly(path: str, size: int) -> Inspected | Note:
    with open(path, "rb", buffering=2 * KEY_BYTES) as file:
        return inspected(file, size, path)
