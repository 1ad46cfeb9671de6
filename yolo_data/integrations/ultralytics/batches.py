"""A Loader, with what Ultralytics' trainer reads from its own DataLoader and dataset."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from yolo_data.errors import LostObjectsError, warn
from yolo_data.index import Index
from yolo_data.integrations.ultralytics.arguments import CLOSED, UNFLIPPED, hook_in, keys_for
from yolo_data.integrations.ultralytics.images import training_index
from yolo_data.loader import Loader

_MOST_OBJECTS = 2**15 - 1  # All that a mask can number.


class TrainingBatches:
    drop_last = True  # No batch is short.

    def __init__(self, trainer: Any, places: Any, batch_size: int, is_sharded: bool) -> None:
        args, data = trainer.args, trainer.data
        keys = keys_for(args, data["channels"])
        index = training_index(places, data, args, keys)
        if not (index.geometry and len(index.geometry.points)):
            keys["dataset.train.copy_paste"] = 0  # It pastes only what has an outline.
        if args.task == "pose" and not data.get("flip_idx") and (args.fliplr or args.flipud):
            warn("The data.yaml has no flip_idx, so no image is flipped, as in Ultralytics.")
            keys.update(UNFLIPPED)
        keys["dataset.max_bbox_per_scale"] = _room_for_every_box(index, args)
        self._trainer, self._keys, self.dataset = trainer, keys, _Labels(index)
        self.batch_size, self.num_workers = batch_size, args.workers
        self._options = {
            "batch_size": batch_size,
            "device": trainer.device if trainer.device.type == "cuda" else "cpu",
            "num_workers": args.workers or None,
            "seed": args.seed,
            "world_size": None if is_sharded else 1,
            "augment": hook_in(args),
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
                keys = {**self._keys, **CLOSED}
                self.loader = Loader(old.index, keys, **self._options, verbose=False)

    def close(self) -> None:
        self.loader.close()


class _Labels:
    """The trainer reads it for its plots, class weights and `max_det`."""

    def __init__(self, index: Index) -> None:
        boxes = np.split(index.box_rows.copy(), index.box_offsets[1:-1])
        self.labels = [{"cls": rows[:, :1], "bboxes": rows[:, 1:]} for rows in boxes]
        self.mosaic = True

    def __len__(self) -> int:
        return len(self.labels)


def _room_for_every_box(index: Index, args: Any) -> int:
    """Ultralytics has no limit, so count the boxes of the fullest images that can meet."""
    counts = np.sort(np.diff(index.box_offsets))[::-1]
    images = (8 if args.mixup else 4) + bool(args.cutmix)
    most = np.resize(counts, images).sum() + bool(args.copy_paste) * np.resize(counts, 4).sum()
    if args.task == "segment" and args.overlap_mask:
        most = min(most, _MOST_OBJECTS)
    return max(int(most), 1)
