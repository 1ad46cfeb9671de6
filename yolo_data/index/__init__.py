"""The Index: a dataset's paths, sizes, boxes and class names as flat arrays, and its operations.

Other folders take these names from here. Beyond them they import only the modules that define
data: `notes`, `parts`, `geometry`, `ragged` and `image_bytes`.
"""

from yolo_data.index.arrays import Tiling
from yolo_data.index.copies.identical import copies_among, shared_images
from yolo_data.index.groups import relatives_by_name
from yolo_data.index.index import Index
from yolo_data.index.mirror_names import mirrored_pairs
from yolo_data.index.mixing import joined_by_name, mix
from yolo_data.index.scoring_marks import difficult_rows, marks_of
from yolo_data.index.selecting import renumbered, taken, with_joined_classes
from yolo_data.index.splitting import is_side_of_split
from yolo_data.index.summary import contents, has_polygons_as_boxes, polygons_as_boxes, summarise
from yolo_data.index.tiles import cut_again, cut_into_tiles, with_tightness

__all__ = [
    "Index",
    "Tiling",
    "contents",
    "copies_among",
    "cut_again",
    "cut_into_tiles",
    "difficult_rows",
    "has_polygons_as_boxes",
    "is_side_of_split",
    "joined_by_name",
    "marks_of",
    "mirrored_pairs",
    "mix",
    "polygons_as_boxes",
    "relatives_by_name",
    "renumbered",
    "shared_images",
    "summarise",
    "taken",
    "with_joined_classes",
    "with_tightness",
]
