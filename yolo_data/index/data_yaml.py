"""Reading a `data.yaml`: class names, and where each split's images are."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from yolo_data.errors import DataError
from yolo_data.index.image_files import tails_of
from yolo_data.index.label_rows import MAX_CLASSES, LabelRules
from yolo_data.index.splits import SPLIT_NAMES, aliases_of
from yolo_data.textfiles import YAML_NULLS, read_yaml


@dataclass(frozen=True)
class DataYaml:
    path: str
    content: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> DataYaml:
        content = read_yaml(path)
        return cls(path, {key: value for key, value in content.items() if value not in YAML_NULLS})

    def label_rules(self) -> LabelRules:
        return LabelRules(self._names(), self._pose_length())

    def splits(self) -> list[str]:
        return [name for name in SPLIT_NAMES if name in self.content]

    def image_sources(self, split: str) -> list[str]:
        """Return the folders and list files that make up `split`."""
        key = next((alias for alias in aliases_of(split) if alias in self.content), None)
        if key is None:
            found = ", ".join(self.splits()) or "none"
            raise DataError(f"{self.path} has no {split!r} split. Splits found: {found}.")
        entries = self.content[key] if isinstance(self.content[key], list) else [self.content[key]]
        return [self._locate(key, self._as_path(key, entry)) for entry in entries]

    def _locate(self, key: str, entry: str) -> str:
        home = os.path.dirname(self.path)
        root = self._as_path("path", self.content.get("path", "."))
        # The file's own folder comes before the working folder, which may hold another dataset.
        guesses = [os.path.join(home, root, entry)]
        guesses += [os.path.join(home, tail, entry) for tail in (*tails_of(root), "")]
        is_foreign = os.path.isabs(entry) or entry.startswith("..") or ":" in entry
        guesses += [
            os.path.join(home, tail) for tail in tails_of(entry) if is_foreign or tail != "images"
        ]
        guesses.insert(1 if root.strip("./") else len(guesses), os.path.join(root, entry))
        tried = list(dict.fromkeys(map(os.path.abspath, guesses)))
        found = next(filter(os.path.exists, tried), None)
        if found is None:
            raise DataError(
                f"{self.path}: '{key}: {entry}' was not found. Tried {', '.join(tried)}"
            )
        return found

    def _as_path(self, key: str, value: Any) -> str:
        if not isinstance(value, str) or not value or "\0" in value:
            raise DataError(f"{self.path}: '{key}' should be a path, not {value!r}.")
        return os.path.expanduser(value.replace("\\", "/"))

    def _names(self) -> tuple[str, ...] | None:
        names = self.content.get("names")
        stated = self._count("nc", self.content["nc"]) if "nc" in self.content else None
        if not names:
            return None if stated is None else tuple(map(str, range(stated)))
        if isinstance(names, dict):
            by_id = {self._count("a key of names", key): name for key, name in names.items()}
            names = [by_id.get(class_id, str(class_id)) for class_id in range(max(by_id) + 1)]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError(
                f"{self.path}: 'names' should be a list, as in [cat, dog], or a mapping."
            )
        if stated is not None and stated != len(names):
            raise DataError(f"{self.path}: 'nc' is {stated}, but 'names' has {len(names)} classes.")
        return tuple(names)

    def _pose_length(self) -> int | None:
        shape = self.content.get("kpt_shape")
        if shape is None:
            return None
        if not isinstance(shape, list) or len(shape) != 2:
            raise DataError(f"{self.path}: 'kpt_shape' should be two numbers, as in [17, 3].")
        return 5 + self._count("kpt_shape", shape[0]) * self._count("kpt_shape", shape[1])

    def _count(self, what: str, text: Any) -> int:
        if not (isinstance(text, str) and text.isdecimal() and float(text) < MAX_CLASSES):
            raise DataError(
                f"{self.path}: {what} should be a whole number below {MAX_CLASSES}, not {text!r}."
            )
        return int(text)
