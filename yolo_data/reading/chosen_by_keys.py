"""Applying the config's keys that select, split and tile a dataset."""

from __future__ import annotations

from dataclasses import replace

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, StorageError
from yolo_data.index.record import Index
from yolo_data.index.rereading import with_outlines
from yolo_data.index.tiling import grid
from yolo_data.reading.discovery.splits import MissingSplitError


def chosen_by_keys(
    index: Index, side: str | None, is_train: bool, dataset: DatasetSettings
) -> Index:
    """Apply the keys that were not applied when the index was opened."""
    keys = {
        name: dataset.given(name) for name in ("classes", "fraction", "val_fraction", "tile_size")
    }
    keys["val_fraction"] = keys["val_fraction"] if side in ("train", "val") else None
    _refuse_idle_groups(index, dataset)
    due = {}
    for name, value in keys.items():
        applied = {(name, value) in part.applied_keys for part in index.parts}
        if len(applied) > 1:
            raise DataError(
                f"dataset.{name} was applied to some datasets of the mix when they were opened, "
                "and not to the others. Open all of them with it, or none."
            )
        if value and not applied.pop():
            due[name] = value
    was_thinned = all(("empty_images", False) in part.applied_keys for part in index.parts)
    if not dataset.empty_images and not was_thinned:
        due["empty_images"] = False
    if not due:
        return index
    try:
        classes = due.get("classes")
        if classes and not isinstance(classes[0], str):
            classes = dict(classes)
        index = index.select(classes, due.get("fraction"))
        if "val_fraction" in due:
            index = index.split(due["val_fraction"], groups=dataset.val_groups)[side == "val"]
        if "empty_images" in due:
            if not len(index.box_rows):
                raise MissingSplitError(
                    f"No image of {index.origin} has a box, and dataset.empty_images is off."
                )
            index = index.select(empty=False)
        if "tile_size" in due:  # Scores need every tile, since false detections lie in empty ones.
            empty_share = dataset.tile_empty_share if is_train else 1
            layout = (dataset.tile_size, dataset.tile_overlap, empty_share)
            whole = with_outlines(index) if dataset.tight_boxes else index
            index = grid.tiles(whole, *layout, dataset.tight_boxes, dataset.empty_tiles_by_path)
    except (StorageError, MissingSplitError):
        raise
    except DataError as error:
        raise DataError(f"Cannot apply dataset.{' and dataset.'.join(due)}: {error}") from None
    if "val_fraction" in due:
        due["val_groups"] = dataset.val_groups
    parts = (replace(p, applied_keys=(*p.applied_keys, *due.items())) for p in index.parts)
    return replace(index, parts=tuple(parts))


def _refuse_idle_groups(index: Index, dataset: DatasetSettings) -> None:
    groups = dataset.given("val_groups")
    if groups and not dataset.val_fraction:
        raise DataError(
            "The config sets dataset.val_groups, which has no effect without "
            "dataset.val_fraction. Set that too. If you call split() yourself, pass it groups."
        )
    for part in index.parts:
        applied = dict(part.applied_keys).get("val_groups", groups)
        if groups and applied != groups:
            raise DataError(
                f"dataset.val_groups is {groups}, but {index.origin} was split with {applied}. "
                "Give open_index() the same config."
            )
