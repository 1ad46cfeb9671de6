"""Finding a split as the keys under `dataset` say. Each that was given is obeyed or refused."""

from __future__ import annotations

import os
from dataclasses import replace

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.braces import is_pattern
from yolo_data.reading.discovery.image_sets import SET_FOLDERS, folder_of_set, is_image_set
from yolo_data.reading.discovery.splits import dataset_root
from yolo_data.reading.discovery.written_paths import normalised
from yolo_data.reading.formats import coco, recognition, yolo
from yolo_data.reading.formats.containers import packs
from yolo_data.reading.formats.containers import source as containers
from yolo_data.reading.formats.folder_contents import folder_contents
from yolo_data.reading.formats.per_image import READERS, PerImageSource
from yolo_data.reading.formats.signatures import (
    COCO,
    HUGGING_FACE,
    LVIS,
    MANIFEST_SUFFIXES,
    PARQUET,
    SHARDS,
    VOC,
)
from yolo_data.reading.source import Source
from yolo_data.storage.files import (
    in_working_folder,
    is_file,
    is_folder,
)
from yolo_data.storage.paths import is_http, normal, resolved
from yolo_data.support.wording import listed

# All that `find_source` goes by. An open that differs in none of them may take the fast start.
LOCATING_KEYS = (
    *("name", "format", "box_format", "task"),
    *("train.file", "test.file", "test.annotation"),
)
_FILE_KEYS = {"train": "train.file", "val": "test.file"}
_WITH_BOX_FORMAT = (HUGGING_FACE.key, PARQUET.key, SHARDS.key)
_JSON = {COCO.key, LVIS.key}  # One reader serves both.


def find_source(data: str, split: str, dataset: DatasetSettings) -> Source:
    """Interpret the absolute path `data`."""
    if is_pattern(data):
        return _as_keys_allow(_in_pattern(data, split, dataset), dataset)
    if not (is_folder(data) or is_file(data) or packs.is_pack(data)):
        hint = " The server must list its files, unless they are exported shards." * is_http(data)
        raise DataError(f"The dataset {data} does not exist.{hint}")
    data, key = named_folder(data, dataset), _FILE_KEYS.get(split_of(split) or "")
    if key and dataset.given(key):
        source = _in_given_file(data, split, dataset, key)
    elif is_file(data):
        source = recognition.in_file(data, split, dataset)
    else:
        source = recognition.in_folder(data, split, dataset)
        if isinstance(source, coco.CocoSource) and dataset.task == "pose":
            source = coco.with_keypoints(source)
    if split_of(split) == "val" and (annotation := dataset.given("test.annotation")):
        source = _with_annotation(source, data, normalised(annotation))
    return _as_keys_allow(source, dataset)


def _in_pattern(pattern: str, split: str, dataset: DatasetSettings) -> Source:
    if has_given_file(split, dataset):
        raise DataError(
            f"dataset.{_FILE_KEYS[split_of(split) or '']} names a file, but the dataset is the "
            f"files {pattern}. Leave the key out."
        )
    return containers.in_pattern(pattern, dataset.box_format)


def _as_keys_allow(source: Source, dataset: DatasetSettings) -> Source:
    if dataset.format not in ("auto", source.format) and {dataset.format, source.format} != _JSON:
        raise DataError(
            f"dataset.format is {dataset.format!r}, but {source.origin} is read as {source.format}."
        )
    if dataset.given("box_format") and source.format not in _WITH_BOX_FORMAT:
        raise DataError(
            f"dataset.box_format is for metadata.jsonl, Parquet and shards, but {source.origin} "
            f"is read as {source.format}, which has its own convention."
        )
    return source


def has_given_file(split: str, dataset: DatasetSettings) -> bool:
    """Tell whether the user has said by a key which file this split is."""
    key = _FILE_KEYS.get(split_of(split) or "")
    return bool(key and dataset.given(key))


def named_folder(data: str, dataset: DatasetSettings) -> str:
    """Step into the subfolder `dataset.name`, as Graphcore's root of many datasets needs."""
    inner, name = os.path.join(data, dataset.name), dataset.given("name")
    if not dataset.name or not is_folder(data):
        return data
    if is_folder(inner):
        is_part = split_of(dataset.name) or dataset.name.lower() == "images"
        is_own = recognition.is_a_dataset(data) or yolo.first_manifest(data)
        return data if is_own and (is_part or not name) else normal(inner)
    # Elsewhere the name is only a label for the dataset that was named.
    wrapped = name and name not in data and recognition.wrapped_dataset(data)
    if wrapped and name not in wrapped:
        raise DataError(f"dataset.name is {name!r}, but there is no {inner}.")
    return data


def _in_given_file(data: str, split: str, dataset: DatasetSettings, key: str) -> Source:
    name = normalised(dataset.given(key))
    is_manifest = is_file(data) and data.lower().endswith(MANIFEST_SUFFIXES)
    if is_file(data) and not is_manifest:
        if not data.endswith(os.sep + os.path.basename(name)):
            raise DataError(
                f"dataset.{key} is {name!r}, but the dataset is the file {data}. Name its folder, "
                "or leave the key out."
            )
        return recognition.in_file(data, split, dataset)

    folder = os.path.dirname(data) if is_manifest else data
    files = _files_called(name, folder, key)
    if is_image_set(files[0]):
        found = dataset.format if dataset.format in READERS else VOC.key
        root = folder if files[0].startswith(folder) else folder_of_set(files[0])
        return PerImageSource(found, files, dataset_root(root), is_whole=False)
    if files[0].lower().endswith((".json", ".jsonl", ".xml")):
        return replace(recognition.in_file(files[0], split, dataset), is_whole=False)  # type: ignore[type-var]
    source = recognition.in_list(files[0], dataset_root(folder), dataset, is_whole=False)
    if is_manifest and isinstance(source, yolo.YoloSource):
        manifest = yolo.Manifest.read(data)
        return replace(source, rules=manifest.label_rules(), manifests=manifest.files())
    return source


def _files_called(name: str, folder: str, key: str) -> tuple[str, ...]:
    """Look in the dataset, then among VOC's lists of every year, then in the working folder."""
    direct = resolved(folder, name)
    if is_file(direct):
        return (direct,)
    if is_folder(direct):
        raise DataError(
            f"dataset.{key} must name a file, but {direct} is a folder. Open it by itself."
        )
    folders = folder_contents(folder).folders
    sets = [path for path in folders if path.endswith(SET_FOLDERS)]
    years = [path.rpartition("/ImageSets")[0] for path in sets]
    inner = [recognition.wrapped_dataset(folder) or folder]
    guesses = [[resolved(home, name) for home in homes] for homes in (sets, years, inner)]
    for paths in (*guesses, in_working_folder(name, folder)):
        if found := tuple(filter(is_file, dict.fromkeys(paths))):
            return found
    others = f", nor such a file in {listed(sets)}" * bool(sets)
    raise DataError(f"dataset.{key} is {name!r}, but there is no {direct}{others}.")


def _with_annotation(source: Source, data: str, name: str) -> Source:
    """`dataset.test.annotation` is COCO's val, or else the truth that the evaluator reads."""
    is_coco = isinstance(source, coco.CocoSource)
    if is_coco and source.places[0].endswith(os.path.join(os.sep, name)):
        return source
    homes = [os.path.join(source.root, "annotations"), *[source.root, data] * is_coco]
    paths = [resolved(home, name) for home in homes] + in_working_folder(name, data) * is_coco
    found = next(filter(is_file, paths), None)
    if found is None:
        raise DataError(f"dataset.test.annotation is {name!r}, but there is no {paths[0]}.")
    if is_coco and is_file(data):
        raise DataError(
            f"dataset.test.annotation is {name!r}, but the dataset is the file {data}. Name its "
            "folder, or leave the key out."
        )
    return replace(coco.in_file(found), is_whole=False) if is_coco else source
