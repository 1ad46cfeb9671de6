"""A `data.yaml`, or Darknet's `obj.data`: class names, and where each split's images are."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, Sequence

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.braces import first_named
from yolo_data.reading.discovery.folders import is_image_name, is_under
from yolo_data.reading.discovery.image_lists import is_image_list
from yolo_data.reading.discovery.splits import MissingSplitError, choose_split
from yolo_data.reading.discovery.written_paths import normalised, tails_of
from yolo_data.reading.formats.yolo.label_rows import LabelRules
from yolo_data.reading.formats.yolo.names import read_names
from yolo_data.storage.files import (
    exists,
    in_working_folder,
    is_folder,
    read_text,
    read_yaml,
)
from yolo_data.storage.paths import resolved
from yolo_data.storage.textfiles import YAML_NULLS
from yolo_data.support import limits
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import quoted


def _is_there(place: str) -> bool:
    return exists(first_named(place))


@dataclass(frozen=True)
class Manifest:
    path: str
    content: dict[str, Any]

    @classmethod
    @remembered
    def read(cls, path: str) -> Manifest:
        if path.lower().endswith(".data"):
            lines = (line.partition("=") for line in read_text(path, limits.YAML_BYTES).split("\n"))
            content = {key.strip(): value.strip() for key, _, value in lines}
        else:
            content = read_yaml(path, limits.MANIFEST_BYTES)
        return cls(
            path, {str(key): value for key, value in content.items() if value not in YAML_NULLS}
        )

    @property
    def home(self) -> str:
        return os.path.dirname(self.path)

    def has_splits(self) -> bool:
        return any(map(split_of, self.content))

    def leads_anywhere(self) -> bool:
        for split in filter(split_of, self.content):
            with ignoring_bad_input():
                return bool(self.image_places(split))
        return False

    def leads_into_its_folder(self) -> bool:
        """Tell the manifest of the dataset that it lies in from a trainer's, or another's."""
        for split in filter(split_of, self.content):
            with ignoring_bad_input():
                place = self.image_places(split)[0]
                holds_images = is_folder(place) or is_image_name(place) or is_image_list(place)
                if holds_images and is_under(place, self.home):
                    return True
        return False

    def label_rules(self) -> LabelRules:
        key = "classes" if self.path.lower().endswith(".data") else "nc"
        names = self._names(from_file=key == "classes")
        stated = self._count(f"'{key}'", self.content[key]) if key in self.content else None
        if names and stated not in (None, len(names)):
            raise DataError(f"{self.path}: '{key}' is {stated}, but there are {len(names)} names.")
        unnamed = frozenset(range(len(names or ()))) - self._named_ids(len(names or ()))
        task = str(self.content.get("task", ""))
        count, length = self._keypoint_shape()
        pose_length = 5 + count * length if "kpt_shape" in self.content else None
        class_count, flip_idx = stated or limits.CLASSES, self._flip_idx()
        rules = LabelRules(
            names, class_count, pose_length, unnamed, task, length, flip_idx, self._channels()
        )
        return replace(rules, keypoint_names=self._keypoint_names())

    def files(self) -> tuple[str, ...]:
        """Return its own path, and that of the list of names that Darknet keeps apart."""
        if not self.path.lower().endswith(".data") or not self.content.get("names"):
            return (self.path,)
        return self.path, self._locate("names", self._as_path("names", self.content["names"]), ())

    def image_places(self, split: str) -> list[str]:
        """Return the folders and list files that make up `split`."""
        keys = {key: key for key in self.content if split_of(key) or key == split}
        key = choose_split(split, keys, self.path)
        entries = {entry for other in keys for entry in self._entries(other)}
        folders = [entry for entry in entries if not is_image_name(entry)]
        return [self._locate(key, entry, folders) for entry in self._entries(key)]

    def _entries(self, key: str) -> list[str]:
        value = self.content[key]
        return [
            self._as_path(key, item) for item in (value if isinstance(value, list) else [value])
        ]

    def _locate(self, key: str, entry: str, entries: Sequence[str]) -> str:
        """Never let a guess stand in for one entry if it holds the images of another."""
        guesses = self._guesses(entry)
        if _is_there(guesses[0]):
            return guesses[0]
        if any(map(self._lies_at_home, entries)):  # The working folder may hold another dataset.
            guesses = self._guesses(entry, tries_working_folder=False)
        taken = [self._guesses(other) for other in entries if other != entry]
        taken_places = [next(filter(_is_there, group), "") + os.sep for group in taken]
        for guess in filter(_is_there, guesses):
            if not any(place.startswith(guess + os.sep) for place in taken_places):
                return guess
        if is_image_name(entry):  # The scan notes that it is missing, as it does for a list's.
            return guesses[0]
        tried = ", ".join(guess for guess in guesses if not _is_there(guess))
        error = MissingSplitError if split_of(key) else DataError
        raise error(f"{self.path}: '{key}: {entry}' was not found. Tried {tried}")

    def _lies_at_home(self, entry: str) -> bool:
        """Tell whether an entry shows that paths start from the manifest, as they should."""
        return not os.path.isabs(entry) and _is_there(self._guesses(entry)[0])

    def _guesses(self, entry: str, tries_working_folder: bool = True) -> list[str]:
        home, root = self.home, self._as_path("path", self.content.get("path", "."))
        beside = [resolved(home, root, entry)]
        written = os.path.join(root, entry)
        as_written = in_working_folder(written, home) if tries_working_folder else []
        moved = [resolved(home, tail, entry) for tail in (*tails_of(root, home), "")]
        stripped = [resolved(home, tail) for tail in tails_of(entry, home) if tail]
        if "roboflow" in self.content:  # Its prefix is always stray, even where it leads somewhere.
            tails = filter(None, tails_of(f"/{entry}", home))
            guesses = [*(resolved(home, tail) for tail in tails), *beside]
        elif root.strip("./"):
            guesses = [*beside, *as_written, *moved, *stripped]
        else:  # The working folder comes last, since it may hold another dataset.
            guesses = [*beside, *moved, *stripped, *as_written]
        return list(dict.fromkeys(guesses))

    def _as_path(self, key: str, value: Any) -> str:
        if not isinstance(value, str) or not value or "\0" in value:
            raise DataError(f"{self.path}: '{key}' should be a path, not {quoted(value)}.")
        return normalised(value)

    def _names(self, from_file: bool) -> tuple[str, ...] | None:
        names = self.content.get("names")
        if not names:
            return None
        if from_file:
            return read_names(self.files()[1]) or None
        if isinstance(names, dict):
            by_id = {self._count("a key of names", key): name for key, name in names.items()}
            names = [by_id.get(class_id, str(class_id)) for class_id in range(max(by_id) + 1)]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError(
                f"{self.path}: 'names' should be a list, as in [cat, dog], or a mapping."
            )
        return tuple(names)

    def _named_ids(self, count: int) -> set[int]:
        names = self.content.get("names")
        if not isinstance(names, dict):
            return set(range(count))
        return {self._count("a key of names", key) for key in names}

    def _keypoint_shape(self) -> tuple[int, int]:
        shape = self.content.get("kpt_shape", ["0", "0"])
        if not isinstance(shape, list) or len(shape) != 2:
            raise DataError(f"{self.path}: 'kpt_shape' should be two numbers, as in [17, 3].")
        return self._count("kpt_shape", shape[0]), self._count("kpt_shape", shape[1])

    def _channels(self) -> int:
        """Return the number that `channels` gives, or the length of its list of names, or 0."""
        channels = self.content.get("channels")
        if isinstance(channels, list):
            return len(channels)
        is_number = isinstance(channels, str) and channels.isdecimal()
        return self._count("'channels'", channels) if is_number else 0

    def _keypoint_names(self) -> tuple[str, ...]:
        """`kpt_names` has a list for each class. They count only if all are the same."""
        by_class = self.content.get("kpt_names")
        if not isinstance(by_class, dict) or not by_class:
            return ()
        first, *others = by_class.values()
        is_list = isinstance(first, list) and all(isinstance(name, str) for name in first)
        return tuple(first) if is_list and all(other == first for other in others) else ()

    def _flip_idx(self) -> tuple[int, ...]:
        """Any fault becomes -1, since only a loader that flips poses may object to it."""
        flips = self.content.get("flip_idx", [])
        texts = map(str, flips if isinstance(flips, list) else [""])
        return tuple(int(text) if text.isdecimal() and len(text) < 9 else -1 for text in texts)

    def _count(self, what: str, text: Any) -> int:
        if not (isinstance(text, str) and text.isdecimal() and float(text) < limits.CLASSES):
            raise DataError(
                f"{self.path}: {what} must be a whole number below {limits.CLASSES}, "
                f"not {quoted(text)}."
            )
        return int(float(text))
