"""Telling what a text or table file holds from its name and its first bytes."""

from __future__ import annotations

import os
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple, Sequence

from yolo_data.errors import DataError
from yolo_data.reading.discovery.image_lists import is_image_list
from yolo_data.reading.discovery.image_sets import is_image_set
from yolo_data.storage.files import (
    head_of,
    is_folder,
)
from yolo_data.support.fingerprint import evenly_spaced
from yolo_data.support.wording import listed


class Format(NamedTuple):
    key: str  # Its value of `dataset.format`, or empty if it cannot be read.
    title: str


YOLO = Format("yolo", "YOLO labels")
COCO = Format("coco", "COCO JSON")
VOC = Format("voc", "Pascal VOC")
LVIS = Format("lvis", "LVIS JSON")
LABELME = Format("labelme", "LabelMe JSON")
CVAT = Format("cvat", "CVAT XML")
DOTA = Format("dota", "DOTA labels")
HUGGING_FACE = Format("huggingface", "Hugging Face metadata")
SHARDS = Format("shards", "tar shards")
PARQUET = Format("parquet", "Parquet")
PANOPTIC = Format("", "COCO panoptic JSON")

NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
_TFRECORD = Format("", "TFRecord")
CONTAINER_FORMATS = {".tar": SHARDS, ".parquet": PARQUET}  # Those that can be read.
_CONTAINERS = {**CONTAINER_FORMATS, ".tfrecord": _TFRECORD, ".record": _TFRECORD}
_NUMBERED = re.compile(
    r"(?:(?:\A|[-_])(?!(?:19|20)\d\d(?:\d{4})?\.)\d+|(?<!\d)0\d+)"  # Not a year or a date.
    r"(?:-of-\d+[-\w]*)?\.(?:parquet|tar|tar\.gz|tgz)\Z"
)
_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_ROWS = (
    (Format("", "VisDrone or MOT labels"), r"(?:-?\d+,){7}(?:-?\d+,-?\d+,)?-?\d+,?"),
    (Format("", "KITTI labels"), rf"[A-Za-z]\S*(?:\s+{_NUMBER}){{14,15}}"),
    (DOTA, rf"(?:{_NUMBER}[\s,;]+){{8}}[^\W\d_].*|imagesource:.*"),
    (YOLO, rf"{_NUMBER}(?:[\s,;]+{_NUMBER}){{4}}.*"),
)
_BOX_WORD = r"(?i:bbox|bndbox|box2d|bounding_?box|rectangle|polygon|regions|x_?min)"
_USUAL_NAMES = {"annotations.xml": CVAT, "metadata.jsonl": HUGGING_FACE}
_TABLE = Format("", "a table of boxes, as in Open Images")
_CONTENTS = {
    ".json": (
        (PANOPTIC, r'"segments_info"'),
        (LVIS, r'"not_exhaustive_category_ids"|lvisdataset\.org'),
        (COCO, r'\A(?=.*"(?:images|annotations)"\s*:\s*\[)(?=.*"(?:image_id|file_name)")'),
        (LABELME, r'"shapes"\s*:\s*\[|"imageData"'),
        (Format("", "JSON of an unknown format"), _BOX_WORD),
    ),
    ".jsonl": (
        (HUGGING_FACE, r'\A(?=.*"file_name")(?=.*"bbox")'),
        (Format("", "JSON lines of an unknown format"), _BOX_WORD),
    ),
    ".xml": (
        (CVAT, r"<annotations[\s>]"),
        (VOC, r"<annotation[\s>]"),
        (Format("", "XML of an unknown format"), _BOX_WORD),
    ),
    ".csv": (
        (_TABLE, rf"\A[^\n]*\n?[^\n]*{_BOX_WORD}"),
        (_TABLE, r"(?i)\A[^\n]*\b(?:x1\W+y1|x\W+y\W+w|left\W+top)"),
        (_TABLE, r"\A[^\n,]+\.[A-Za-z]+(?:,\d+){4},[^\n,]+(?:\n|\Z)"),  # RetinaNet's has no header.
    ),
}
LABEL_SUFFIXES = (".txt", *_CONTENTS, *_CONTAINERS)
MANIFEST_SUFFIXES = (".yaml", ".yml", ".data")
LIST_SUFFIXES = (".txt", ".list", *MANIFEST_SUFFIXES, ".names", ".labels")
_MANIFEST_KEY = re.compile(r"""^["']?(?:names|train)["']?\s*[:=](?!\s*(?i:true|false)\b)""", re.M)
_HEAD_BYTES, _ROW_BYTES = 65_536, 400
_PROBES, _VOTES = 50, 5


def format_of(path: str) -> Format | None:
    """Return None for a file that shows no sign of labels."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _CONTAINERS:
        return _CONTAINERS[suffix] if suffix != ".tar" or is_numbered(path) else None
    if suffix == ".txt":
        first = next(iter(head_of(path, _ROW_BYTES).strip().splitlines()), "").strip()
        return next((found for found, row in _ROWS if re.fullmatch(row, first)), None)
    signs = _CONTENTS.get(suffix, ())
    # Without its zeros, UTF-16 shows its format too, and reading it then says what is wrong.
    head = head_of(path, _HEAD_BYTES).replace("\0", "") if signs else ""
    if signs and not head.strip():  # What a failed export leaves must not pass for "no labels".
        return _USUAL_NAMES.get(os.path.basename(path))
    return next((found for found, sign in signs if re.search(sign, head, re.S)), None)


def is_numbered(path: str) -> bool:
    """Tell a shard, such as `train-000000.tar`, from a backup that lies beside a dataset."""
    return bool(_NUMBERED.search(os.path.basename(path)))


def format_of_most(paths: Sequence[str]) -> Format | None:
    """Ask a few of a folder's files, since some are empty and some are damaged."""
    probes = evenly_spaced(paths, _PROBES)
    votes = Counter(islice(filter(None, map(format_of, probes)), _VOTES))
    return votes.most_common(1)[0][0] if votes else None


def is_manifest(path: str) -> bool:
    """Tell a list of images or of classes, or a file that names a dataset's splits."""
    name = os.path.basename(path).lower()
    if name.endswith(MANIFEST_SUFFIXES):
        return bool(_MANIFEST_KEY.search(head_of(path, _HEAD_BYTES)))
    if is_image_set(path):  # Those of a class repeat the splits' own.
        return not re.search(r"(?:\A|_)(?:train|val|trainval|test)\.txt", name)
    sets = os.path.dirname(os.path.dirname(path))
    if os.path.basename(sets) == "ImageSets":
        return not is_folder(os.path.join(sets, "Main"))
    return name in NAME_FILES or name.endswith(".names") or is_image_list(path)


def not_understood(found: Format, files: Sequence[str]) -> DataError:
    return DataError(
        f"{listed(files)} {'hold' if len(files) > 1 else 'holds'} {found.title}, which cannot be "
        "read. Convert the labels to YOLO, COCO or another supported format."
    )
