"""Reading the options that commands share."""

from __future__ import annotations

import argparse
import os
import warnings

from yolo_data.config import KEYS, Settings, load_config, settings_of
from yolo_data.errors import DataError, DataWarning
from yolo_data.storage.synthetic import synthetic_dataset
from yolo_data.support.arguments import checked_mode, whole_number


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
    arguments.overrides = words


def settings_from(arguments: argparse.Namespace) -> Settings:
    settings = settings_of(load_config(arguments.config, arguments.overrides))
    mode = checked_mode(getattr(arguments, "mode", None) or settings.model.mode, "test_inference")
    return settings.changed({"model.mode": "train" if mode == "train" else "test"})


def required_data(arguments: argparse.Namespace) -> list[str]:
    if arguments.data is None:
        raise DataError(f"Name a dataset, as in: yolo-data {arguments.command} --data path/to/data")
    return list(arguments.data)


def synthetic_data(image_count: int, settings: Settings) -> list[str]:
    """Its images serve both modes by design. `main` restores the filters of warnings."""
    warnings.filterwarnings("ignore", "Train and val", DataWarning)
    return [str(synthetic_dataset(image_count, settings.dataset.shapes_for(True)))]


def micro_batch_size(arguments: argparse.Namespace, settings: Settings) -> int:
    size = settings.model.micro_batch_size if arguments.batch_size is None else arguments.batch_size
    return whole_number("batch_size", size, 1)
