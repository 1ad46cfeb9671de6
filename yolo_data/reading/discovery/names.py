"""What the name of a file or a folder says: whether it is an image, and which split it mentions."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from typing import Iterable
from urllib.parse import unquote

from yolo_data.index.parts import split_of

USUAL_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff")
RARE_IMAGE_SUFFIXES = (".avif", ".jp2", ".j2k", ".gif", ".heic", ".heif")
IMAGE_SUFFIXES = USUAL_IMAGE_SUFFIXES + RARE_IMAGE_SUFFIXES
IMAGE_FOLDER_NAMES = ("images", "jpegimages")
_OTHER_SPLIT_WORDS = {
    "eval": "val",
    "trainval": "train",
    "trainset": "train",
    "valset": "val",
    "testset": "test",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # Digits, punctuation and camelCase part them.
_LABEL_WORD = re.compile(
    r"(label|labeltxt|annotation|annot|ann|bbox|boxe|gt|txt|xml|json)s?|yolo|voc|v"
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_label_folder_name(name: str) -> bool:
    """Tell whether a name is one such as `Annotations`, `train_labels` or `labels_v2`."""
    words = _words_beside_split(name)
    return words not in ((), ("v",)) and all(map(_LABEL_WORD.fullmatch, words))


def is_under(path: str, folder: str) -> bool:
    """Tell whether an absolute path is `folder`, or lies in it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def stem_of(name: str) -> str:
    """Drop the last suffix, and compose accents, which macOS may have taken apart."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0] or name)


def plain_name(name: str) -> str:
    """Undo percent-encoding and stray spaces, and compose the accents that macOS takes apart."""
    return unicodedata.normalize("NFC", unquote(name)).replace("\xa0", " ").strip()


def words_of(name: str) -> list[str]:
    return _WORD.findall(name)


def split_word_in(name: str) -> str | None:
    """Return the split that a name such as `Orchard-DET-val` mentions, if it mentions only one."""
    words = words_of(name)
    splits = {_OTHER_SPLIT_WORDS.get(word.lower()) or split_of(word) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_in_path(path: str, top: str = "", is_exact: bool = False) -> str | None:
    """Return the split of the last name in a path that has one, below the folder `top`.

    With `is_exact`, a name that only mentions a split, such as `Orchard-val`, does not count.
    """
    names = reversed(path[len(top) :].split("/"))
    return next(filter(None, map(split_of if is_exact else split_word_in, names)), None)


def are_split_names(names: Iterable[str]) -> bool:
    """Tell `DET-train` and `DET-test` from `train_station` and `crash_test`.

    The names must include a train and a val, or differ in nothing but their splits.
    """
    splits_by_other_words = defaultdict(set)
    for name in filter(split_word_in, names):
        splits_by_other_words[_words_beside_split(name)].add(split_word_in(name))
    groups = splits_by_other_words.values()
    return any(len(splits) > 1 for splits in groups) or {"train", "val"} <= set().union(*groups)


def _words_beside_split(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in words_of(name) if not split_word_in(word))
