"""What Ultralytics' arguments mean in our config and hook."""

from __future__ import annotations

from typing import Any, Collection, Sequence

import numpy as np

from yolo_data.config import loader_settings
from yolo_data.engine.hook import Hook
from yolo_data.errors import DataError
from yolo_data.index import mirrored_pairs
from yolo_data.integrations.albumentations import hook_for
from yolo_data.support.imports import import_extra
from yolo_data.support.log import inform
from yolo_data.support.wording import listed, quoted

_SAME_NAMES = "mixup cutmix copy_paste bgr degrees translate shear perspective flipud fliplr"
_KEYS = {  # The default recipe's box filter is already that of Ultralytics.
    "task": "dataset.task",
    "imgsz": "model.image_size",
    "cache": "dataset.train.cache_data",
    "mosaic": "dataset.train.mosaic_probability",
    **{f"hsv_{part}": f"dataset.train.hsv_{part}_gain" for part in "hsv"},
    **{name: f"dataset.train.{name}" for name in _SAME_NAMES.split()},
}
NO_MOSAIC = {_KEYS[name]: 0 for name in ("mosaic", "mixup", "cutmix", "copy_paste")}
NO_FLIPS = {_KEYS[name]: 0 for name in ("fliplr", "flipud")}
_LEAST_ZOOM = 0.01
_PASTE_MODES = {"flip": "mirror", "mixup": "other"}


def refuse_unsupported(args: Any) -> None:
    if args.rect:
        raise DataError(
            "This trainer cannot obey rect=True, since all batches of yolo_data have one shape. "
            "Leave it unset."
        )
    if args.copy_paste_mode not in _PASTE_MODES:
        raise DataError(f"copy_paste_mode must be flip or mixup, not {args.copy_paste_mode!r}.")
    keys = keys_for(args, 3)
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


def avoid_misleading_flips(args: Any, given: Collection[str], names: Sequence[str]) -> None:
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


def keys_for(args: Any, channels: int) -> dict[str, Any]:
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


def hook_of(args: Any) -> Hook | None:
    _, steps = _albumentations(args)
    return hook_for(steps) if steps else None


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
