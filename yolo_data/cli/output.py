"""The files that commands write, none of which may land in a dataset."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from PIL import Image
from yacs.config import CfgNode

from yolo_data.cache_folder import cache_folder
from yolo_data.config import find_config_file
from yolo_data.config_schema import DEFAULTS
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.textfiles import StrPath, read_yaml


def default_picture(cfg: CfgNode, name: str, dataset_paths: Iterable[StrPath]) -> Path:
    """`dataset_paths` are what the user named, and the root that was found for it."""
    file = _real(Path(cfg.inference.plot_dir, name))
    return cache_folder() / "plots" / name if _holder(file, dataset_paths) else file


def chosen_file(path: str, dataset_paths: Iterable[StrPath]) -> Path:
    file = _real(path)
    if holder := _holder(file, dataset_paths):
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


def class_names(index: Index, root: Path, cfg: CfgNode) -> Sequence[str]:
    """Prefer the dataset's names. COCO's, the default, would mislabel any other dataset."""
    is_chosen = Path(cfg.model.class_name_path) != Path(DEFAULTS["model"]["class_name_path"])
    if index.has_names or not (is_chosen or root.name == cfg.dataset.name):
        return index.names
    file = find_config_file(cfg.model.class_name_path)
    names = read_yaml(file).get("class_names")
    if not isinstance(names, list):
        raise DataError(f"{file} should hold a list under the key 'class_names'.")
    return [*map(str, names), *index.names[len(names) :]]


def _holder(file: Path, paths: Iterable[StrPath]) -> Path | None:
    return next((path for path in map(_real, paths) if path in (file, *file.parents)), None)


def _real(path: StrPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
