"""Run by test_ultralytics.py in a process of its own."""

import pickle
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import albumentations
import numpy as np
import pytest
import torch
import torch.distributed as dist
from ultralytics import YOLO
from ultralytics.data import build_yolo_dataset
from ultralytics.engine.results import Results

from tests.helpers import config, texture, write
from tests.service.serving import local_batches
from yolo_data import DataError, DataWarning
from yolo_data.detect import Evaluator
from yolo_data.integrations.ultralytics import trainer_for
from yolo_data.synthetic import synthetic_dataset

SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb"}
TASK_LOSSES = {"detect": "box", "segment": "seg", "pose": "pose", "obb": "box"}
COUNT = 8


def overrides(folder, task="detect", **more):
    data = folder / task
    if not data.exists():  # A copy, since its validator writes a cache beside the labels.
        shutil.copytree(synthetic_dataset(COUNT, "" if task == "detect" else task), data)
    usual = {"data": str(data / "data.yaml"), "project": str(folder), "device": "cpu", "imgsz": 96}
    quiet = dict.fromkeys(("amp", "plots", "val", "verbose"), False)
    return {**usual, **quiet, "batch": 4, "epochs": 1, "close_mosaic": 0, **more}


def training(folder):
    extras = {
        "detect": {"time": 1e-5, "close_mosaic": 200, "multi_scale": 0.3, "scale": (0.8, 1.5)},
        "segment": {"copy_paste": 0.5, "overlap_mask": False, "mask_ratio": 2, "plots": True},
        "pose": {"cutmix": 0.5, "single_cls": True, "augmentations": [albumentations.Blur()]},
        "obb": {"copy_paste": 0.5, "copy_paste_mode": "mixup", "classes": [1, 2, 3], "bgr": 0.5},
    }
    for task, suffix in SUFFIXES.items():
        model = YOLO(f"yolo11n{suffix}.yaml")
        model.train(trainer=trainer_for(model.task), **overrides(folder, task, **extras[task]))
        losses = model.trainer.tloss
        assert losses[f"{TASK_LOSSES[task]}_loss"] > 0, (task, losses)
        assert all(loss.isfinite() for loss in losses.values())
        has_mosaic = model.trainer.train_loader.loader.cfg.dataset.train.mosaic_probability > 0
        assert has_mosaic == (task != "detect")
        if task == "detect":
            check_the_evaluator(model, folder / task)


def check_the_evaluator(model, data):
    cfg = config(96)
    real, perfect = (Evaluator(data, cfg, names=model.names) for _ in range(2))
    for batch in local_batches(data, cfg, mode="test"):
        real.add(batch, model.predict(batch.images.float() / 255, conf=1e-6, verbose=False))
        rows = torch.cat([batch.corners(), batch.mask()[..., None], batch.classes()[..., None]], -1)
        result = partial(Results, np.zeros((96, 96, 3)), "", model.names)
        perfect.add(batch, [result(found[real]) for found, real in zip(rows, batch.mask())])
    assert all(len(rows) for rows in real.detections().values())
    assert perfect.coco_scores().map == pytest.approx(1)


def trainer_and_batches(folder, task="detect", **more):
    model = f"yolo11n{SUFFIXES[task]}.yaml"
    trainer = trainer_for(task)(overrides=overrides(folder, task, model=model, **more))
    return trainer, trainer.get_dataloader(trainer.data["train"], COUNT, rank=-1)


def arguments(folder):
    for choice in (
        {"classes": [3, 1]},
        {"classes": 2, "single_cls": True, "fraction": 0.6},
        {"fraction": 5},
        {"fraction": [0.3, 1.0]},
    ):
        trainer, ours = trainer_and_batches(folder, **choice)
        theirs = build_yolo_dataset(trainer.args, trainer.data["train"], 4, trainer.data)
        assert ours.loader.index.paths() == theirs.im_files
        for labels, other in zip(ours.dataset.labels, theirs.labels):
            for key in labels:
                np.testing.assert_allclose(labels[key], other[key], atol=1e-5)

    def first(task="detect", **more):
        return next(iter(trainer_and_batches(folder, task, **more)[1]))

    for choice, kind in (({}, "auto"), ({"cache": False}, False), ({"cache": "ram"}, "ram")):
        _, ours = trainer_and_batches(folder, **choice)
        assert ours.loader.cfg.dataset.train.cache_data == kind

    plain = first()
    write(folder / "detect/labels/classes.txt", "stale\n")
    assert torch.equal(first(cache=None)["cls"], plain["cls"])
    assert len(first(scale=1.0, degrees=-10.0)["cls"])
    assert torch.equal(first(bgr=1.0)["img"], plain["img"].flip(1))
    assert torch.equal(first(augmentations=[albumentations.InvertImg(p=1)])["img"], ~plain["img"])
    assert torch.equal(first(copy_paste=1.0)["img"], plain["img"])  # There are no outlines.
    assert not torch.equal(first(cutmix=1.0)["img"], plain["img"])
    small, large = (first(scale=(zoom, zoom), mosaic=0.0, translate=0.0) for zoom in (0.9, 1.0))
    torch.testing.assert_close(small["bboxes"][:, 2:], 0.9 * large["bboxes"][:, 2:])
    planes = first("segment", overlap_mask=False, mask_ratio=2, copy_paste=1.0)
    assert planes["masks"].shape == (len(planes["cls"]), 48, 48)
    assert len(planes["cls"]) > 1.3 * len(first("segment")["cls"])

    check_that_masks_are_as_large_as_its_own(folder)
    check_that_no_object_is_lost_or_mirrored(folder)
    check_that_deep_images_are_read_as_its_validator_reads_them(folder)

    for task, choice, message in (
        ("detect", {"rect": True}, "rect=True"),
        ("detect", {"augmentations": [albumentations.CenterCrop(9, 9, p=0.1)]}, "size"),
        ("segment", {"augmentations": [albumentations.OneOf([albumentations.Affine()])]}, "moves"),
    ):
        with pytest.raises(DataError, match=message):
            trainer_for(task)(overrides=overrides(folder, task, model="yolo11n.yaml", **choice))
    with pytest.raises(DataError, match="for detect, and the model is for pose"):
        YOLO("yolo11n-pose.yaml").train(trainer=trainer_for("detect"), **overrides(folder, "pose"))
    with pytest.raises(DataError, match="not for 'classify'"):
        trainer_for("classify")
    manifest = Path(overrides(folder, "pose")["data"])
    write(manifest, manifest.read_text().replace("flip_idx", "# flip_idx"))
    with pytest.warns(DataWarning, match="no image is flipped"):
        assert first("pose")["keypoints"].shape[1:] == (3, 3)
    write(folder / "detect/labels/000001.txt", "4 0.5 0.5 0.2 0.2")
    with pytest.raises(DataError, match=r"000001\.jpg has a class beyond"):
        first()


def check_that_masks_are_as_large_as_its_own(folder):
    still = dict.fromkeys(("mosaic", "scale", "translate", "fliplr"), 0.0)
    for ratio in (1, 4):
        trainer, ours = trainer_and_batches(folder, "segment", mask_ratio=ratio, **still)
        theirs = build_yolo_dataset(trainer.args, trainer.data["train"], 4, trainer.data)
        batch = next(iter(ours))
        other = torch.cat([theirs[theirs.im_files.index(f)]["masks"] for f in batch["im_file"]]) > 0
        masks = batch["masks"] > 0
        assert abs(masks.sum() / other.sum() - 1) < 0.06
        assert (masks & other).sum() > 0.9 * (masks | other).sum()


def check_that_no_object_is_lost_or_mirrored(folder):
    data = folder / "signs"
    cells = np.column_stack(np.divmod(np.arange(400), 20)) / 20 + 0.025
    for number in range(4):
        write(data / f"images/{number}.png", texture(96, 96, number))
        write(data / f"labels/{number}.txt", "".join(f"0 {x} {y} 0.04 0.04\n" for x, y in cells))
    manifest = write(data / "data.yaml", "train: images\nval: images\nnames: [go_left, go_right]")
    signs = partial(trainer_and_batches, folder, data=str(manifest))

    trainer, ours = signs(copy_paste=0.1)
    assert (trainer.args.fliplr, trainer.args.copy_paste_mode) == (0, "mixup")
    assert ours.loader.cfg.dataset.train.fliplr == 0
    assert len(next(iter(ours))["cls"]) > 300 * COUNT and not ours.loader.boxes_cut
    assert signs(fliplr=0.5)[1].loader.cfg.dataset.train.fliplr == 0.5
    with pytest.raises(DataError, match=r"'go_left' are dropped.*imgsz"):
        signs(imgsz=32)


def check_that_deep_images_are_read_as_its_validator_reads_them(folder):
    data = folder / "deep"
    manifest = write(data / "data.yaml", "train: images\nval: images\nnames: [pear]")
    write(data / "labels/a.txt", "0 0.5 0.5 0.5 0.5\n")
    grey = texture(96, 96)[..., 0].astype(np.uint16)
    write(data / "images/a.png", grey * 100)
    _, ours = trainer_and_batches(folder, data=str(manifest))
    assert ours.loader.cfg.dataset.value_range == "type"
    write(data / "images/a.png", grey + 8000)
    with pytest.raises(DataError, match=r"a\.png has values from 80.*Convert the images"):
        trainer_and_batches(folder, data=str(manifest))


def ddp(folder):
    """Its DDP is for GPUs alone, so the parts that name one are replaced."""
    dist.init_process_group("gloo")
    seen, rank = [], dist.get_rank()
    if rank == 0:
        overrides(folder, "segment")
    dist.barrier()
    wrapper = torch.nn.parallel.DistributedDataParallel
    start = wrapper.__init__
    wrapper.__init__ = lambda self, model, device_ids, **more: start(self, model, **more)

    class OnCpus(pickle.loads(pickle.dumps(trainer_for("segment")))):
        def _setup_ddp(self):
            self.accelerator = SimpleNamespace()

        def preprocess_batch(self, batch):
            seen.extend(batch["im_file"])
            return super().preprocess_batch(batch)

        def validate(self):
            return {}, 0.0

        def final_eval(self):
            pass

    trainer = OnCpus(overrides=overrides(folder, "segment", model="yolo11n-seg.yaml", epochs=2))
    trainer.world_size = 2
    trainer.train()
    both = [None, None]
    dist.all_gather_object(both, seen)
    first, second = (both[0][half] + both[1][half] for half in (slice(4), slice(4, None)))
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == COUNT
    assert trainer.tloss["seg_loss"] > 0


if __name__ == "__main__":
    {"training": training, "arguments": arguments, "ddp": ddp}[sys.argv[1]](Path(sys.argv[2]))
