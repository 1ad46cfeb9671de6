"""The Index: the one form that every dataset format is read into."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index import selecting, splitting
from yolo_data.index.arrays import Tiling, Window
from yolo_data.index.copies import near
from yolo_data.index.geometry import Geometry, boxes_around_outlines
from yolo_data.index.notes import Note
from yolo_data.index.parts import CocoIds, Part
from yolo_data.index.tiles import cut_into_tiles
from yolo_data.support.fingerprint import fingerprint_of
from yolo_data.support.wording import quoted


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    """A dataset's images, with their sizes and boxes. `open_index` makes one, sorted by path.

    `len()`, `names`, `notes`, `boxes(i)`, `path(i)`, `window(i)`, `select`, `split`, `tiles` and
    `near_copies` are public. The arrays are private, and flat, so that a million images make few
    Python objects.
    """

    path_bytes: np.ndarray  # (bytes,) uint8, every absolute path in turn
    path_offsets: np.ndarray  # (N + 1,) int64 into path_bytes
    image_wh: np.ndarray  # (N, 2) int64, of the upright image
    orientations: np.ndarray  # (N,) uint8, the EXIF orientation still to apply after decoding
    bands: np.ndarray  # (N, 3) uint8: a Header's band_count, layout and is_deep
    content_keys: np.ndarray  # (N,) int64, which identical files share, and few others do
    spans: np.ndarray  # (N, 3) int64: a container of its part or OWN_FILE, an offset and a length
    versions: np.ndarray  # (N, 2) int64, which change when the image does, or zeros if unknown
    box_rows: np.ndarray  # (M, 5) float32: class from 0, then cx, cy, w, h as fractions
    box_offsets: np.ndarray  # (N + 1,) int64 into box_rows
    part_ids: np.ndarray  # (N,) int64, each image's place in `parts`
    part_rows: np.ndarray  # (N,) int64, each image's place in its part, as that was read
    parts: tuple[Part, ...]
    names: tuple[str, ...]
    notes: tuple[Note, ...]
    polygon_count: int  # Rows that were read as their enclosing box.
    origin: str  # What was read, for messages. Pixel caches are named after it.
    label_places: tuple[str, ...]  # Where labels were looked for.
    has_names: bool  # False if `names` are only numbers, for want of any others.
    copies: tuple[Note, ...] = ()  # A loader warns of these. Each split by itself is in order.
    shares: tuple[float, ...] | None = None  # Of an epoch, for each group of parts.
    geometry: Geometry | None = None  # Only if it was read for a task that needs it.
    tiling: Tiling | None = None  # If its images are tiles. Each has the path of its whole image.

    def __len__(self) -> int:
        return len(self.image_wh)

    def __repr__(self) -> str:
        kind = "tiles" if self.tiling else "images"
        return f"<Index of {len(self)} {kind} and {len(self.box_rows)} boxes: {self.origin}>"

    def boxes(self, i: int) -> np.ndarray:
        """Return image `i`'s (n, 5) rows of class (from 0), cx, cy, w, h, as fractions."""
        return self.box_rows[self._run(self.box_offsets, i)].copy()

    def path(self, i: int) -> str:
        """Return image `i`'s absolute path or URL. In a shard it follows the shard's own."""
        return os.fsdecode(self.path_bytes[self._run(self.path_offsets, i)].tobytes())

    def select(
        self,
        classes: Sequence[str] | Mapping[str, str] | None = None,
        fraction: float | None = None,
        images: Any = None,
        seed: int = 0,
        empty: bool = True,
    ) -> Index:
        """Return an index of some of the classes, or some of the images.

        Args:
            classes: The names to keep, in their new order, or a mapping from old names to new
                ones, which may merge them. Images that are left without boxes stay.
            fraction: Keep this share of the images. A smaller one keeps a subset of a larger one's.
            images: Positions, file names or paths, which keep their order, or a mask. `fraction`
                applies to these.
            seed: With each image's path in its dataset, it decides which `fraction` keeps.
            empty: If false, leave out the images that have no box after the other choices.
        """
        index = self if images is None else selecting.with_images(self, images)
        index = index if fraction is None else selecting.with_fraction(index, fraction, seed)
        index = index if classes is None else selecting.with_classes(index, classes)
        return index if empty else selecting.without_empty(index)

    def split(
        self, val_fraction: float, seed: int = 0, groups: Any = "auto", stratify: bool = False
    ) -> tuple[Index, Index]:
        """Return a train and a val index, with each group of related images on one side.

        An image's side depends on the seed and on its path within its dataset, so it stays there
        as the dataset grows or is moved. A group goes with the first of its paths.

        Args:
            groups: `"auto"` joins near copies, and files whose names show one photograph or video.
                `"folders"` joins a folder's images. A list with a key for each image, or a function
                of its path, joins those with equal keys. Identical files and the tiles of one
                image are always joined, and `"files"` joins nothing else.
            stratify: Give each side its share of every class. Sides then depend on all the labels.
        """
        return splitting.train_and_val(self, val_fraction, seed, groups, stratify)

    def near_copies(self, other: Index | None = None) -> np.ndarray:
        """Return the (n, 2) sorted positions of the pairs of images that show the same picture.

        A copy may be saved again, resized, mirrored, or slightly cropped or recoloured. Flat and
        damaged images have no copies. Among many copies of one picture, each is paired with about
        its 16 closest. The first call decodes every image, and later ones use a cache.

        Args:
            other: With it, a pair is a position in this index and then one in `other`. Without
                it, both are in this index, and the lower one comes first.
        """
        if other is not None and not isinstance(other, Index):
            raise DataError(f"other must be an Index, as open_index gives, not {quoted(other)}.")
        return near.near_copies(self, other)

    def tiles(self, size: int, overlap: float = 0.2, empty_share: float = 1.0) -> Index:
        """Return an index of square windows, at the images' own resolution.

        Labels are clipped to each, by their outlines where they have any. The last of a row or
        column ends at the image's edge.

        Args:
            size: In pixels. An image that is narrower or lower gives tiles of its own extent.
            overlap: The least fraction of `size` that neighbours share. An object that is no
                larger than that lies whole in some tile.
            empty_share: Leave out tiles without a box until they are at most this share of all.
        """
        from yolo_data.reading.reader import with_outlines

        configs = [part.request.dataset for part in self.parts if part.request]
        is_tight = all(dataset.tight_boxes for dataset in configs)
        is_by_path = any(dataset.empty_tiles_by_path for dataset in configs)
        whole = with_outlines(self) if is_tight else self
        return cut_into_tiles(whole, size, overlap, empty_share, is_tight, is_by_path)

    def window(self, i: int) -> Window:
        """Return the position of tile `i`'s image before the cut, and x0, y0, x1, y1 in it."""
        place, tiling = self.place(i), self.tiling
        if not tiling:
            return Window(place, (0, 0, self.image_wh.item(place, 0), self.image_wh.item(place, 1)))
        return Window(tiling.parents.item(place), tuple(tiling.rectangles[place].tolist()))

    @property
    def whole(self) -> Index:
        """The images that its tiles were cut from, or else itself."""
        return self.tiling.whole if self.tiling else self

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the sizes and boxes, but not the paths, so that a dataset may be moved."""
        return fingerprint_of(self.image_wh, self.box_offsets, self.box_rows)

    @cached_property
    def follows_outline(self) -> np.ndarray:
        """(M,) booleans, true for a box that stands for an outline, and moves as that does."""
        if self.tiling:
            return self.tiling.follows_outline
        if not (self.geometry and len(self.geometry.points)):
            return np.zeros(len(self.box_rows), bool)
        image_wh = self.image_wh[self.box_images()]
        return boxes_around_outlines(self.geometry, self.box_rows[:, 1:], image_wh)

    @property
    def has_versions(self) -> bool:
        """Whether a cache can tell that an image has changed. Not so for a record never read."""
        return all(part.root for part in self.parts) or bool(self.versions.any(axis=1).all())

    @property
    def coco_ids(self) -> CocoIds | None:
        """The ids of its own classes and images, if they all come from one COCO file."""
        part, *others = self.parts
        if others or not (ids := part.coco_ids):
            return None
        category_ids = part.ids_by_class(ids.category_ids, len(self.names))
        image_ids = [ids.image_ids[row] for row in self.part_rows.tolist()]
        return CocoIds(ids.annotation_file, category_ids, image_ids)

    def paths(self) -> list[str]:
        content, offsets = self.path_bytes.tobytes(), self.path_offsets.tolist()
        return [os.fsdecode(content[start:stop]) for start, stop in zip(offsets, offsets[1:])]

    def images_of(self, rows: np.ndarray | int) -> np.ndarray:
        """Return the image that each of some rows of `box_rows` belongs to."""
        return np.asarray(np.searchsorted(self.box_offsets, rows, "right") - 1)

    def box_images(self) -> np.ndarray:
        """Return the image of every row of `box_rows`."""
        return np.repeat(np.arange(len(self)), np.diff(self.box_offsets))

    def groups(self) -> np.ndarray:
        """Return each image's place in `shares`."""
        return np.array([part.group for part in self.parts])[self.part_ids]

    def _run(self, offsets: np.ndarray, i: int) -> slice:
        place = self.place(i)
        return slice(offsets[place], offsets[place + 1])

    def place(self, i: int) -> int:
        """Return `i` counted from the start, or raise IndexError."""
        if not -len(self) <= i < len(self):
            raise IndexError(f"Image {i} is outside an index of {len(self)} images.")
        return range(len(self))[i]
