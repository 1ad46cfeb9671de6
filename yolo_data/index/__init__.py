"""The Index: a dataset's paths, sizes, boxes and class names as flat arrays, and its operations.

Other folders take these names from here. Beyond them they import only the modules that define
data: `notes`, `parts`, `geometry`, `ragged` and `image_bytes`.
"""

# ruff: noqa: F401
from yolo_data.index.arrays import IMAGE_COLUMNS, IndexArrays, Tiling, take_boxes, take_images
from yolo_data.index.copies.identical import copies_among, shared_images
from yolo_data.index.groups import relatives_by_name
from yolo_data.index.index import Index
from yolo_data.index.mirror_names import mirrored_pairs
from yolo_data.index.mixing import joined_by_name, mix
from yolo_data.index.scoring_marks import difficult_rows, marks_of
from yolo_data.index.selecting import renumber_classes, with_joined_classes
from yolo_data.index.splitting import is_side_of_split
from yolo_data.index.summary import describe_contents, describe_polygons_as_boxes, summarise
from yolo_data.index.tiles import cut_into_tiles, relabel_tiles, with_tight_boxes
