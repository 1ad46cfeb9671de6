"""Reading the options that commands share: the config, the data, and where to write.

No file that a command writes may land in a dataset.
"""

from __future__ import annotations

import argparse
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator

from PIL import Image

from yolo_data.config import KEYS, Settings, load_config, settings_of
from yolo_data.errors import DataError
from yolo_data.storage.archives import PinnedUrl
from yolo_data.storage.cache_folder import cache_folder, make_private_folder
from yolo_data.storage.paths import StrPath, dataset_holding, is_url, real_path
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.synthetic import synthetic_dataset


def parse_words(arguments: argparse.Namespace, words: list[str]) -> None:
    """Read `[DATA] [KEY VALUE ...]`, the words that are no options, into `arguments`."""
    if len(words) % 2 and arguments.data is None and words[0] not in KEYS:
        arguments.data, words = words[:1], words[1:]
    if arguments.data:
        arguments.data = [PinnedUrl(path) if is_url(path) else path for path in arguments.data]
    if len(words) % 2:
        raise DataError(f"Expected KEY VALUE pairs, not {' '.join(words)!r}.")
    for word in words[::2]:
        if word not in KEYS and os.path.exists(word):
            raise DataError(
                f"{word} is not a config key. Put --data before each of several datasets."
            )
    if arguments.no_empty:
        words = [*words, "dataset.empty_images", "false"]
    arguments.overrides = words


def settings_from(arguments: argparse.Namespace) -> Settings:
    """Load the config and its overrides. Only `run` tells mode `test_inference` from `test`."""
    settings = settings_of(load_config(arguments.config, arguments.overrides))
    mode = getattr(arguments, "mode", None) or settings.model.mode
    checked_mode(mode, "test_inference")
    mode = "test" if mode == "test_inference" else mode
    return allowing_train_on_val(settings).changed({"model.mode": mode})


def allowing_train_on_val(settings: Settings) -> Settings:
    """Commands other than `serve` train nothing, so their train mode may read validation data."""
    return settings.changed({"dataset.train_on_val": True})


def required_data(arguments: argparse.Namespace) -> list[str]:
    if arguments.data is None:
        raise DataError(f"Name a dataset, as in: yolo-data {arguments.command} --data path/to/data")
    return list(arguments.data)


def synthetic_data(image_count: int, settings: Settings) -> list[str]:
    """Return the path of a generated dataset with the shapes that the config needs."""
    dataset = settings.dataset
    task = dataset.shapes_for(True) if dataset.needs_shapes(True) else ""
    return [str(synthetic_dataset(image_count, task))]


def micro_batch_size(arguments: argparse.Namespace, settings: Settings) -> int:
    size = settings.model.micro_batch_size if arguments.batch_size is None else arguments.batch_size
    return whole_number("batch_size", size, 1)


def default_output(settings: Settings, name: str, dataset_paths: Iterable[StrPath]) -> Path:
    """Return where a file goes if no option names it: into `inference.plot_dir`.

    `dataset_paths` are the paths that the user gave for the data, and the roots found for them.
    """
    return outside_dataset(
        Path(settings.inference.plot_dir, name), Path("plots", name), dataset_paths
    )


def outside_dataset(path: StrPath, in_cache: StrPath, dataset_paths: Iterable[StrPath]) -> Path:
    """Return `path`, unless it lies in the dataset. Then use `in_cache`, in the cache folder."""
    if not dataset_holding(real_path(path), dataset_paths):
        return real_path(path)
    with suppress(OSError):  # Writing there says what is wrong.
        make_private_folder(cache_folder() / Path(in_cache).parts[0])
    return cache_folder() / in_cache


def chosen_file(path: str, dataset_paths: Iterable[StrPath]) -> Path:
    """Return the file that an option names, unless it lies in the dataset."""
    file = real_path(path)
    if holder := dataset_holding(file, dataset_paths):
        raise DataError(f"{file} is inside the dataset {holder}. Name a file outside it.")
    return file


@contextmanager
def writing(file: Path) -> Iterator[None]:
    """Make a file's folder, and turn a failure to write the file into a DataError."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise DataError(f"Cannot write {file}: {error.strerror or error}.") from None


def save_picture(picture: Image.Image, file: Path) -> None:
    is_jpeg = file.suffix.lower() in (".jpg", ".jpeg")
    with writing(file):
        picture.save(file, "JPEG" if is_jpeg else "PNG", quality=92, compress_level=1)
