"""`yolo-data export`: a dataset written anew as YOLO, COCO or tar shards."""

from __future__ import annotations

import argparse
from dataclasses import replace

from yolo_data.cli import options
from yolo_data.errors import DataError, warn
from yolo_data.export import export
from yolo_data.export.contents import ALL_SHAPES
from yolo_data.export.exporting import checked_max_side, new_folder
from yolo_data.index import summarise
from yolo_data.reading import WHOLE, read_splits, roots_of
from yolo_data.reading.bands import with_notes_for
from yolo_data.reading.missing_shapes import with_missing_outlines_settled
from yolo_data.reading.opening import refuse_any_note, refuse_if_unusable, refuse_unsupported


def execute(arguments: argparse.Namespace) -> None:
    settings, data = options.settings_from(arguments), options.required_data(arguments)
    dataset = settings.dataset
    if arguments.out is None:
        raise DataError("Name a new folder, as in: yolo-data export path/to/data --out exported")
    checked_max_side(arguments.max_side, arguments.format)
    folder = new_folder(arguments.out, roots_of(data, "train", dataset))
    if dataset.task == "detect" and not arguments.boxes_only:  # One scan then finds everything.
        dataset = replace(dataset, task=ALL_SHAPES)
    splits, absences = read_splits(data, dataset, refuse_if_unusable)
    splits = {name: with_missing_outlines_settled(index, dataset) for name, index in splits.items()}
    if WHOLE in splits and all(part.role == "val" for part in splits[WHOLE].parts):
        splits = {"val": splits[WHOLE]}  # Without that name, the export would be training data.
    for absence in absences:
        warn(absence)
    for name, index in splits.items():
        if any(part.stated_channels for part in index.parts):  # Its pages may be bands.
            index = with_notes_for(index, settings)
        if not dataset.skip_unsupported:
            refuse_unsupported(index)
        if dataset.strict:
            refuse_any_note(index)
        print(f"{name or 'dataset'}: {summarise(index)}")
    export(
        splits,
        folder,
        arguments.format,
        copy=arguments.copy,
        max_side=arguments.max_side,
        boxes_only=arguments.boxes_only,
    )
    if WHOLE in splits:
        print("The export has no splits either. To make them, add: dataset.val_fraction 0.2")
    has_links = any(path.is_symlink() for path in folder.glob("images/**/*"))
    images = "copies" if not has_links else "links to the originals. To copy them, add --copy"
    print(f"Exported to {folder}. Its images are {images}.")
