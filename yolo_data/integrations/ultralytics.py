"""Ultralytics' own trainers, with training batches from yolo_data.

    model = YOLO("yolo11n-seg.pt")
    model.train(data="data.yaml", trainer=trainer_for(model.task))

Ultralytics is under the AGPL. Nothing else in the package imports it.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Collection, Iterator, Mapping, Sequence

import numpy as np

from yolo_data.config import loader_settings
from yolo_data.errors import DataError, LostObjectsError, warn
from yolo_data.index import Index, mirrored_pairs, renumber_classes
from yolo_data.index.parts import NO_CLASS
from yolo_data.integrations.albumentations import hook_for
from yolo_data.loader import Loader
from yolo_data.reading import open_index
from yolo_data.reading.value_range import describe_lost_contrast
from yolo_data.storage.cache_folder import written_once
from yolo_data.support.imports import import_extra
from yolo_data.support.log import inform
from yolo_data.support.wording import listed, quoted

__all__ = ["TESTED_VERSIONS", "trainer_for"]
TESTED_VERSIONS = ("8.4.190",)

_ultralytics = import_extra("ultralytics", "ultralytics")
_yolo = import_extra("ultralytics.models.yolo", "ultralytics")
_MOST_OBJECTS = 2**15 - 1  # All that a mask can number.
_LEAST_NAMES = 2000  # More classes than a label file is likely to use.
_FEWEST_LEVELS = 32
_SAME_NAMES = "mixup cutmix copy_paste bgr degrees translate shear perspective flipud fliplr"
_KEYS = {  # The default recipe's box filter is already that of Ultralytics.
    "task": "dataset.task",
    "imgsz": "model.image_size",
    "cache": "dataset.train.cache_data",
    "mosaic": "dataset.train.mosaic_probability",
    **{f"hsv_{part}": f"dataset.train.hsv_{part}_gain" for part in "hsv"},
    **{name: f"dataset.train.{name}" for name in _SAME_NAMES.split()},
}
_NO_MOSAIC = {_KEYS[name]: 0 for name in ("mosaic", "mixup", "cutmix", "copy_paste")}
_NO_FLIPS = {_KEYS[name]: 0 for name in ("fliplr", "flipud")}
_LEAST_ZOOM = 0.01
_PASTE_MODES = {"flip": "mirror", "mixup": "other"}


class _WithOurLoader:
    TASK: ClassVar[str]
    args: Any
    data: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.args.task != self.TASK:
            raise DataError(
                f"This trainer is for {self.TASK}, and the model is for {self.args.task}. Pass "
                "trainer=trainer_for(model.task)."
            )
        given = keywords.get("overrides") or {}
        _avoid_misleading_flips(self.args, given, list(map(str, self.data["names"].values())))
        if not ("cache" in given or self.args.cache or self.args.resume):
            self.args.cache = "auto"  # A Loader's default. The validator then has no cache.
        _refuse_unsupported(self.args)  # Before DDP starts, which would bury the message.
        if _ultralytics.__version__ not in TESTED_VERSIONS:
            inform(
                f"This trainer was tested with Ultralytics {listed(TESTED_VERSIONS)}, and yours "
                f"is {_ultralytics.__version__}."
            )

    def get_dataloader(
        self, dataset_path: Any, batch_size: int = 16, rank: int = 0, mode: str = "train"
    ) -> Any:
        if mode == "train":
            return TrainingBatches(self, dataset_path, batch_size, is_sharded=rank != -1)
        # Ultralytics' validator keeps its loader, so that scores stay comparable.
        return super().get_dataloader(dataset_path, batch_size, rank, mode)  # type: ignore[misc]


# Each trainer is a class of this module, so that DDP's processes can import it.
class DetectionTrainer(_WithOurLoader, _yolo.detect.DetectionTrainer):  # type: ignore[name-defined]
    TASK = "detect"


class SegmentationTrainer(_WithOurLoader, _yolo.segment.SegmentationTrainer):  # type: ignore[name-defined]
    TASK = "segment"


class PoseTrainer(_WithOurLoader, _yolo.pose.PoseTrainer):  # type: ignore[name-defined]
    TASK = "pose"


class OBBTrainer(_WithOurLoader, _yolo.obb.OBBTrainer):  # type: ignore[name-defined]
    TASK = "obb"


_TRAINERS = {
    trainer.TASK: trainer
    for trainer in (DetectionTrainer, SegmentationTrainer, PoseTrainer, OBBTrainer)
}


def trainer_for(task: str) -> type:
    """Return the class to pass as `trainer` for `"detect"`, `"segment"`, `"pose"` or `"obb"`.

    It takes Ultralytics' own arguments, and raises DataError for one that it cannot obey.
    """
    if task not in tuple(_TRAINERS):
        raise DataError(f"There are trainers for {', '.join(_TRAINERS)}, not for {quoted(task)}.")
    return _TRAINERS[task]


class TrainingBatches:
    """A Loader that stands in for Ultralytics' DataLoader, over the images that it would use."""

    drop_last = True  # No batch is short.

    def __init__(self, trainer: Any, image_paths: Any, batch_size: int, is_sharded: bool) -> None:
        args, data = trainer.args, trainer.data
        keys = _keys_for(args, data["channels"])
        index = _training_index(image_paths, data, args, keys)
        if not (index.geometry and len(index.geometry.points)):
            keys["dataset.train.copy_paste"] = 0  # Ultralytics pastes only what has an outline.
        if args.task == "pose" and not data.get("flip_idx") and (args.fliplr or args.flipud):
            warn("The data.yaml has no flip_idx, so no image is flipped, as in Ultralytics.")
            keys.update(_NO_FLIPS)
        keys["dataset.max_bbox_per_scale"] = _box_limit(index, args)
        self._trainer, self._keys, self.dataset = trainer, keys, _Labels(index)
        self.batch_size, self.num_workers = batch_size, args.workers
        _, steps = _albumentations(args)
        self._options = {
            "batch_size": batch_size,
            "device": trainer.device if trainer.device.type == "cuda" else "cpu",
            "num_workers": args.workers or None,
            "seed": args.seed,
            "world_size": None if is_sharded else 1,
            "augment": hook_for(steps) if steps else None,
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
                keys = {**self._keys, **_NO_MOSAIC}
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


def _refuse_unsupported(args: Any) -> None:
    if args.rect:
        raise DataError(
            "This trainer cannot obey rect=True, since all batches of yolo_data have one shape. "
            "Leave it unset."
        )
    if args.copy_paste_mode not in _PASTE_MODES:
        raise DataError(f"copy_paste_mode must be flip or mixup, not {args.copy_paste_mode!r}.")
    keys = _keys_for(args, 3)
    del keys[_KEYS["imgsz"]]  # The trainer has yet to round it.
    loader_settings(keys).saved(is_training=True)  # This checks each value's range.
    library, steps = _albumentations(args)
    blank = np.zeros((*np.broadcast_to(args.imgsz, 2), 3), np.uint8)
    for step in _leaves(steps):
        name = type(step).__name__
        if isinstance(step, library.DualTransform) and args.task != "detect":
            raise DataError(
                f"augmentations holds {name}, which moves or drops labels. For {args.task}, this "
                "trainer takes only transforms that change the pixels alone."
            )
        if step(image=blank, force_apply=True)["image"].shape != blank.shape:
            raise DataError(
                f"augmentations holds {name}, which changes the image's size. Leave it out, since "
                "all batches of yolo_data have one shape."
            )


def _avoid_misleading_flips(args: Any, given: Collection[str], names: Sequence[str]) -> None:
    """Turn off the mirroring that the user has not asked for, if it would swap two classes."""
    if "fliplr" in given or args.resume or not (pairs := mirrored_pairs(names)):
        return
    first, second = (quoted(names[class_id]) for class_id in pairs[0])
    changes: dict[str, Any] = {"fliplr": 0.0}
    if args.copy_paste and "copy_paste_mode" not in given:
        changes["copy_paste_mode"] = "mixup"
    for name, value in changes.items():
        setattr(args, name, value)
    inform(
        f"Training with {listed([f'{name}={value!r}' for name, value in changes.items()])}, since "
        f"a mirrored {first} would look like {second}. To mirror all the same, pass fliplr."
    )


def _keys_for(args: Any, channels: int) -> dict[str, Any]:
    """Return the config keys that give the recipe of Ultralytics' arguments."""
    keys = {key: getattr(args, name) for name, key in _KEYS.items()}
    keys["model.input_channels"] = channels
    keys["dataset.value_range"] = "type"  # As Ultralytics' validator reads deep images.
    keys["dataset.train.copy_paste_mode"] = _PASTE_MODES[args.copy_paste_mode]
    keys.update({_KEYS[name]: abs(getattr(args, name)) for name in ("degrees", "shear")})
    keys[_KEYS["cache"]] = args.cache or False
    if isinstance(args.scale, (list, tuple)):
        keys["dataset.train.zoom_range"] = args.scale
    elif args.scale < 1:
        keys["dataset.train.scale"] = args.scale
    else:
        keys["dataset.train.zoom_range"] = (_LEAST_ZOOM, 1 + args.scale)
    if args.task == "segment":
        keys["dataset.mask_ratio"] = args.mask_ratio
        # Ultralytics' masks take every pixel that an outline touches, and halving them rounds ties
        # up. It validates against such masks, so a model that learnt exact ones would score low.
        keys["dataset.mask_margin"] = 0.5 if args.mask_ratio % 2 else 1.0
        keys["dataset.mask_layout"] = "overlap" if args.overlap_mask else "planes"
    return keys


def _albumentations(args: Any) -> tuple[Any, list[Any]]:
    """Return the library and the transforms, which the trainer has turned into dicts."""
    given = getattr(args, "augmentations", None)
    if not given:
        return None, []
    library = import_extra("albumentations", "albumentations")
    return library, [library.from_dict(step) if isinstance(step, dict) else step for step in given]


def _leaves(steps: list[Any]) -> list[Any]:
    """Return the single transforms within nested compositions."""
    leaves = []
    for step in steps:
        leaves += _leaves(step.transforms) if hasattr(step, "transforms") else [step]
    return leaves
