"""`yolo-data generate`: a small dataset of coloured shapes."""

from __future__ import annotations

import argparse

from yolo_data.export import export
from yolo_data.export.exporting import new_folder
from yolo_data.reading import open_index
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import printable
from yolo_data.synthetic import synthetic_dataset

_VAL_SHARE = 5  # One image in this many.


def execute(arguments: argparse.Namespace) -> None:
    count, task = whole_number("--images", arguments.images, _VAL_SHARE), arguments.task
    folder = new_folder(arguments.folder, [])
    source = synthetic_dataset(count, "" if task == "detect" else task)
    index, train_count = open_index(source, cfg={"dataset.task": task}), count - count // _VAL_SHARE
    train = index.select(images=range(train_count))
    val = index.select(images=range(train_count, count))
    export({"train": train, "val": val}, folder, copy=True)
    print(printable(f"Wrote {len(train)} train and {len(val)} val images to {folder}."))
