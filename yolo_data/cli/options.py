"""Reading the options that commands share."""

from __future__ import annotations

import argparse
import os

from yolo_data.config import KEYS, Settings, load_config, settings_of
from yolo_data.errors import DataError
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.synthetic import synthetic_dataset


def take_words(arguments: argparse.Namespace, words: list[str]) -> None:
    """Read `[DATA] [KEY VALUE ...]` into `arguments`."""
    if len(words) % 2 and arguments.data is None and words[0] not in KEYS:
        arguments.data, words = words[:1], words[1:]
    if len(words) % 2:
        raise DataError(f"Expected KEY VALUE pairs, not {' '.join(words)!r}.")
    for word in words[::2]:
        if word not in KEYS and os.path.exists(word):
            raise DataError(
                f"{word} is not a config key. Put --data before each of several datasets."
            )
    if getattr(arguments, "no_empty", False):
        words = [*words, "dataset.empty_images", "false"]
    arguments.overrides = words


def settings_from(arguments: argparse.Namespace) -> Settings:
    settings = settings_of(load_config(arguments.config, arguments.overrides))
    mode = getattr(arguments, "mode", None) or settings.model.mode
    checked_mode(mode, "test_inference")
    mode = "test" if mode == "test_inference" else mode
    return for_looking(settings).changed({"model.mode": mode})


def for_looking(settings: Settings) -> Settings:
    """Commands other than `serve` train nothing, so their train mode may read validation data."""
    return settings.changed({"dataset.train_on_val": True})


def required_data(arguments: argparse.Namespace) -> list[str]:
    if arguments.data is None:
        raise DataError(f"Name a dataset, as in: yolo-data {arguments.command} --data path/to/data")
    return list(arguments.data)


def synthetic_data(image_count: int, settings: Settings) -> list[str]:
    dataset = settings.dataset
    task = dataset.shapes_for(True) if dataset.needs_shapes(True) else ""
    return [str(synthetic_dataset(image_count, task))]


def micro_batch_size(arguments: argparse.Namespace, settings: Settings) -> int:
    size = settings.model.micro_batch_size if arguments.batch_size is None else arguments.batch_size
    return whole_number("batch_size", size, 1)
