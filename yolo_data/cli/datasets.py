"""The commands on a dataset's files, which need no torch: `check`, `export` and `generate`."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace

from yolo_data.cli import options
from yolo_data.errors import DataError, warn
from yolo_data.export import export
from yolo_data.export.contents import ALL_SHAPES
from yolo_data.export.exporting import checked_max_side, new_folder
from yolo_data.index import summarise
from yolo_data.reading import WHOLE, open_index, read_splits, roots_of
from yolo_data.reading.bands import with_pixel_notes
from yolo_data.reading.missing_shapes import with_missing_outlines_settled
from yolo_data.reading.opening import refuse_any_note, refuse_if_unusable, refuse_unsupported
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import printable
from yolo_data.synthetic import synthetic_dataset

_VAL_SHARE = 5  # One image in this many.


def check_command(arguments: argparse.Namespace) -> int:
    from yolo_data.check import check  # It needs Numba, and the other commands here do not.

    settings = options.settings_from(arguments)
    data, page = options.required_data(arguments), None
    if arguments.html is not None:
        page = options.chosen_file(arguments.html, roots_of(data, "train", settings.dataset))
    report = check(
        data, settings, deep=arguments.deep, strict=arguments.strict, ignore=arguments.ignore
    )
    if page:
        with options.writing(page):
            page.write_text(report.as_html(), encoding="utf-8")
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report)
    if page and not arguments.json:
        print(f"Page: {page}")
    return 0 if report.ok else 1


def export_command(arguments: argparse.Namespace) -> None:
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
            index = with_pixel_notes(index, settings)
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
    images = "links to the originals. To copy them, add --copy" if has_links else "copies"
    print(f"Exported to {folder}. Its images are {images}.")


def generate_command(arguments: argparse.Namespace) -> None:
    count, task = whole_number("--images", arguments.images, _VAL_SHARE), arguments.task
    folder = new_folder(arguments.folder, [])
    source = synthetic_dataset(count, "" if task == "detect" else task)
    index = open_index(source, cfg={"dataset.task": task})
    train_count = count - count // _VAL_SHARE
    train = index.select(images=range(train_count))
    val = index.select(images=range(train_count, count))
    export({"train": train, "val": val}, folder, copy=True)
    print(printable(f"Wrote {len(train)} train and {len(val)} val images to {folder}."))
