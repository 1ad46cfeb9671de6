"""The scan: reading the header and the labels of every image of a split into an Index."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import IO, Any, Callable, Protocol, Sequence

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header, read_header
from yolo_data.imaging.jpegs import is_jpeg, is_too_short
from yolo_data.imaging.pillow_formats import MissingPluginError
from yolo_data.index import Index
from yolo_data.index.image_bytes import KEY_BYTES, content_key
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import LOOSE_FILE, CocoIds
from yolo_data.reading.builder import Contents, InspectedImage, Item, Schema, build_index
from yolo_data.reading.labels.image_labels import ImageLabels, unlabelled
from yolo_data.reading.stamps import Stamps, pack_paths
from yolo_data.storage.files import RangeFile, Storage
from yolo_data.storage.paths import is_url
from yolo_data.support import limits
from yolo_data.support.parallel import map_with_progress

_HEADER_BYTES = 2**16  # One request then covers nearly every header.
_SHORTEST_SIDE = 11


@dataclass(frozen=True)
class Listing:
    """The files that one split uses, and how to read them. Making one opens no image."""

    reader: SplitReader
    label_files: Sequence[str]  # Those that its boxes come from.
    label_paths: tuple[str, ...]  # The folders and files in which labels were looked for.
    manifests: Sequence[str] = ()  # The other files that it follows, such as lists and names.
    notes: Sequence[Note] = ()
    count_classes: Callable[[], int] | None = None  # Where only the labels can tell.

    @property
    def images(self) -> list[str]:
        """The image files. What containers hold is not known before they are read."""
        return self.reader.paths if isinstance(self.reader, LooseImages) else []

    @property
    def is_in_containers(self) -> bool:
        return not isinstance(self.reader, LooseImages)


class SplitReader(Protocol):
    def read(self, stamps: Stamps) -> Contents | Index:
        """Return a split's items, or its finished Index if it has one stored.

        `stamps` are those of `Listing.images`.
        """


@dataclass(frozen=True)
class LooseImages:
    """The reader of a split in which each image is a file."""

    storage: Storage
    paths: list[str]  # Sorted and absolute, each once.
    labels_of: Callable[[int, Header], ImageLabels]  # Takes a position in `paths`.
    schema: Schema
    coco_ids: CocoIds | None = None

    def read(self, stamps: Stamps) -> Contents:
        sizes, versions = stamps.sizes, stamps.values[:, 1:]

        def read_item(number: int) -> Item | Note:
            path, size = self.paths[number], sizes[number]
            image = inspect_file(self.storage, path, size)
            if isinstance(image, Note):
                return image
            labels = self.labels_of(number, image.header)
            return Item(path, image, (LOOSE_FILE, 0, size), versions[number].tolist(), labels)

        items = map_with_progress(read_item, range(len(self.paths)), "Scanning", holds_gil=True)
        return Contents(items, self.schema, coco_ids=self.coco_ids)


def scan(listing: Listing, task: str, origin: str, root: str, stamps: Stamps) -> Index:
    """Read a split. `stamps` are those of `listing.images`, taken before this call."""
    contents = listing.reader.read(stamps)
    if isinstance(contents, Index):
        return contents
    contents = contents._replace(notes=[*contents.notes, *listing.notes])
    return build_index(contents, task, root, origin, listing.label_paths, stamps.storage)


def index_of_images(paths: list[str]) -> Index:
    """Index images that have no labels, in the order given."""
    reader = LooseImages(Storage(), paths, lambda number, _: ImageLabels(paths[number]), Schema())
    stamps = Stamps(pack_paths(paths), reader.storage)
    return scan(Listing(reader, (), ()), "", "images", "", stamps)


def listing_of_images(images: list[str], splits: Sequence[Listing], notes: list[Note]) -> Listing:
    """List `images`, each with its labels from the first of some splits that has it.

    The splits must be of loose images, and must number their classes alike.
    """
    readers = [split.reader for split in splits if isinstance(split.reader, LooseImages)]
    found: dict[str, tuple[int, int]] = {}  # Each image's split, and its position there.
    for split, reader in enumerate(readers):
        for position, image in enumerate(reader.paths):
            found.setdefault(image, (split, position))

    def labels_of(number: int, header: Header) -> ImageLabels:
        if images[number] not in found:
            return unlabelled(images[number])
        split, position = found[images[number]]
        return readers[split].labels_of(position, header)

    used = sorted({found[image][0] if image in found else 0 for image in images})
    first, ids = readers[used[0]], None
    if first.coco_ids and len(used) == 1 and all(image in found for image in images):
        image_ids = [first.coco_ids.image_ids[found[image][1]] for image in images]
        ids = first.coco_ids._replace(image_ids=image_ids)
    label_files = tuple(file for split in used for file in splits[split].label_files)
    notes = [*notes, *(note for split in used for note in splits[split].notes)]
    reader = LooseImages(first.storage, images, labels_of, first.schema, ids)
    return Listing(reader, label_files, label_files, notes=notes)


def inspect_file(storage: Storage, path: str, size: int) -> InspectedImage | Note:
    """Read the start of an image file whose stamp gave `size`, or say why it cannot be used."""
    # Pillow takes a failed read for damage, so this quick attempt may not leave an image out.
    if size > 0 and not is_url(path):  # A pipe or a device has no size, and could block.
        with contextlib.suppress(OSError):
            image = storage.retrier.run(path, _inspect_local_file, path, size)
            if isinstance(image, InspectedImage):
                return image
    try:
        if size <= 0:  # It had no stamp, or is no regular file. Find out why.
            storage.read(path, 0, 1)
            size = storage.stamp_of(path)[0]
        file: Any
        with RangeFile(path, size, _HEADER_BYTES, storage) as file:
            return inspect_image(file, size, path)
    except FileNotFoundError:
        return Note(Kind.MISSING_IMAGE, path, detail="it has just gone" if size >= 0 else "")
    except OSError as error:
        return Note(Kind.UNREADABLE_IMAGE, path, detail=error.strerror or "")


def inspect_image(file: IO[bytes], size: int, path: str) -> InspectedImage | Note:
    """Read the start of an open image of `size` bytes, or say why it cannot be used."""
    start = file.read(KEY_BYTES)
    file.seek(0)
    try:
        header = read_header(file)
    except MissingPluginError as error:
        return Note(Kind.MISSING_PACKAGE, path, detail=str(error))
    if header is None:
        return Note(Kind.UNREADABLE_IMAGE, path)
    if note := check_image_size(header, path):
        return note
    # A decoder would take all the memory that the header asks for, and then find pixels missing.
    width, height = header.width, header.height
    decoded_bytes = width * height * header.band_count * (4 if header.is_deep else 1)
    is_short_jpeg = is_jpeg(start) and is_too_short(size, width, height)
    if is_short_jpeg or decoded_bytes > max(limits.IMAGE_BYTES, limits.IMAGE_RATIO * size):
        detail = f"its {size} bytes cannot hold the {width}x{height} pixels that it claims"
        return Note(Kind.UNDECODABLE_IMAGE, path, detail=detail)
    return InspectedImage(header, content_key(size, start))


def check_image_size(header: Header, path: str) -> Note | None:
    """Refuse an image that is too large, and return a note on one that is too small."""
    width, height = header.width, header.height
    if width * height > limits.IMAGE_PIXELS:
        raise DataError(
            f"{path} is {width}x{height}, past {limits.IMAGE_PIXELS} pixels. Split it into "
            "several files."
        )
    if min(width, height) < _SHORTEST_SIDE:
        return Note(Kind.TINY_IMAGE, path, detail=f"{width}x{height}")
    return None


def _inspect_local_file(path: str, size: int) -> InspectedImage | Note:
    with open(path, "rb", buffering=2 * KEY_BYTES) as file:
        return inspect_image(file, size, path)
