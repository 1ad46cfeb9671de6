"""A Loader that stands in for Ultralytics' DataLoader, over the images that it would train on."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from yolo_data.errors import DataError, LostObjectsError, warn
from yolo_data.index import Index, renumber_classes
from yolo_data.index.parts import NO_CLASS
from yolo_data.integrations.ultralytics.arguments import NO_FLIPS, NO_MOSAIC, hook_of, keys_for
from yolo_data.loader import Loader
from yolo_data.reading import open_index
from yolo_data.reading.value_range import describe_lost_contrast
from yolo_data.storage.cache_folder import written_once

_MOST_OBJECTS = 2**15 - 1  # All that a mask can number.
_LEAST_NAMES = 2000  # More classes than a label file is likely to use.
_FEWEST_LEVELS = 32


class TrainingBatches:
    drop_last = True  # No batch is short.

    def __init__(self, trainer: Any, image_paths: Any, batch_size: int, is_sharded: bool) -> None:
        args, data = trainer.args, trainer.data
        keys = keys_for(args, data["channels"])
        index = _training_index(image_paths, data, args, keys)
        if not (index.geometry and len(index.geometry.points)):
            keys["dataset.train.copy_paste"] = 0  # Ultralytics pastes only what has an outline.
        if args.task == "pose" and not data.get("flip_idx") and (args.fliplr or args.flipud):
            warn("The data.yaml has no flip_idx, so no image is flipped, as in Ultralytics.")
            keys.update(NO_FLIPS)
        keys["dataset.max_bbox_per_scale"] = _box_limit(index, args)
        self._trainer, self._keys, self.dataset = trainer, keys, _Labels(index)
        self.batch_size, self.num_workers = batch_size, args.workers
        self._options = {
            "batch_size": batch_size,
            "device": trainer.device if trainer.device.type == "cuda" else "cpu",
            "num_workers": args.workers or None,
            "seed": args.seed,
            "world_size": None if is_sharded else 1,
            "augment": hook_of(args),
        }
        try:
            self.loader = Loader(index, keys, **self._options)
        except LostObjectsError as error:
            raise LostObjectsError(
                f"{error} This trainer takes Ultralytics' arguments in place of such keys: imgsz "
                "sets the image size, and classes=[...] leaves classes out."
            ) from None

    @property
    def sampler(self) -> Loader:
        return self.loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # The trainer calls `set_epoch` only under DDP, and a resumed run needs it on one GPU too.
        self.loader.set_epoch(getattr(self._trainer, "epoch", 0))
        for batch in self.loader:
            yield batch.to_ultralytics(self.loader.index)

    def reset(self) -> None:
        """Close the mosaic if the trainer has. With `time`, no epoch is known for that ahead."""
        if not self.dataset.mosaic:
            # The old loader ends last, so that the new one finds its cache in memory.
            with self.loader as old:
                keys = {**self._keys, **NO_MOSAIC}
                self.loader = Loader(old.index, keys, **self._options, verbose=False)

    def close(self) -> None:
        self.loader.close()


class _Labels:
    """The dataset, as the trainer reads it for its plots, class weights and `max_det`."""

    def __init__(self, index: Index) -> None:
        boxes = np.split(index.box_rows.copy(), index.box_offsets[1:-1])
        self.labels = [{"cls": rows[:, :1], "bboxes": rows[:, 1:]} for rows in boxes]
        self.mosaic = True

    def __len__(self) -> int:
        return len(self.labels)


def _box_limit(index: Index, args: Any) -> int:
    """Ultralytics has no limit, so count the boxes of the fullest images that can meet."""
    counts = np.sort(np.diff(index.box_offsets))[::-1]
    image_count = 8 if args.mixup else 4
    if args.cutmix:
        image_count += 1
    most = np.resize(counts, image_count).sum()
    if args.copy_paste:
        most += np.resize(counts, 4).sum()
    if args.task == "segment" and args.overlap_mask:
        most = min(most, _MOST_OBJECTS)
    return max(int(most), 1)


def _training_index(
    image_paths: Any, data: Mapping[str, Any], args: Any, keys: dict[str, Any]
) -> Index:
    """`data` is the trainer's reading of its `data.yaml`, whose split is at `image_paths`."""
    index = open_index(_manifest(image_paths, data), "train", keys)
    users_manifest = str(data.get("yaml_file"))  # Our manifest makes it look unused.
    index = replace(index, notes=tuple(note for note in index.notes if note.path != users_manifest))
    _refuse_flat_images(index)
    count = _image_count(args.fraction, len(index))
    if count < len(index) and not data.get("complete"):  # Such a download is already the fraction.
        index = index.select(images=np.arange(count))
    chosen = None if args.classes is None else np.ravel(args.classes).tolist()
    old_classes = np.arange(len(index.names))
    new_classes = np.zeros_like(old_classes) if args.single_cls else old_classes.copy()
    if chosen is not None:
        new_classes[~np.isin(old_classes, chosen)] = NO_CLASS
    classes = new_classes[index.box_rows[:, 0].astype(np.int64)]
    unnamed_rows = np.flatnonzero(classes >= data["nc"])
    if len(unnamed_rows):
        image = index.images_of(unnamed_rows)[0]
        raise DataError(f"{index.path(image)} has a class beyond the dataset's names.")
    if len(classes) and (classes == NO_CLASS).all():
        raise DataError(f"No box in {index.origin} has one of classes={chosen}.")
    new_classes[new_classes >= data["nc"]] = NO_CLASS
    return renumber_classes(index, new_classes.tolist(), tuple(map(str, data["names"].values())))


def _refuse_flat_images(index: Index) -> None:
    """Refuse deep images that need a value range, which Ultralytics' validator cannot take."""
    if loss := describe_lost_contrast(index.parts[0].value_samples, (), _FEWEST_LEVELS):
        raise DataError(
            f"{loss}. Ultralytics validates and predicts without dataset.value_range, so this "
            "trainer cannot use one. Convert the images to 8 bits, or train with Loader."
        )


def _manifest(image_paths: Any, data: Mapping[str, Any]) -> Path:
    """Write a data.yaml with the paths that Ultralytics has resolved, and numbers for names."""
    # Without names, a stray classes.txt would count. `single_cls` hides how many there were.
    names = [str(number) for number in range(max(data["nc"] + 1, _LEAST_NAMES))]
    others = {key: data[key] for key in ("val", "test", "kpt_shape", "flip_idx") if data.get(key)}
    text = json.dumps(
        {"train": image_paths, "names": names, **others}, default=str, ensure_ascii=False
    ).encode()
    name = f"ultralytics/{hashlib.sha256(text).hexdigest()[:16]}.v1"
    folder = written_once(name, lambda new: (new / "data.yaml").write_bytes(text), "data.yaml")
    return folder / "data.yaml"


def _image_count(fraction: Any, count: int) -> int:
    """Read Ultralytics' `fraction`. A list has a value for each split, and above 1 is a count."""
    fraction = fraction[0] if isinstance(fraction, list) else fraction
    return int(fraction if fraction > 1 else max(round(count * fraction), 1))
