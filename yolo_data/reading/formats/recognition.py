"""Working out which format a folder or a file has, and where a split is."""

from __future__ import annotations

import os

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index.parts import SPLITS, split_of
from yolo_data.reading.discovery.folders import is_image_name, is_under, names_in, split_listing
from yolo_data.reading.discovery.image_lists import first_listed_image, is_image_list
from yolo_data.reading.discovery.image_sets import folder_of_set, is_image_set
from yolo_data.reading.discovery.pairing import pair_labels
from yolo_data.reading.discovery.splits import (
    MissingSplitError,
    dataset_around,
    dataset_root,
    split_on_way,
    split_places,
)
from yolo_data.reading.formats import coco, per_image, per_split, yolo
from yolo_data.reading.formats.containers import packs
from yolo_data.reading.formats.containers import source as containers
from yolo_data.reading.formats.folder_contents import FolderContents, folder_contents
from yolo_data.reading.formats.listed import ListedSource
from yolo_data.reading.formats.per_image import PerImageSource
from yolo_data.reading.formats.signatures import (
    COCO,
    CVAT,
    HUGGING_FACE,
    LABELME,
    LVIS,
    MANIFEST_SUFFIXES,
    PARQUET,
    SHARDS,
    VOC,
    YOLO,
    Format,
    format_of,
    format_of_most,
    is_numbered,
    not_understood,
)
from yolo_data.reading.source import Source
from yolo_data.storage.files import (
    can_list,
    is_file,
)

_FIRST_FORMATS = (COCO, VOC, YOLO)  # They win over any other in the same folder.


def in_file(path: str, split: str, dataset: DatasetSettings) -> Source:
    if is_image_name(path):
        raise DataError(f"{path} is one image. Name its folder, or a list of images.")
    name, found = path.lower(), format_of(path)
    if name.endswith(MANIFEST_SUFFIXES):
        return _in_manifest(yolo.Manifest.read(path), split, dataset)
    if is_image_set(path):
        return PerImageSource(VOC.key, (path,), dataset_root(folder_of_set(path)), is_whole=True)
    if found and found in (CVAT, HUGGING_FACE):
        return per_split.in_file(found.key, path, dataset.box_format)
    if found == PARQUET:
        return containers.in_file(found.key, path, dataset.box_format)
    if found == LABELME or name.endswith(".xml"):
        key = LABELME.key if found == LABELME else VOC.key
        return PerImageSource(key, (path,), dataset_root(os.path.dirname(path)), is_whole=True)
    if name.endswith(".json"):
        return coco.in_file(path)
    if name.endswith(".jsonl"):
        raise not_understood(found or Format("", "JSON lines without boxes"), [path])
    if found and not is_image_list(path):
        if found.key:
            raise DataError(f"{path} holds one image's {found.title}. Name the dataset's folder.")
        raise not_understood(found, [path])
    return in_list(path, dataset_root(os.path.dirname(path)), dataset, is_whole=True)


def in_list(list_file: str, root: str, dataset: DatasetSettings, is_whole: bool) -> Source:
    """Read a list of images with the labels of the dataset that they lie in, wherever it is."""
    image = first_listed_image(list_file, root)
    home = dataset_around(os.path.dirname(image)) if image else root  # It may list ids.
    root = home if image and not is_under(image, root) else root
    is_yolo = dataset.format in ("auto", YOLO.key)
    if is_yolo and image and pair_labels([image], yolo.LABEL_FILES, root).label_files[0]:
        return yolo.YoloSource((list_file,), root, is_whole)
    # With nothing to mark the dataset's folder, the labels may lie in the one above the images.
    home = root if is_under(home, root) and not folder_contents(home).label_files else home
    contents = folder_contents(home)
    found = YOLO if is_yolo and YOLO in contents.label_files else _chosen(home, contents, dataset)
    if found.key in per_image.READERS:
        return PerImageSource(found.key, (list_file,), home, is_whole)
    splits: dict[Source, None] = {}
    for split in SPLITS if found not in (YOLO, SHARDS, PARQUET) else ():
        with ignoring_bad_input():
            splits[_of_format(found, home, contents, split, dataset)] = None
    if not splits:
        return yolo.YoloSource((list_file,), root, is_whole)
    return ListedSource((list_file,), tuple(splits), home, is_whole)


def in_folder(folder: str, split: str, dataset: DatasetSettings) -> Source:
    if dataset.format in ("auto", SHARDS.key) and packs.is_pack(folder):
        return packs.in_folder(folder, split)
    if dataset.format in ("auto", YOLO.key) and (manifest := yolo.first_manifest(folder)):
        return _in_manifest(manifest, split, dataset)
    if usual_list := _usual_list(folder, split, dataset):
        return in_list(usual_list, dataset_root(folder), dataset, is_whole=False)
    if wrapped := wrapped_dataset(folder):
        return in_folder(wrapped, split, dataset)
    contents = folder_contents(folder)
    return _of_format(_chosen(folder, contents, dataset), folder, contents, split, dataset)


def is_a_dataset(folder: str) -> bool:
    return bool(split_places(folder)) or "images" in map(str.lower, names_in(folder))


def wrapped_dataset(folder: str) -> str | None:
    """Find the dataset in a folder that only wraps it, whose splits would otherwise be merged."""
    if is_a_dataset(folder) or _names_splits(folder):
        return None
    contents, (files, folders) = folder_contents(folder), split_listing(folder)
    seen = contents.label_files.keys()
    if seen & {COCO, LVIS} or (seen & {CVAT, HUGGING_FACE} and not seen & {VOC, YOLO}):
        return None  # Such files name their images and splits themselves.
    if len(folders) == 1 and all(name.lower().startswith(("readme", "license")) for name in files):
        only = os.path.join(folder, folders[0])
        return None if os.path.islink(only) else only  # A link may lead round in a circle.
    roots = {dataset_root(path) for path in contents.folders if split_of(os.path.basename(path))}
    roots.update(path for path in contents.folders if can_list(path) and yolo.manifests_in(path))
    inner = sorted(root for root in roots if root.startswith(folder + os.sep))
    owners = {
        next((root for root in inner if is_under(images, root)), "")
        for images in contents.image_folders
    }
    if "" in owners or not owners:
        return None
    if len(owners) > 1:
        raise DataError(f"{folder} holds several datasets: {', '.join(sorted(owners))}. Name one.")
    return owners.pop()


def _in_manifest(manifest: yolo.Manifest, split: str, dataset: DatasetSettings) -> Source:
    """Beside shards, it may name them, or nothing, or the folders that they were packed from."""
    folder = manifest.home
    try:
        named = containers.in_manifest(manifest, split, dataset.box_format)
    except MissingSplitError:
        if manifest.leads_anywhere():
            raise
        if packs.is_pack(folder):
            return packs.in_folder(folder, split)
        found = _containers_in(contents := folder_contents(folder), dataset)
        if len(found) != 1 or contents.image_folders:
            raise
        return _of_format(next(iter(found)), folder, contents, split, dataset)
    return named or yolo.in_manifest(manifest, split)


def _names_splits(folder: str) -> bool:
    return any(map(yolo.Manifest.has_splits, yolo.manifests_in(folder)))


def _usual_list(folder: str, split: str, dataset: DatasetSettings) -> str | None:
    """Find Graphcore's `train2017.txt` or `val2017.txt`."""
    if split_of(split) not in ("train", "val") or dataset.format not in ("auto", YOLO.key):
        return None
    path = os.path.join(folder, dataset.split(split_of(split) == "train").file)
    return path if is_file(path) else None


def _chosen(folder: str, contents: FolderContents, dataset: DatasetSettings) -> Format:
    seen = {found: files for found, files in contents.label_files.items() if found.key}
    if not seen or dataset.format != "auto":
        seen.update(_containers_in(contents, dataset))
    if dataset.format == "auto":
        if YOLO in seen and seen.keys() - _FIRST_FORMATS and not format_of_most(seen[YOLO]):
            del seen[YOLO]  # Text files without a single row are no match for real labels.
        chosen = [found for found in _FIRST_FORMATS if found in seen] or list(seen)
    else:
        chosen = [found for found in seen if found.key == dataset.format]
    holds = " and ".join(f"{found.title} ({seen[found][0]})" for found in chosen or seen)
    if len(chosen) > 1:
        raise DataError(
            f"{folder} holds {holds}. Choose with the config key dataset.format "
            f"({' or '.join(found.key for found in chosen)}), or name an annotation file or a "
            "data.yaml."
        )
    if chosen:
        return chosen[0]
    if dataset.format not in ("auto", YOLO.key) and (
        seen or dataset.format not in per_image.READERS
    ):
        raise DataError(
            f"dataset.format is {dataset.format!r}, but {folder} holds {holds or 'no such labels'}."
        )
    if contents.label_files and not contents.image_folders:  # They may lie inside those files.
        raise not_understood(*next(iter(contents.label_files.items())))
    return YOLO if dataset.format == "auto" else Format(dataset.format, "")


def _containers_in(contents: FolderContents, dataset: DatasetSettings) -> dict[Format, list[str]]:
    """Loose images come first, unless they only illustrate shards that name the splits."""
    if dataset.format != "auto":
        return {
            found: own for found, own in contents.containers.items() if found.key == dataset.format
        }
    numbered = {
        found: own for found, own in contents.containers.items() if any(map(is_numbered, own))
    }
    if not (contents.image_folders or contents.containers):
        names = (
            os.path.join(f, name)
            for f in filter(can_list, contents.folders)
            for name in names_in(f)
        )
        for path in sorted(filter(is_numbered, names))[:1]:
            raise DataError(
                f"{path} is compressed, and shards are read in place. Run gunzip on them."
            )
    if numbered.keys() == {SHARDS, PARQUET}:  # img2dataset puts a table beside each shard.
        tars = {path.rpartition(".")[0] for path in numbered[SHARDS]}
        if tars >= {path.rpartition(".")[0] for path in numbered[PARQUET]}:
            del numbered[PARQUET]
    if not contents.image_folders:
        return numbered or contents.containers

    def name_splits(paths: list[str]) -> bool:
        return any(split_on_way(path[len(contents.folders[0]) :]) for path in paths)

    with_splits = {found: own for found, own in numbered.items() if name_splits(own)}
    return {} if name_splits(contents.image_folders) else with_splits


def _of_format(
    found: Format, folder: str, contents: FolderContents, split: str, dataset: DatasetSettings
) -> Source:
    if found in (SHARDS, PARQUET):
        return containers.in_folder(found.key, folder, split, dataset.box_format)
    files = contents.label_files.get(found, [])
    if found in (COCO, LVIS):
        preferred = dataset.test.annotation if split_of(split) == "val" else ""
        return coco.in_folder(folder, files, split, preferred)
    if found in (CVAT, HUGGING_FACE):
        return per_split.in_folder(found.key, folder, files, split, dataset.box_format)
    if found.key in per_image.READERS:
        return per_image.in_folder(found.key, folder, contents.folders, split)
    return yolo.in_folder(folder, split)
