"""Applying the config's keys that select, split and tile a dataset."""

from __future__ import annotations

from dataclasses import replace

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, StorageError
from yolo_data.index.record import Index
from yolo_data.index.rereading import with_outlines
from yolo_data.index.tiling import grid


def chosen_by_keys(
    index: Index, side: str | None, is_train: bool, dataset: DatasetSettings
) -> Index:
    """Apply the keys that were not applied when the index was opened."""
    keys = {
        name: dataset.given(name) for name in ("classes", "fraction", "val_fraction", "tile_size")
    }
    keys["val_fraction"] = keys["val_fraction"] if side in ("train", "val") else None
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
    if not due:
        return index
    try:
        classes = due.get("classes")
        if classes and not isinstance(classes[0], str):
            classes = dict(classes)
        index = index.select(classes, due.get("fraction"))
        if "val_fraction" in due:
            index = index.split(due["val_fraction"])[side == "val"]
        if "tile_size" in due:  # Scores need every tile, since false detections lie in empty ones.
            empty_share = dataset.tile_empty_share if is_train else 1
            layout = (dataset.tile_size, dataset.tile_overlap, empty_share)
            whole = with_outlines(index) if dataset.tight_boxes else index
            index = grid.tiles(whole, *layout, dataset.tight_boxes, dataset.empty_tiles_by_path)
    except StorageError:
        raise
    except DataError as error:
        raise DataError(f"Cannot apply dataset.{' and dataset.'.join(due)}: {error}") from None
    parts = (replace(p, applied_keys=(*p.applied_keys, *due.items())) for p in index.parts)
    return replace(index, parts=tuple(parts))
