"""Stage 1: finding the files of a dataset, and reading them into an Index."""

# ruff: noqa: F401
from yolo_data.reading.finding import Data, paths_in, roots_of
from yolo_data.reading.opening import check_val_mode, open_for_mode, open_index, open_split
from yolo_data.reading.reader import WHOLE, read_splits
from yolo_data.reading.scan import index_of_images
