"""The flat arrays of an Index, on which all of its operations work.

`Index` extends `IndexArrays` with the methods that users call. An operation takes `AnyIndex` and
returns the class that it was given, so no operation needs to import `Index`.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar, cast

import numpy as np

from yolo_data.index.geometry import Geometry, boxes_fit_outlines
from yolo_data.index.notes import Note
from yolo_data.index.parts import CocoIds, Part
from yolo_data.index.ragged import positions_in_ragged, take_ragged
from yolo_data.support.fingerprint import fingerprint_of

# The arrays that have one row for each image.
IMAGE_COLUMNS = (
    "image_wh",
    "orientations",
    "bands",
    "content_keys",
    "spans",
    "versions",
    "part_ids",
    "part_rows",
)

AnyIndex = TypeVar("AnyIndex", bound="IndexArrays")


@dataclass(frozen=True, eq=False, repr=False)
class IndexArrays:
    """N images and their M boxes. The arrays are flat, so a million images make few objects."""

    path_bytes: np.ndarray  # (bytes,) uint8, every absolute path in turn
    path_offsets: np.ndarray  # (N + 1,) int64 into path_bytes
    image_wh: np.ndarray  # (N, 2) int64, of the upright image
    orientations: np.ndarray  # (N,) uint8, the EXIF orientation still to apply after decoding
    bands: np.ndarray  # (N, 3) uint8: a Header's band_count, layout and is_deep
    content_keys: np.ndarray  # (N,) int64, which identical files share, and few others do
    spans: np.ndarray  # (N, 3) int64: a container of its part or LOOSE_FILE, an offset and a length
    versions: np.ndarray  # (N, 2) int64, which change when the image does, or zeros if unknown
    box_rows: np.ndarray  # (M, 5) float32: class from 0, then cx, cy, w, h as fractions
    box_offsets: np.ndarray  # (N + 1,) int64 into box_rows
    part_ids: np.ndarray  # (N,) int64, each image's position in `parts`
    part_rows: np.ndarray  # (N,) int64, each image's position in its part, as that was read
    parts: tuple[Part, ...]
    names: tuple[str, ...]
    origin: str  # What was read, for messages. Pixel caches are named after it.
    label_paths: tuple[str, ...]  # Where labels were looked for.
    has_names: bool  # False if `names` are only numbers, because the dataset gives no names.
    notes: tuple[Note, ...] = ()
    polygon_count: int = 0  # Rows that were read as their enclosing box.
    # On identical files in train and val. A loader warns of them, but neither split is at fault.
    copies: tuple[Note, ...] = ()
    shares: tuple[float, ...] | None = None  # Of an epoch, for each dataset of a weighted mix.
    geometry: Geometry | None = None  # Only if the index was read for a task that needs shapes.
    tiling: Tiling | None = None  # If the images are tiles. Each has the path of its whole image.

    def __len__(self) -> int:
        return len(self.image_wh)

    def path(self, i: int) -> str:
        """Return image `i`'s absolute path or URL. In a shard, it starts with the shard's path."""
        position = self.position(i)
        start, stop = self.path_offsets[position], self.path_offsets[position + 1]
        return os.fsdecode(self.path_bytes[start:stop].tobytes())

    def paths(self) -> list[str]:
        content, offsets = self.path_bytes.tobytes(), self.path_offsets.tolist()
        return [os.fsdecode(content[start:stop]) for start, stop in zip(offsets, offsets[1:])]

    def position(self, i: int) -> int:
        """Return `i` counted from the start, or raise IndexError."""
        if not -len(self) <= i < len(self):
            raise IndexError(f"Image {i} is outside an index of {len(self)} images.")
        return range(len(self))[i]

    def images_of(self, rows: np.ndarray | int) -> np.ndarray:
        """Return the image that each of some rows of `box_rows` belongs to."""
        return np.asarray(np.searchsorted(self.box_offsets, rows, "right") - 1)

    def box_images(self) -> np.ndarray:
        """Return the image of every row of `box_rows`."""
        return np.repeat(np.arange(len(self)), np.diff(self.box_offsets))

    def share_ids(self) -> np.ndarray:
        """Return each image's position in `shares`."""
        return np.array([part.share_id for part in self.parts])[self.part_ids]

    @property
    def whole(self: AnyIndex) -> AnyIndex:
        """The index of the images that the tiles were cut from. Without tiles, this index."""
        return cast(AnyIndex, self.tiling.whole) if self.tiling else self

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the sizes and boxes, but not the paths, so that a dataset may be moved."""
        return fingerprint_of(self.image_wh, self.box_offsets, self.box_rows)

    @cached_property
    def follows_outline(self) -> np.ndarray:
        """(M,) booleans, true for a box that is fitted to its outline again after a transform.

        A box that includes hidden parts, or whose outline is in another unit, says more than that
        outline does. An outline that is an upright rectangle says no more than its box.
        """
        if self.tiling:
            return self.tiling.follows_outline
        if not self.geometry or not len(self.geometry.points):
            return np.zeros(len(self.box_rows), bool)
        image_wh = self.image_wh[self.box_images()]
        do_follow = boxes_fit_outlines(self.geometry, self.box_rows[:, 1:], image_wh)
        do_follow[self.geometry.upright_rectangles()] = False
        return do_follow

    @property
    def has_versions(self) -> bool:
        """Whether a cache can tell that an image has changed. An unread record has no version."""
        return all(part.root for part in self.parts) or bool(self.versions.any(axis=1).all())

    @property
    def coco_ids(self) -> CocoIds | None:
        """The ids of the classes and images, if they all come from one COCO file."""
        part = self.parts[0]
        ids = part.coco_ids
        if len(self.parts) > 1 or not ids:
            return None
        category_ids = part.ids_by_class(ids.category_ids, len(self.names))
        image_ids = [ids.image_ids[row] for row in self.part_rows.tolist()]
        return CocoIds(ids.annotation_file, category_ids, image_ids)


@dataclass(frozen=True, eq=False)
class Tiling:
    """Where N tiles lie in their whole images, and how much they show of their M boxes."""

    whole: IndexArrays
    parents: np.ndarray  # (N,) int64, each tile's image in `whole`
    rectangles: np.ndarray  # (N, 4) int64: x0, y0, x1, y1 in pixels of that image
    # (M,) float32, the area of each object in its tile over the most that a tile could show of it
    box_shares: np.ndarray
    follows_outline: np.ndarray  # (M,) bool: the box encloses what the tile shows of an outline
    is_tight: bool  # Whether objects that have an outline were clipped by it.
    is_by_content: bool = False  # Whether the empty tiles differ from those that paths choose.

    @classmethod
    def of(cls, index: IndexArrays) -> Tiling:
        """Return an index's tiling. Without one, each image counts as a single tile."""
        if index.tiling:
            return index.tiling
        return cls(
            whole=index,
            parents=np.arange(len(index)),
            rectangles=np.hstack([np.zeros_like(index.image_wh), index.image_wh]),
            box_shares=np.ones(len(index.box_rows), np.float32),
            follows_outline=np.zeros(len(index.box_rows), bool),
            is_tight=False,
        )

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.parents, self.rectangles)

    @cached_property
    def is_cut(self) -> np.ndarray:
        """(N,) booleans, false for a tile that is all of its image."""
        sides = self.rectangles[:, 2:] - self.rectangles[:, :2]
        return (sides < self.whole.image_wh[self.parents]).any(axis=1)

    def has_whole_boxes(self, rows: np.ndarray | slice) -> np.ndarray:
        """Say of some boxes whether the tile's edge has cut next to nothing off them."""
        return self.box_shares[rows] > 0.99

    def first_siblings(self, tiles: np.ndarray) -> np.ndarray:
        """Return the first tile of each tile's image. The file is read under that tile's number."""
        order, offsets = self._by_parent
        return order[offsets[self.parents[tiles]]]

    def tiles_of(self, parent: int) -> np.ndarray:
        order, offsets = self._by_parent
        return order[offsets[parent] : offsets[parent + 1]]

    def take_boxes(self, rows: np.ndarray) -> Tiling:
        return replace(
            self, box_shares=self.box_shares[rows], follows_outline=self.follows_outline[rows]
        )

    @cached_property
    def _by_parent(self) -> tuple[np.ndarray, np.ndarray]:
        """The tiles sorted by their image, and the offsets at which each image's tiles begin."""
        counts = np.bincount(self.parents, minlength=len(self.whole))
        return np.argsort(self.parents, kind="stable"), np.append(0, np.cumsum(counts))


def take_images(index: AnyIndex, positions: np.ndarray, choice: str) -> AnyIndex:
    """Return the images at some positions, with their labels.

    `choice` describes the subset. It is added to `origin`, so each subset has its own pixel cache.
    """
    box_rows, box_offsets = take_ragged(index.box_rows, index.box_offsets, positions)
    geometry, tiling = index.geometry, index.tiling
    if geometry or tiling:
        rows = positions_in_ragged(index.box_offsets, positions)
        if geometry:
            geometry = geometry.taken(rows)
        if tiling:
            parents, rectangles = tiling.parents[positions], tiling.rectangles[positions]
            tiling = replace(tiling.take_boxes(rows), parents=parents, rectangles=rectangles)
    return replace(
        take_image_columns(index, positions),
        box_rows=box_rows,
        box_offsets=box_offsets,
        geometry=geometry,
        tiling=tiling,
        origin=f"{index.origin} ({choice})",
    )


def take_image_columns(index: AnyIndex, positions: np.ndarray) -> AnyIndex:
    """Take the paths and IMAGE_COLUMNS at some positions. The caller must replace the labels."""
    path_bytes, path_offsets = take_ragged(index.path_bytes, index.path_offsets, positions)
    columns = {name: getattr(index, name).take(positions, axis=0) for name in IMAGE_COLUMNS}
    return replace(index, path_bytes=path_bytes, path_offsets=path_offsets, **columns)


def take_boxes(index: AnyIndex, rows: np.ndarray) -> AnyIndex:
    """Keep every image, but only some ascending rows of `box_rows`."""
    return replace(
        index,
        box_rows=index.box_rows.take(rows, axis=0),
        box_offsets=np.searchsorted(rows, index.box_offsets),
        geometry=index.geometry.taken(rows) if index.geometry else None,
        tiling=index.tiling.take_boxes(rows) if index.tiling else None,
    )
