"""Pairing images with their label files, for formats that have one for each image."""

from __future__ import annotations

import itertools
import os
from typing import Callable, Collection, Iterator, NamedTuple, Sequence

from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.names import (
    IMAGE_FOLDER_NAMES,
    is_image_name,
    is_label_folder_name,
    is_under,
    plain_name,
    split_word_in,
    stem_of,
)
from yolo_data.reading.discovery.view import DatasetView, memoized
from yolo_data.storage.paths import normal, split_path

_NOT_LABELS = ("classes", "readme", "license")


class Pairing(NamedTuple):
    label_files: list[str | None]  # One for each image.
    folders: tuple[str, ...]  # Every folder that was looked in.
    notes: list[Note]


class LabelFinder(NamedTuple):
    """Finds the label files of one format. It lists folders, so it needs no call for each file."""

    view: DatasetView
    root: str
    suffix: str
    folder_names: Sequence[str]  # Each may stand for `images` in an image's path.
    has_format: Callable[[Sequence[str]], bool]  # Asked of the files in any other folder.

    def pair(self, images: list[str], image_trees: Sequence[str] = ()) -> Pairing:
        """Find each image's label file, and note the label files that have no image.

        `image_trees` are the paths that the images were found under.
        """
        parts = [image.rpartition(os.sep) for image in images]
        searched, labels_by_stem = {}, {}  # By folder of images.
        for folder in dict.fromkeys(folder for folder, _, _ in parts):
            searched[folder], labels_by_stem[folder] = self._labels_for(folder)
        label_files = [labels_by_stem[folder].get(stem_of(name)) for folder, _, name in parts]
        if None in label_files:
            label_files = _with_encoded_names(parts, label_files, labels_by_stem)

        notes, used = [], set()
        for label_file in filter(None, label_files):
            if label_file in used:
                notes.append(Note(Kind.SHARED_LABEL_FILE, label_file))
            used.add(label_file)
        orphans: list[str] = []
        for folder, labels in labels_by_stem.items():
            orphans += self._orphans_among(labels, used, folder)
        label_folders = dict.fromkeys(itertools.chain(*searched.values()))
        for tree in image_trees:
            if tree not in searched:
                orphans += self._files_in_other_subfolders(tree, label_folders)
        notes += [Note(Kind.NO_IMAGE, file) for file in orphans if not _is_other_text(file)]
        return Pairing(label_files, tuple(label_folders), notes)

    def expected_paths(self, images: list[str]) -> list[str]:
        """Name each image's label file, or else the first path at which it was looked for."""
        paths = []
        for image, label_file in zip(images, self.pair(images).label_files):
            if label_file is None:
                folder, _, name = image.rpartition(os.sep)
                label_file = os.path.join(
                    self._usual_folders(folder)[0], stem_of(name) + self.suffix
                )
            paths.append(label_file)
        return paths

    def _labels_for(self, image_folder: str) -> tuple[list[str], dict[str, str]]:
        """Return the folders that were looked in, and their label files by stem."""

        def has_pairs(labels: dict[str, str]) -> bool:
            images = filter(is_image_name, self.view.names_in(image_folder or os.sep))
            return bool(labels) and any(stem_of(name) in labels for name in images)

        usual = self._usual_folders(image_folder)
        labels = self._labels_in(usual)
        if has_pairs(labels):
            return usual, labels
        others = {}
        for folder in self._nearby_folders(image_folder):
            files = self._labels_in([folder])
            if has_pairs(files) and self.has_format(sorted(files.values())):
                others[folder] = files
        if len(others) != 1:  # Of two, such as labels_v1 and labels_v2, neither is the evident one.
            return usual, labels
        folder, files = others.popitem()
        return [*usual, folder], {**files, **labels}

    def _usual_folders(self, image_folder: str) -> list[str]:
        """Swap each `images` in the path, the last one first. Then look beside the images."""
        parts, folders = image_folder.split(os.sep), []
        for depth in reversed(range(len(parts))):
            is_fiftyones = parts[depth:] == ["data"]
            if is_fiftyones or parts[depth].lower() in IMAGE_FOLDER_NAMES:
                for name in self.folder_names:
                    folders.append(os.sep.join([*parts[:depth], name, *parts[depth + 1 :]]))
        return [*folders, image_folder or os.sep]

    def _nearby_folders(self, image_folder: str) -> Iterator[str]:
        """Swap one folder of the path for a sibling such as `Annotations` or `train_labels`."""
        parent, below = image_folder, ""
        yield from _label_subfolders(self.view, parent, None)
        while self.root and parent != self.root and is_under(parent, self.root):
            parent, name = split_path(parent)
            for sibling in _label_subfolders(self.view, parent, split_word_in(name)):
                # An archive of the labels may have unpacked into a folder of its own name.
                for folder in (sibling, *_label_subfolders(self.view, sibling, None)):
                    yield normal(os.path.join(folder, below))
            below = os.path.join(name, below)
            if split_word_in(name):  # As with `train` and `labels/train`.
                for sibling in _label_subfolders(self.view, parent, None):
                    yield normal(os.path.join(sibling, below))

    def _labels_in(self, folders: list[str]) -> dict[str, str]:
        suffix = self.suffix
        return {
            stem_of(name): f"{folder}{os.sep}{name}"
            for folder in reversed(folders)  # So that the first folder has the last word.
            for name in self.view.names_in(folder)
            if name.lower().endswith(suffix)
        }

    def _orphans_among(
        self, labels: dict[str, str], used: set[str], image_folder: str
    ) -> list[str]:
        """A list may name only some of a folder's images. The others' labels are no orphans."""
        unused = {stem: file for stem, file in labels.items() if file not in used}
        if not unused:
            return []
        stems = set(map(stem_of, filter(is_image_name, self.view.names_in(image_folder))))
        return [file for stem, file in sorted(unused.items()) if stem not in stems]

    def _files_in_other_subfolders(self, image_tree: str, searched: Collection[str]) -> list[str]:
        """Find the label files in subfolders that have no counterpart with images."""
        *label_trees, _ = self._usual_folders(image_tree)
        files = (file for tree in label_trees for file in sorted(self.view.files_under(tree)))
        labels = (file for file in files if file.endswith(self.suffix))
        return [file for file in labels if os.path.dirname(file) not in searched]


@memoized
def _label_subfolders(view: DatasetView, parent: str, split: str | None) -> list[str]:
    names = filter(is_label_folder_name, view.listing(parent).folders)
    return sorted(os.path.join(parent, name) for name in names if split_word_in(name) == split)


def _with_encoded_names(
    image_parts: list[tuple[str, str, str]],
    label_files: list[str | None],
    labels_by_stem: dict[str, dict[str, str]],
) -> list[str | None]:
    """Give the images without labels those whose names differ only by percent-encoding."""
    used = set(label_files)
    spare = {
        (folder, plain_name(stem)): file
        for folder, labels in labels_by_stem.items()
        for stem, file in labels.items()
        if file not in used
    }
    return [
        file or spare.get((folder, plain_name(stem_of(name))))
        for file, (folder, _, name) in zip(label_files, image_parts)
    ]


def _is_other_text(file: str) -> bool:
    """Tell a list of classes or of images, or a README, from a label file."""
    stem = stem_of(os.path.basename(file))
    is_list = bool(split_of(stem.rpartition("autosplit_")[2]))
    return is_list or stem.lower().split(".")[0] in _NOT_LABELS
