"""The Index: the one form that every dataset format is read into, with its public methods."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.config.dataset_keys import OUTLINES
from yolo_data.errors import DataError
from yolo_data.index import selecting
from yolo_data.index.arrays import IndexArrays
from yolo_data.index.copies.near import find_near_copies
from yolo_data.index.splitting import split_into_train_and_val
from yolo_data.index.tiles import cut_into_tiles
from yolo_data.support.wording import quoted


@dataclass(frozen=True, eq=False, repr=False)
class Index(IndexArrays):
    """A dataset's images, with their sizes and boxes. `open_index` makes one, sorted by path.

    `len()`, `names`, `notes`, `boxes(i)`, `path(i)`, `window(i)`, `select`, `split`, `tiles` and
    `near_copies` are public. The arrays are private.
    """

    def __repr__(self) -> str:
        kind = "tiles" if self.tiling else "images"
        return f"<Index of {len(self)} {kind} and {len(self.box_rows)} boxes: {self.origin}>"

    def boxes(self, i: int) -> np.ndarray:
        """Return image `i`'s (n, 5) rows of class (from 0), cx, cy, w, h, as fractions."""
        position = self.position(i)
        return self.box_rows[self.box_offsets[position] : self.box_offsets[position + 1]].copy()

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
        index = self
        if images is not None:
            index = selecting.select_images(index, images)
        if fraction is not None:
            index = selecting.select_fraction(index, fraction, seed)
        if classes is not None:
            index = selecting.select_classes(index, classes)
        if not empty:
            index = selecting.drop_empty_images(index)
        return index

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
        return split_into_train_and_val(self, val_fraction, seed, groups, stratify)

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
        return find_near_copies(self, other)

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
        # An index for detection is read without outlines, so its label files may be read again.
        # This is the one import that points up the layers, and pyproject.toml names it.
        from yolo_data.reading.reader import with_geometry

        configs = [part.request.dataset for part in self.parts if part.request]
        is_tight = all(dataset.tight_boxes for dataset in configs)
        is_by_path = any(dataset.empty_tiles_by_path for dataset in configs)
        whole = with_geometry(self, OUTLINES) if is_tight else self
        return cut_into_tiles(whole, size, overlap, empty_share, is_tight, is_by_path)

    def window(self, i: int) -> Window:
        """Return the position of tile `i`'s image before the cut, and x0, y0, x1, y1 in it."""
        position, tiling = self.position(i), self.tiling
        if not tiling:
            width, height = self.image_wh[position].tolist()
            return Window(position, (0, 0, width, height))
        return Window(tiling.parents.item(position), tuple(tiling.rectangles[position].tolist()))


class Window(NamedTuple):
    """Where a tile lies."""

    image: int  # A position in the index that the tile was cut from.
    rectangle: tuple[int, int, int, int]  # x0, y0, x1, y1 in pixels of that image, upright
