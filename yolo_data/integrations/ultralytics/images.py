"""The images and classes that Ultralytics would train on."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index import Index, renumbered
from yolo_data.index.parts import NO_CLASS
from yolo_data.reading import open_index
from yolo_data.reading.value_range import flattened
from yolo_data.storage.cache_folder import written_once

_LEAST_NAMES = 2000
_FEWEST_LEVELS = 32


def training_index(places: Any, data: Mapping[str, Any], args: Any, keys: dict[str, Any]) -> Index:
    """`data` is the trainer's reading of its `data.yaml`, and `places` are the images in it."""
    index = open_index(_manifest(places, data), "train", keys)
    own_file = str(data.get("yaml_file"))  # Our manifest makes it look unused.
    index = replace(index, notes=tuple(note for note in index.notes if note.path != own_file))
    _refuse_flat_images(index)
    count = _image_count(args.fraction, len(index))
    if count < len(index) and not data.get("complete"):  # Such a download is already the fraction.
        index = index.select(images=np.arange(count))
    chosen = None if args.classes is None else np.ravel(args.classes).tolist()
    new_classes = [
        NO_CLASS if chosen is not None and old not in chosen else 0 if args.single_cls else old
        for old in range(len(index.names))
    ]
    classes = np.array(new_classes)[index.box_rows[:, 0].astype(np.int64)]
    for image in index.images_of(np.flatnonzero(classes >= data["nc"])[:1]):
        raise DataError(f"{index.path(image)} has a class beyond the dataset's names.")
    if len(classes) and (classes == NO_CLASS).all():
        raise DataError(f"No box in {index.origin} has one of classes={chosen}.")
    new_classes = [NO_CLASS if new >= data["nc"] else new for new in new_classes]
    return renumbered(index, new_classes, tuple(map(str, data["names"].values())))


def _refuse_flat_images(index: Index) -> None:
    """Its validator and predictor read the files by themselves, so no range can reach them."""
    if loss := flattened(index.parts[0].value_samples, (), _FEWEST_LEVELS):
        raise DataError(
            f"{loss}. Ultralytics validates and predicts without dataset.value_range, so this "
            "trainer cannot use one. Convert the images to 8 bits, or train with Loader."
        )


def _manifest(places: Any, data: Mapping[str, Any]) -> Path:
    """Write down the paths that it has resolved by its own settings. Classes stay numbers."""
    # Without names, a stray classes.txt would count. `single_cls` hides how many there were.
    names = [str(number) for number in range(max(data["nc"] + 1, _LEAST_NAMES))]
    others = {key: data[key] for key in ("val", "test", "kpt_shape", "flip_idx") if data.get(key)}
    text = json.dumps(
        {"train": places, "names": names, **others}, default=str, ensure_ascii=False
    ).encode()
    name = f"ultralytics/{hashlib.sha256(text).hexdigest()[:16]}.v1"
    folder = written_once(name, lambda own: (own / "data.yaml").write_bytes(text), "data.yaml")
    return folder / "data.yaml"


def _image_count(fraction: Any, count: int) -> int:
    """It takes the first files. A list has a value for each split, and an integer is a count."""
    fraction = fraction[0] if isinstance(fraction, list) else fraction
    return int(fraction if fraction > 1 else max(round(count * fraction), 1))
