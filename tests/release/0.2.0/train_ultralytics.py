"""Train in Ultralytics' own trainer, with training batches from yolo_data.

    python examples/train_ultralytics.py model=yolo11n.yaml data=path/to/data.yaml epochs=100

It takes the arguments of `yolo train`. In your own code, copy this file and write

    YOLO("yolo11n.yaml").train(data="path/to/data.yaml", trainer=Trainer)
"""

import sys

from ultralytics.cfg import DEFAULT_CFG, parse_key_value_pair
from ultralytics.models.yolo.detect import DetectionTrainer

from yolo_data import Loader, load_config

SAME_NAMES = "close_mosaic mixup degrees translate scale shear perspective flipud fliplr"
KEYS = {  # Ultralytics' argument, and our key. The box filter of training-640.yaml is its own.
    "imgsz": "model.image_size",
    "epochs": "training.epochs",
    "cache": "dataset.train.cache_data",
    "mosaic": "dataset.train.mosaic_probability",
    **{f"hsv_{part}": f"dataset.train.hsv_{part}_gain" for part in "hsv"},
    **{name: f"dataset.train.{name}" for name in SAME_NAMES.split()},
}
UNSUPPORTED = "augmentations bgr classes cutmix fraction rect single_cls time"


class Trainer(DetectionTrainer):
    def get_dataloader(self, dataset_path, batch_size=16, rank=0, mode="train"):
        if mode != "train":  # Its validator keeps its own loader, so that scores stay comparable.
            return super().get_dataloader(dataset_path, batch_size, rank, mode)
        for name in UNSUPPORTED.split():
            if self.args.get(name) != DEFAULT_CFG.get(name):
                raise ValueError(f"This trainer cannot pass '{name}' to yolo_data. Leave it unset.")
        pairs = [item for name, key in KEYS.items() for item in (key, self.args.get(name))]
        loader = Loader(  # It finds its rank in torch.distributed.
            dataset_path if isinstance(dataset_path, str) else self.args.data,
            load_config(None, [*pairs, "model.input_channels", self.data["channels"]]),
            batch_size=batch_size,
            device=self.device if self.device.type == "cuda" else "cpu",
            num_workers=self.args.workers or None,
            seed=self.args.seed,
        )
        return TrainerLoader(loader, self)


class TrainerLoader:
    """A Loader, with what the trainer reads from its own DataLoader."""

    def __init__(self, loader, trainer):
        self.loader, self.trainer = loader, trainer
        self.batch_size, self.num_workers = loader.batch_size, trainer.args.workers
        self.drop_last = True  # No batch is short.
        self.sampler, self.close = loader.sampler, loader.close
        self.dataset = Labels(loader.index, trainer.data["nc"])

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        # The trainer calls `set_epoch` only under DDP, and a resumed run needs it on one GPU too.
        self.loader.set_epoch(getattr(self.trainer, "epoch", 0))
        for batch in self.loader:
            yield batch.to_ultralytics(self.loader.index)

    def reset(self):
        """The trainer calls this to close the mosaic, which the loader does by the epoch."""


class Labels:
    """What the trainer reads from a dataset, for its plots, class weights and `max_det`."""

    def __init__(self, index, class_count):
        boxes = [index.boxes(number) for number in range(len(index))]
        for number, rows in enumerate(boxes):
            if (rows[:, 0] >= class_count).any():
                raise ValueError(f"{index.path(number)} has a class beyond the dataset's names.")
        self.labels = [{"cls": rows[:, :1], "bboxes": rows[:, 1:]} for rows in boxes]

    def __len__(self):
        return len(self.labels)


if __name__ == "__main__":
    Trainer(overrides=dict(map(parse_key_value_pair, sys.argv[1:]))).train()
