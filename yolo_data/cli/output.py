"""The files that commands write, none of which may land in a dataset."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator

from PIL import Image

from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.storage.cache_folder import cache_folder, make_private_folder
from yolo_data.storage.paths import dataset_holding, real_path
from yolo_data.storage.textfiles import StrPath


def default_output(settings: Settings, name: str, dataset_paths: Iterable[StrPath]) -> Path:
    """`dataset_paths` are what the user named, and the root that was found for it."""
    return default_place(
        Path(settings.inference.plot_dir, name), Path("plots", name), dataset_paths
    )


def default_place(path: StrPath, in_cache: StrPath, dataset_paths: Iterable[StrPath]) -> Path:
    """Return `path`, or a place in the cache folder if that lies in the dataset."""
    if not dataset_holding(real_path(path), dataset_paths):
        return real_path(path)
    with suppress(OSError):  # Writing there says what is wrong.
        make_private_folder(cache_folder() / Path(in_cache).parts[0])
    return cache_folder() / in_cache


def chosen_file(path: str, dataset_paths: Iterable[StrPath]) -> Path:
    file = real_path(path)
    if holder := dataset_holding(file, dataset_paths):
        raise DataError(f"{file} is inside the dataset {holder}. Name a file outside it.")
    return file


@contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise DataError(f"Cannot write {file}: {error.strerror or error}.") from None


def save_picture(picture: Image.Image, file: Path) -> None:
    is_jpeg = file.suffix.lower() in (".jpg", ".jpeg")
    with writing(file):
        picture.save(file, "JPEG" if is_jpeg else "PNG", quality=92, compress_level=1)
