"""What a dataset states about itself: where each split is, and the names of its classes.

A manifest, which is a `data.yaml` or Darknet's `obj.data`, may state both. Names may also come from
a list such as `classes.txt`.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import Any, Iterable, Mapping, NamedTuple, Sequence, Tuple

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import split_of
from yolo_data.reading.builder import Schema
from yolo_data.reading.discovery.image_lists import is_image_list
from yolo_data.reading.discovery.names import is_image_name, is_under, split_word_in
from yolo_data.reading.discovery.roots import root_above_images
from yolo_data.reading.discovery.splits import MissingSplitError, find_split
from yolo_data.reading.discovery.view import DatasetView, memoized
from yolo_data.reading.discovery.written_paths import first_named, normalised, shortened_paths
from yolo_data.storage.paths import normal, parents, resolved
from yolo_data.storage.textfiles import YAML_NULLS
from yolo_data.support import limits
from yolo_data.support.wording import listed, quoted

Names = Tuple[str, ...]
MANIFEST_SUFFIXES = (".yaml", ".yml", ".data")
NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
_JOIN_REMEDY = "open the datasets one by one and mix() them, which joins classes by name"
_MAIN_MANIFESTS = ("data.yaml", "obj.data")  # These come before any labels of another format.
_USUAL_MANIFESTS = (*_MAIN_MANIFESTS, "data.yml", "dataset.yaml", "dataset.yml")
_MANIFEST_KEY = re.compile(r"""^["']?(?:names|train)["']?\s*[:=](?!\s*(?i:true|false)\b)""", re.M)
_HEAD_BYTES = 65_536


@dataclass(frozen=True)
class LabelRules:
    """What a dataset's manifest or list of names says about its rows."""

    names: tuple[str, ...] | None = None
    class_count: int = limits.CLASSES  # As `nc` states it. Otherwise it is the limit.
    pose_length: int | None = None  # Values in a pose row, if the dataset has poses.
    unnamed: frozenset[int] = frozenset()  # The ids that a mapping of names skips.
    task: str = ""  # As a manifest states it.
    keypoint_length: int = 0  # 2, or 3 with a visibility, if that is stated.
    flip_idx: tuple[int, ...] = ()
    channels: int = 0  # Of the images, if a manifest states them.
    keypoint_names: tuple[str, ...] = ()

    @property
    def stated_class_count(self) -> int:
        """The number of classes, or 0 if the dataset states none."""
        return 0 if self.class_count == limits.CLASSES else self.class_count

    @property
    def skeleton(self) -> Skeleton:
        if not (self.pose_length and self.keypoint_length):
            return self.skeleton_of(0)
        return self.skeleton_of(min((self.pose_length - 5) // self.keypoint_length, limits.CLASSES))

    @property
    def schema(self) -> Schema:
        return Schema(self.names, self.stated_class_count, self.skeleton, self.channels)

    def skeleton_of(self, count: int) -> Skeleton:
        """Return a skeleton of `count` keypoints, with the stated names if they are as many."""
        if len(self.keypoint_names) == count:
            return Skeleton(self.keypoint_names, self.flip_idx)
        return Skeleton.numbered(count, self.flip_idx)


class Manifest:
    """A `data.yaml` or `obj.data`. Its values are checked only when they are asked for."""

    def __init__(self, view: DatasetView, path: str, content: Mapping[Any, Any]) -> None:
        self._view = view
        self._content = {str(k): value for k, value in content.items() if value not in YAML_NULLS}
        self.path = path
        self.folder = os.path.dirname(path)
        self.splits = list(filter(split_of, self._content))
        self.memo: dict[Any, Any] = {}

    @memoized
    def paths_of(self, split: str) -> tuple[str, ...]:
        """Return the folders, lists, images or containers that make up a split."""
        keys = [key for key in self._content if split_of(key) or key == split]
        key = find_split(split, dict.fromkeys(keys, ()), self.path).name
        entries = {entry for other in keys for entry in self._entries(other)}
        folders = [entry for entry in entries if not is_image_name(entry)]
        return tuple(self._locate(key, entry, folders) for entry in self._entries(key))

    def leads_anywhere(self) -> bool:
        for split in self.splits:
            with ignoring_bad_input():
                return bool(self.paths_of(split))
        return False

    def leads_into_its_folder(self) -> bool:
        """Tell the manifest of the dataset that it lies in from a trainer's, or another's."""
        view = self._view
        for split in self.splits:
            with ignoring_bad_input():
                path = self.paths_of(split)[0]
                has_images = (
                    view.is_folder(path) or is_image_name(path) or is_image_list(view, path)
                )
                if has_images and is_under(path, self.folder):
                    return True
        return False

    def files(self) -> tuple[str, ...]:
        """Return its path, and that of the list of names that Darknet keeps apart."""
        names = self._content.get("names")
        if not (_is_darknets(self.path) and names):
            return (self.path,)
        return self.path, self._locate("names", self._as_path("names", names), ())

    @memoized
    def label_rules(self) -> LabelRules:
        key = "classes" if _is_darknets(self.path) else "nc"
        names, unnamed = self._names()
        stated = self._count(f"'{key}'", self._content[key]) if key in self._content else None
        if names and stated not in (None, len(names)):
            raise DataError(f"{self.path}: '{key}' is {stated}, but there are {len(names)} names.")
        keypoint_count, keypoint_length = self._keypoint_shape()
        has_poses = "kpt_shape" in self._content
        return LabelRules(
            names=names or None,
            class_count=stated or limits.CLASSES,
            pose_length=5 + keypoint_count * keypoint_length if has_poses else None,
            unnamed=unnamed,
            task=str(self._content.get("task", "")),
            keypoint_length=keypoint_length,
            flip_idx=self._flip_idx(),
            channels=self._channels(),
            keypoint_names=self._keypoint_names(),
        )

    def _entries(self, key: str) -> list[str]:
        value = self._content[key]
        items = value if isinstance(value, list) else [value]
        return [self._as_path(key, item) for item in items]

    def _locate(self, key: str, entry: str, all_entries: Sequence[str]) -> str:
        """Find where an entry leads. A guess that holds another entry's images is passed over."""
        guesses = self._guesses(entry)
        if self._exists(guesses[0]):
            return guesses[0]
        if any(map(self._starts_from_manifest, all_entries)):
            # The working folder may hold another dataset.
            guesses = self._guesses(entry, tries_working_folder=False)
        others = [self._guesses(other) for other in all_entries if other != entry]
        taken = [next(filter(self._exists, group), "") + os.sep for group in others]
        for guess in filter(self._exists, guesses):
            if not any(path.startswith(guess + os.sep) for path in taken):
                return guess
        if is_image_name(entry):  # The scan notes that it is missing, as it does for a list's.
            return guesses[0]
        tried = ", ".join(guess for guess in guesses if not self._exists(guess))
        error = MissingSplitError if split_of(key) else DataError
        raise error(f"{self.path}: '{key}: {entry}' was not found. Tried {tried}")

    def _exists(self, path: str) -> bool:
        return self._view.exists(first_named(self._view, path))

    def _starts_from_manifest(self, entry: str) -> bool:
        return not os.path.isabs(entry) and self._exists(self._guesses(entry)[0])

    def _guesses(self, entry: str, tries_working_folder: bool = True) -> list[str]:
        """Return the paths that an entry may mean, the likeliest first."""
        folder, prefix = self.folder, self._as_path("path", self._content.get("path", "."))
        direct = resolved(folder, prefix, entry)
        from_cwd = []
        if tries_working_folder:
            from_cwd = self._view.storage.in_working_folder(os.path.join(prefix, entry), folder)
        moved = [resolved(folder, path, entry) for path in (*shortened_paths(prefix, folder), "")]
        shortened = [resolved(folder, path) for path in shortened_paths(entry, folder) if path]
        if "roboflow" in self._content:  # Its prefix is stray, even where it leads somewhere.
            paths = filter(None, shortened_paths(f"/{entry}", folder))
            guesses = [*(resolved(folder, path) for path in paths), direct]
        elif prefix.strip("./"):
            guesses = [direct, *from_cwd, *moved, *shortened]
        else:  # The working folder comes last, since it may hold another dataset.
            guesses = [direct, *moved, *shortened, *from_cwd]
        return list(dict.fromkeys(guesses))

    def _as_path(self, key: str, value: Any) -> str:
        if not isinstance(value, str) or not value or "\0" in value:
            raise DataError(f"{self.path}: '{key}' should be a path, not {quoted(value)}.")
        return normalised(value)

    def _names(self) -> tuple[Names, frozenset[int]]:
        """Return the names, and the ids that a mapping skips. Those are named by their numbers."""
        names = self._content.get("names") or []
        unnamed: frozenset[int] = frozenset()
        if names and _is_darknets(self.path):
            return _read_names(self._view, self.files()[1]), unnamed
        if isinstance(names, dict):
            by_id = {self._count("a key of names", key): name for key, name in names.items()}
            names = [by_id.get(class_id, str(class_id)) for class_id in range(max(by_id) + 1)]
            unnamed = frozenset(range(len(names))).difference(by_id)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError(
                f"{self.path}: 'names' should be a list, as in [cat, dog], or a mapping."
            )
        return tuple(names), unnamed

    def _keypoint_shape(self) -> tuple[int, int]:
        shape = self._content.get("kpt_shape", ["0", "0"])
        if not isinstance(shape, list) or len(shape) != 2:
            raise DataError(f"{self.path}: 'kpt_shape' should be two numbers, as in [17, 3].")
        return self._count("kpt_shape", shape[0]), self._count("kpt_shape", shape[1])

    def _channels(self) -> int:
        """Return the number that `channels` gives, or the length of its list of names, or 0."""
        channels = self._content.get("channels")
        if isinstance(channels, list):
            return len(channels)
        is_number = isinstance(channels, str) and channels.isdecimal()
        return self._count("'channels'", channels) if is_number else 0

    def _keypoint_names(self) -> Names:
        """`kpt_names` has a list for each class. They count only if all are the same."""
        by_class = self._content.get("kpt_names")
        if not isinstance(by_class, dict) or not by_class:
            return ()
        first, *others = by_class.values()
        is_list = isinstance(first, list) and all(isinstance(name, str) for name in first)
        return tuple(first) if is_list and all(other == first for other in others) else ()

    def _flip_idx(self) -> tuple[int, ...]:
        """Any fault becomes -1, since only a loader that flips poses may object to it."""
        flips = self._content.get("flip_idx", [])
        if not isinstance(flips, list):
            return (-1,)
        texts = map(str, flips)
        return tuple(int(text) if text.isdecimal() and len(text) < 9 else -1 for text in texts)

    def _count(self, what: str, text: Any) -> int:
        if not (isinstance(text, str) and text.isdecimal() and float(text) < limits.CLASSES):
            raise DataError(
                f"{self.path}: {what} must be a whole number below {limits.CLASSES}, "
                f"not {quoted(text)}."
            )
        return int(float(text))


@memoized
def read_manifest(view: DatasetView, path: str) -> Manifest:
    if not _is_darknets(path):
        return Manifest(view, path, view.storage.read_yaml(path, limits.MANIFEST_BYTES))
    lines = view.storage.read_text(path, limits.YAML_BYTES).split("\n")
    pairs = (line.partition("=") for line in lines)
    return Manifest(view, path, {key.strip(): value.strip() for key, _, value in pairs})


def main_manifest(view: DatasetView, folder: str) -> Manifest | None:
    """Return the `data.yaml` or `obj.data` of a folder, if it names splits."""
    paths = filter(view.is_file, (os.path.join(folder, name) for name in _MAIN_MANIFESTS))
    manifests = (read_manifest(view, path) for path in paths)
    return next((manifest for manifest in manifests if manifest.splits), None)


@memoized
def manifests_in(view: DatasetView, folder: str) -> list[Manifest]:
    """Return a folder's manifests of a usual name, or else those of any name that describe it."""
    names = view.listing(folder).files
    if usual := [name for name in _USUAL_MANIFESTS if name in names]:
        return [read_manifest(view, os.path.join(folder, name)) for name in usual]
    manifests = []
    for name in sorted(name for name in names if name.endswith((".yaml", ".yml"))):
        path = os.path.join(folder, name)
        if not looks_like_manifest(view, path):
            continue
        with ignoring_bad_input():  # It may be another program's. It is then noted.
            manifest = read_manifest(view, path)
            has_names = manifest.label_rules().names
            describes_folder = manifest.leads_into_its_folder() if manifest.splits else has_names
            if describes_folder:
                manifests.append(manifest)
    lists = {manifest.path: manifest.label_rules().names or () for manifest in manifests}
    agreed_names(lists, "name one of these files as the dataset")
    return sorted(manifests, key=lambda manifest: -len(lists[manifest.path]))


def is_manifest_name(path: str) -> bool:
    return path.lower().endswith(MANIFEST_SUFFIXES)


def looks_like_manifest(view: DatasetView, path: str) -> bool:
    """Tell a dataset's YAML file from another program's, without parsing it."""
    return bool(_MANIFEST_KEY.search(view.storage.head_of(path, _HEAD_BYTES)))


# Class names


class StatedClasses(NamedTuple):
    rules: LabelRules  # They hold the names, if any file states them.
    files: list[str]  # Those that state them, or were compared with them.
    notes: list[Note]  # On files that give other names.


def stated_classes(
    view: DatasetView,
    root: str,
    image_folders: Iterable[str],
    label_folders: Sequence[str],
    named_manifest: str = "",
) -> StatedClasses:
    """Find the names of a dataset's classes, and check all other files that state them.

    The manifest that named the split comes first, then the one in `root`, then those nearer to
    the images, and then the lists of names near the labels.
    """
    if named_manifest:
        outer = [read_manifest(view, named_manifest)]
    else:
        outer = manifests_in(view, root)[:1]
    inner = _inner_manifests(view, image_folders, root)
    names_by_file = {manifest.path: manifest.label_rules().names or () for manifest in inner}
    inner_names = agreed_names(names_by_file, _JOIN_REMEDY)
    manifests = outer + inner
    rules = manifests[0].label_rules() if manifests else LabelRules()
    name_files = name_files_near(view, label_folders, root)
    files = [file for manifest in manifests for file in manifest.files()] + name_files
    if not (outer and rules.names):
        names = inner_names or agreed_names(
            {path: _read_names(view, path) for path in name_files}, "state the names in a data.yaml"
        )
        return StatedClasses(replace(rules, names=names), files, [])

    for path, names in names_by_file.items():
        if _are_renumbered(names, rules.names):
            raise DataError(
                f"{path} numbers its classes differently from the dataset that includes it, whose "
                f"names are {listed(rules.names)}. Make the labels agree, or {_JOIN_REMEDY}."
            )
    for path in name_files:
        with ignoring_bad_input():  # The manifest's names make it needless.
            names_by_file[path] = _read_names(view, path)
    notes = [
        Note(Kind.OTHER_NAMES, path, detail=listed(names))
        for path, names in names_by_file.items()
        if not _names_agree(names, rules.names)
    ]
    return StatedClasses(rules, files, notes)


def name_files_near(view: DatasetView, label_folders: Sequence[str], root: str) -> list[str]:
    """Find the lists of names in the label folders and above them, as far as `root`."""
    folders = list(map(normal, (*label_folders, root)))
    folders += [above for folder in folders for above in parents(folder) if is_under(above, root)]
    # Each split may have a list of its own, and the same id must mean the same class in all.
    for parent in (root, os.path.join(root, "labels")):
        for split in filter(split_word_in, view.listing(parent).folders):
            folders += [os.path.join(parent, split), os.path.join(parent, split, "labels")]
    paths = (os.path.join(folder, name) for folder in dict.fromkeys(folders) for name in NAME_FILES)
    return list(filter(view.is_file, paths))


def _are_renumbered(names: Names, others: Names) -> bool:
    ids = {name: number for number, name in enumerate(others)}
    return any(ids.get(name, number) != number for number, name in enumerate(names))


def _inner_manifests(view: DatasetView, image_folders: Iterable[str], root: str) -> list[Manifest]:
    """Find the manifest nearest to each folder of images, other than those in `root` itself."""
    found, seen = [], {root}
    for folder in image_folders:
        top = root if is_under(folder, root) else root_above_images(view, folder)
        while folder not in seen and is_under(folder, top):
            seen.add(folder)
            if manifests := manifests_in(view, folder):
                found.append(manifests[0])
                break
            folder = os.path.dirname(folder)
    return found


@memoized
def _read_names(view: DatasetView, path: str) -> Names:
    """Read a list of class names, one to a line."""
    text = view.storage.read_text(path, limits.LABEL_FILE_BYTES).rstrip()
    if not text:
        return ()
    names = tuple(line.strip() for line in text.split("\n"))
    if "" in names:
        raise DataError(
            f"{path}:{names.index('') + 1}: a blank line leaves the ids of the classes below it "
            "in doubt. Remove the line, or give it a name."
        )
    return names


def agreed_names(names_by_file: Mapping[str, Names], remedy: str) -> Names | None:
    """Return the longest of some files' lists of names, which must agree."""
    if not any(names_by_file.values()):
        return None
    longest = max(names_by_file, key=lambda path: len(names_by_file[path]))
    for path, names in names_by_file.items():
        if not _names_agree(names, names_by_file[longest]):
            raise DataError(
                f"{longest} and {path} give different names to the same class ids. Make the "
                f"labels agree, or {remedy}."
            )
    return names_by_file[longest]


def _names_agree(names: Names, others: Names) -> bool:
    return names[: len(others)] == others[: len(names)]  # labelImg adds names to a list as it goes.


def _is_darknets(path: str) -> bool:
    return path.lower().endswith(".data")
