"""Finding and reading a split of tar shards or Parquet files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Sequence

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.braces import expanded
from yolo_data.reading.discovery.folders import is_under
from yolo_data.reading.discovery.splits import choose_split, dataset_root
from yolo_data.reading.formats.containers import parquet_files, series, tar_shards
from yolo_data.reading.formats.containers.members import ContainerImages
from yolo_data.reading.formats.signatures import PARQUET, SHARDS
from yolo_data.reading.formats.yolo import Manifest
from yolo_data.reading.formats.yolo.label_rows import LabelRules
from yolo_data.reading.formats.yolo.manifests_near import agreed_rules
from yolo_data.reading.source import Listing, ScanInputs, described
from yolo_data.storage import files
from yolo_data.storage.files import ambient

_READERS: dict[str, type[ContainerImages]] = {
    SHARDS.key: tar_shards.TarImages,
    PARQUET.key: parquet_files.ParquetImages,
}


@dataclass(frozen=True)
class ContainerSource:
    format: str
    places: tuple[str, ...]  # The files of this split, in their order.
    all_files: tuple[str, ...]  # Those of every split, which share one list of names.
    root: str
    is_whole: bool
    box_format: str
    is_found: bool = False  # In a folder. Files that were named are all that the user wants.
    manifest: str = ""  # The one that named the files.

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole, most=1)

    def scan_inputs(self) -> ScanInputs:
        rules, name_files = stated_rules(self.all_files, self.root, self.manifest)
        gaps = series.gaps_in(self.places) if self.is_found else []

        def listing(task: str) -> Listing:
            reader = _READERS[self.format](
                ambient(), self.places, self.all_files, rules, self.box_format, task, gaps
            )
            return Listing(reader, self.places, self.places, name_files)

        return ScanInputs([*self.all_files, *name_files], (rules, gaps), listing)


def in_file(key: str, path: str, box_format: str) -> ContainerSource:
    return ContainerSource(key, (path,), (path,), os.path.dirname(path), True, box_format)


def in_pattern(pattern: str, box_format: str) -> ContainerSource:
    """Read the files whole. Shards take their classes from all splits of their dataset."""
    places = tuple(expanded(pattern))
    for file in (places[0], places[-1]):  # A mistyped range then costs no time.
        if not files.exists(file):
            raise DataError(f"{pattern} names {file}, which does not exist. Correct the braces.")
    key, root = _key_of(places[0]), dataset_root(os.path.dirname(pattern.partition("{")[0]))
    all_files = places
    if key == SHARDS.key and files.can_list(root):
        splits = series.by_split(root, series.files_under(root, ".tar"))
        in_splits = tuple(file for split_files in splits.values() for file in split_files)
        all_files = in_splits if set(places) <= set(in_splits) else places
    return ContainerSource(key, places, all_files, root, True, box_format)


def in_folder(key: str, folder: str, split: str, box_format: str) -> ContainerSource:
    found = series.files_under(folder, ".tar" if key == SHARDS.key else ".parquet")
    places = series.by_split(folder, found)
    chosen = choose_split(split, places, folder) if places else series.in_order(found)
    if places:
        series.refuse_several(folder, chosen)
    in_use = tuple(file for own in places.values() for file in own) or chosen
    return ContainerSource(key, chosen, in_use, dataset_root(folder), not places, box_format, True)


def in_manifest(manifest: Manifest, split: str, box_format: str) -> ContainerSource | None:
    """Return None unless the split's entries name shards or Parquet files, or folders of them."""
    entries = manifest.image_places(split)
    if not (places := series.files_at(entries)):
        return None
    all_files: list[str] = []
    for other in filter(split_of, manifest.content):
        with ignoring_bad_input():
            all_files += series.files_at(manifest.image_places(other))
    key, is_found = _key_of(places[0]), all(map(files.is_folder, entries))
    root = manifest.home if is_under(places[0], manifest.home) else os.path.dirname(places[0])
    in_use = tuple(dict.fromkeys([*all_files, *places]))
    return ContainerSource(key, places, in_use, root, False, box_format, is_found, manifest.path)


def _key_of(file: str) -> str:
    return SHARDS.key if file.lower().endswith(".tar") else PARQUET.key


def stated_rules(files: Sequence[str], root: str, manifest: str) -> tuple[LabelRules, list[str]]:
    """Return what `manifest`, or a `data.yaml` or list of names nearby, says, and those files."""
    folders = list(dict.fromkeys(map(os.path.dirname, files)))
    given = Manifest.read(manifest).label_rules() if manifest else None
    rules, name_files, _ = agreed_rules(given, folders, folders, root)
    return rules, [*filter(None, [manifest]), *name_files]
