"""Draw samples exactly as a model gets them, with their boxes and class names."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path

from yolo_data.batching.drawing import draw_sheet
from yolo_data.cli import options, output
from yolo_data.config import DEFAULT_CONFIG
from yolo_data.errors import DataError
from yolo_data.graphcore.class_names import class_names
from yolo_data.index import locate

_MAX_COUNT = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_loader_options(parser, DEFAULT_CONFIG)
    add = parser.add_argument
    add("--count", type=int, default=16, metavar="N", help="samples to draw; default: 16")
    add("--out", metavar="FILE", help="a .png or .jpg; default: preview.png in inference.plot_dir")


def execute(arguments: argparse.Namespace) -> None:
    settings, data, count = (
        options.settings_from(arguments),
        options.required_data(arguments),
        arguments.count,
    )
    if not 1 <= count <= _MAX_COUNT:
        raise DataError(f"--count must be from 1 to {_MAX_COUNT}, not {count}.")
    root = Path(locate(data, options.SPLITS[settings.model.mode], settings.dataset).root)
    if arguments.out is None:
        file = output.default_picture(settings, "preview.png", [data, root])
    else:
        file = output.chosen_file(arguments.out, [data, root])
    with options.loader_from(arguments, settings, data) as loader:
        batches = list(itertools.islice(loader, -(-count // loader.batch_size)))
    output.save_picture(draw_sheet(batches, class_names(loader.index, root, settings), count), file)
    print(f"Picture: {file}")
