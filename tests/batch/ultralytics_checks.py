"""Run by test_adapters.py in a process of its own, since Ultralytics patches Pillow and OpenCV."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ultralytics.cfg import get_cfg
from ultralytics.engine.results import Results
from ultralytics.nn import tasks
from ultralytics.utils.ops import scale_boxes, xywh2xyxy, xywhr2xyxyxyxy

from tests.helpers import config, one_epoch, texture, write
from tests.plan.painted import painted_records, task_config, write_coco
from tests.training import example
from yolo_data import Loader
from yolo_data.detect import Evaluator


def check_that_boxes_map_back_to_the_original_images(data):
    cfg = config(keys={"model.image_width": 96})
    with Loader(data, cfg, mode="test", batch_size=8, device="cpu") as loader:
        (batch,) = (batch.to_ultralytics(loader.index) for batch in loader)
    assert batch["im_file"] == sorted(map(str, data.glob("images/*")))
    for sample, (height, width) in enumerate(batch["ori_shape"]):
        boxes = xywh2xyxy(batch["bboxes"][batch["batch_idx"] == sample]) * torch.tensor(
            [96, 64] * 2
        )
        truth = xywh2xyxy(loader.index.boxes(sample)[:, 1:]) * np.array([width, height] * 2)
        mapped = scale_boxes((64, 96), boxes, (height, width), batch["ratio_pad"][sample])
        np.testing.assert_allclose(mapped, truth, atol=1e-3)


def check_the_example_trainer(script, data, folder):
    seen = []

    class Trainer(script.Trainer):
        def preprocess_batch(self, batch):
            seen.append(batch["img"])
            return super().preprocess_batch(batch)

        def final_eval(self):
            pass

        def resume_training(self, checkpoint):
            self.start_epoch = 1

    recipe = {"mixup": 0.5, "close_mosaic": 1, "degrees": 10.0}
    overrides = {
        "model": "yolov8n.yaml",
        "data": str(write(folder / "d.yaml", f"train: {data}/images\nval: {data}/images\nnc: 6")),
        "project": str(folder),
        "device": "cpu",
        "imgsz": 64,
        "batch": 4,
        "epochs": 3,
        "seed": 2,
        "hsv_s": 0.2,
        **dict.fromkeys(("amp", "plots", "val"), False),
        **recipe,
    }
    trainer = Trainer(overrides=overrides)
    trainer.train()
    assert trainer.loss.isfinite() and trainer.loss > 0

    cfg = config(keys={"training.epochs": 3}, hsv_s_gain=0.2, **recipe)
    with Loader(data, cfg, device="cpu", seed=2) as loader:
        expected = [batch.images for _ in range(3) for batch in loader][len(loader) :]
    assert torch.equal(torch.cat(seen), torch.cat(expected))

    trainer.data["nc"] = 5
    with pytest.raises(ValueError, match=r"0005\.png has a class beyond"):
        trainer.get_dataloader(trainer.data["train"])


def check_that_its_losses_take_every_task(folder):
    data = write_coco(folder / "shapes", painted_records(4), ["train"])
    cases = [
        ("seg", "segment", {}),
        ("seg", "segment", {"dataset.mask_layout": "planes"}),
        ("pose", "pose", {}),
        ("obb", "obb", {}),
    ]
    losses = []
    for suffix, task, keys in cases:
        torch.manual_seed(0)
        cfg = task_config(task, 64, {"dataset.mask_ratio": 4, **keys}, degrees=90)
        ours = one_epoch(data, cfg)
        batch, more = ours.to_ultralytics(), {"data_kpt_shape": (3, 3)} if task == "pose" else {}
        kind = {"seg": tasks.SegmentationModel, "pose": tasks.PoseModel, "obb": tasks.OBBModel}[
            suffix
        ]
        model = kind(f"yolo11n-{suffix}.yaml", nc=8, verbose=False, **more)
        model.args = get_cfg(overrides={"overlap_mask": not keys})
        losses.append(model.loss({**batch, "img": batch["img"] / 255})[0])
        assert losses[-1].isfinite().all() and losses[-1][1] > 0
    torch.testing.assert_close(losses[0], losses[1])
    corners = xywhr2xyxyxyxy(batch["bboxes"] * torch.tensor([64, 64, 64, 64, 1]))
    gaps = torch.cdist(corners, ours.oriented_corners()[ours.mask()]).amin(-1)
    assert gaps.max() < 0.01


def check_that_oriented_results_are_scored(folder):
    picture = texture(256, 256)
    write(folder / "oriented/images/a.png", picture)
    write(folder / "oriented/labels/a.txt", "0 0.25 0.125 0.875 0.75 0.75 0.875 0.125 0.25\n")
    data, cfg = folder / "oriented", config(256, {"dataset.task": "obb"})
    evaluator = Evaluator(data, cfg)
    with Loader(data, cfg, mode="test", batch_size=1, device="cpu") as loader:
        batch = next(iter(loader))
    for angle, expected in ((torch.pi / 4, 1), (-torch.pi / 4, 0)):
        rows = torch.tensor([[128, 128, 226.3, 45.3, angle, 1, 0]])
        evaluator.add(batch, [Results(picture, "a", {0: "0"}, obb=rows)])
        assert round(evaluator.coco_scores().map, 6) == expected


if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    check_that_boxes_map_back_to_the_original_images(data)
    check_that_its_losses_take_every_task(folder)
    for name in ("train_ultralytics", "../tests/release/0.2.0/train_ultralytics"):
        check_the_example_trainer(example(name), data, folder)  # Users have copies of the second.
    check_that_oriented_results_are_scored(folder)
