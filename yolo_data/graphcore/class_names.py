"""The file that `model.class_name_path` names, and the datasets whose classes it names."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

from yolo_data.config import ModelSettings, Settings, find_config_file
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.storage.files import Storage


class ClassFile(NamedTuple):
    names: tuple[str, ...]
    category_ids: tuple[str, ...]  # Of each class in a COCO file. Empty if they are not given.


def read_class_file(settings: Settings) -> ClassFile:
    file = find_config_file(settings.model.class_name_path)
    content = Storage().read_yaml(file)
    names, ids = content.get("class_names"), content.get("coco_91_class")
    if not isinstance(names, list):
        raise DataError(f"{file} should hold a list under the key 'class_names'.")
    return ClassFile(tuple(map(str, names)), tuple(map(str, ids)) if isinstance(ids, list) else ())


def class_names(index: Index, settings: Settings) -> Sequence[str]:
    """Return the dataset's names, or else those of the class file.

    The default file has COCO's names, so it serves only the dataset that `dataset.name` names.
    """
    is_chosen = Path(settings.model.class_name_path) != Path(ModelSettings.class_name_path)
    is_the_named_dataset = all(
        Path(part.root).name == settings.dataset.name for part in index.parts
    )
    if index.has_names or not (is_chosen or is_the_named_dataset):
        return index.names
    names = read_class_file(settings).names
    return [*names, *index.names[len(names) :]]
