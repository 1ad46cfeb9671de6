"""Shards that `export` has packed together with their index, so that opening them needs no scan."""

from __future__ import annotations

import os
from dataclasses import dataclass

from yolo_data.reading.discovery.folders import names_in
from yolo_data.reading.discovery.splits import choose_split
from yolo_data.reading.formats.containers.pack_files import (
    WHOLE_STEM,
    PackedImages,
    files_of_split,
    splits_in,
)
from yolo_data.reading.formats.signatures import SHARDS
from yolo_data.reading.formats.yolo import Manifest
from yolo_data.reading.formats.yolo.label_rows import LabelRules
from yolo_data.reading.source import Listing, ScanInputs, described
from yolo_data.storage.files import ambient, is_file


def is_pack(folder: str) -> bool:
    """Once other shards have been added to it, a pack is scanned like any folder of them."""
    splits = splits_in(ambient(), folder)
    known = {name for shards in splits.values() for name in shards}
    return bool(splits) and known >= {name for name in names_in(folder) if name.endswith(".tar")}


def in_folder(folder: str, split: str) -> PackSource:
    splits = splits_in(ambient(), folder)
    stem = (
        WHOLE_STEM if WHOLE_STEM in splits else choose_split(split, {s: s for s in splits}, folder)
    )
    places = tuple(os.path.join(folder, name) for name in splits[stem])
    return PackSource(places, tuple(splits[stem].values()), folder, stem)


@dataclass(frozen=True)
class PackSource:
    places: tuple[str, ...]
    sizes: tuple[int, ...]  # That the shards had when they were packed.
    root: str
    stem: str
    format = SHARDS.key

    @property
    def is_whole(self) -> bool:
        return self.stem == WHOLE_STEM

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole, most=1)

    def scan_inputs(self) -> ScanInputs:
        pack_files = files_of_split(ambient(), self.root, self.stem)
        data_yaml = os.path.join(self.root, "data.yaml")
        rules = Manifest.read(data_yaml).label_rules() if is_file(data_yaml) else LabelRules()

        def listing(task: str) -> Listing:
            reader = PackedImages(
                ambient(), self.root, self.stem, self.places, self.sizes, rules, self.origin, task
            )
            return Listing(reader, self.places, self.places, pack_files)

        return ScanInputs([*self.places, *pack_files], rules, listing)
