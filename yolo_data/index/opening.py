"""From what the user named to a checked Index."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Sequence

from yolo_data.config import Config, DatasetSettings, Settings, loader_settings
from yolo_data.errors import DataError
from yolo_data.index.cache import cached_scan
from yolo_data.index.formats.recognition import find_source
from yolo_data.index.layout.folders import names_in
from yolo_data.index.layout.splits import MissingSplitError, split_of
from yolo_data.index.notes import Loss, Note
from yolo_data.index.reader import Source
from yolo_data.index.record import Index
from yolo_data.storage.archives import is_archive, unpacked
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.support.log import verbosity
from yolo_data.support.textfiles import StrPath
from yolo_data.support.wording import quoted


def open_index(
    data: StrPath, split: str = "train", cfg: Config | None = None, *, verbose: bool = True
) -> Index:
    """Read one split of a YOLO, COCO or Pascal VOC dataset.

    `data` is a folder, a `data.yaml`, a list of images, an annotation file, or an archive's path
    or URL. The Index has `len()`, `names`, `boxes(i)` and `path(i)`. Bad input raises DataError.
    Without `verbose`, there are no progress bars.
    """
    dataset = loader_settings(cfg).dataset
    with verbosity(verbose):
        index = read_unchecked(locate(data, split, dataset), split, dataset)
    if not len(index):
        lost = [note for note in index.notes if note.kind.loss is Loss.AN_IMAGE]
        raise DataError(f"No usable image in {index.origin}. {_commonest(lost)}")
    lost = [note for note in index.notes if note.kind.loss is Loss.A_BOX]
    if lost and not len(index.box_rows):
        raise DataError(f"No usable box in {index.origin}. {_commonest(lost)}")
    if dataset.strict and index.notes:
        raise DataError(
            f"{index.notes[0]}. {index.notes[0].kind.remedy} dataset.strict refuses every note, "
            f"and there are {len(index.notes)}. yolo-data check lists them."
        )
    return index


def open_for_mode(data: StrPath, settings: Settings, is_training: bool) -> Index:
    """Read the split of train mode, which needs boxes, or that of test mode."""
    index = open_index(data, "train" if is_training else "val", settings)
    if is_training and not len(index.box_rows):
        raise DataError(
            f"There are no boxes to train on in {index.origin}. Labels were looked for in "
            f"{', '.join(index.label_places[:4])}. Use mode 'test' for unlabelled images."
        )
    return index


def locate(data: StrPath, split: str, dataset: DatasetSettings) -> Source:
    """Find a split's files, after unpacking the archive if `data` is one."""
    if not isinstance(data, (str, os.PathLike)) or not os.fspath(data):
        raise DataError(f"data must be the path of a dataset, not {quoted(data)}.")
    if not isinstance(split, str) or not split:
        raise DataError(f"split must be a name such as 'train' or 'val', not {quoted(split)}.")
    path = os.path.expanduser(data)
    if is_archive(path):
        path = _innermost(unpacked(path, _cache_folder(split, dataset)))
    return find_source(os.path.abspath(path), split, dataset)


def locate_splits(data: StrPath, dataset: DatasetSettings) -> tuple[dict[str, Source], list[str]]:
    """Find `train` and `val`. One may be missing, and then the reason is returned too."""
    sources, absences = {}, []
    for split in ("train", "val"):
        try:
            sources[split] = locate(data, split, dataset)
        except MissingSplitError as error:
            absences.append(str(error))
    if not sources:
        raise DataError(absences[0])
    return sources, absences


def read_unchecked(source: Source, split: str, dataset: DatasetSettings) -> Index:
    """Read a split even if nothing in it can be used, so that its notes can be shown."""
    return cached_scan(source, _cache_folder(split, dataset), dataset.trust_cache)


def _innermost(folder: str) -> str:
    """Step into the folders of an archive that only wrap its dataset."""
    names = names_in(folder)
    inner = os.path.join(folder, *names[:1])
    is_wrapper = len(names) == 1 and os.path.isdir(inner) and not os.path.islink(inner)
    if is_wrapper and not split_of(names[0]) and names[0].lower() != "images":
        return _innermost(inner)
    return folder


def _cache_folder(split: str, dataset: DatasetSettings) -> Path:
    return cache_folder(dataset.split(split_of(split) == "train").cache_path)


def _commonest(notes: Sequence[Note]) -> str:
    kind, count = Counter(note.kind for note in notes).most_common(1)[0]
    first = next(note for note in notes if note.kind is kind)
    return f"{first}{f', and {count - 1} more like it' * (count > 1)}. {kind.remedy}"
