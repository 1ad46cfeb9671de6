"""Compare `training-detr.yaml` with the same recipe in torchvision v2, in speed and samples."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import copied_dataset, hardware, run_trial
from distributions import PIXEL_STRIDE, print_comparison, sample_figures
from torchvision_detr import data_loader
from versus_ultralytics import print_table

from yolo_data import Batch, Loader, open_index


def fastest_peer(trial, scratch):
    cores, rates = len(os.sched_getaffinity(0)), []
    for workers in sorted({cores, cores + 1} if cores < 4 else {cores * 3 // 4, cores}):
        for uses_pil in (True, False):
            peer = {**trial, "contender": "torchvision", "workers": workers, "uses_pil": uses_pil}
            rates.append((run_trial(peer, scratch)["images_per_second"], peer))
            print(f"{name_of(peer)}: {rates[-1][0]:.0f} images/s", file=sys.stderr)
    return max(rates, key=lambda pair: pair[0])[1]


def name_of(peer):
    return f"torchvision on {'PIL' if peer['uses_pil'] else 'tensors'}, {peer['workers']} workers"


def compare_speed(arguments, scratch):
    file_count = arguments.files or (1024 if arguments.device == "cpu" else 12800)
    dataset = copied_dataset(arguments.data, scratch / "data", file_count)
    ours = {**vars(arguments), **dataset, "contender": "yolo_data", "workers": None, "epochs": 1}
    ours.update(recipe="training-detr", mode="train", cache="false", batch_size=16, seconds=3)
    run_trial({**ours, "epochs": 0}, scratch)
    peer = fastest_peer(ours, scratch)
    contenders = {"yolo_data": ours, name_of(peer): peer}
    rounds = [[run_trial(t, scratch) for t in contenders.values()] for _ in range(arguments.trials)]
    print_table(dict(zip(contenders, zip(*rounds))))


def epoch_figures(batches):
    counts, boxes, pixels = [], [], []
    for images, targets in batches:
        for image, target in zip(images, targets):
            near, far = np.hsplit(target["boxes"].numpy(), 2)
            counts.append(len(near))
            boxes.append(np.hstack([(near + far) / 2, far - near]))
            pixels.append(255 * image[:, ::PIXEL_STRIDE, ::PIXEL_STRIDE].flatten(1).T.numpy())
    pixels = np.ascontiguousarray(pixels)
    figures = sample_figures(np.array(counts), np.concatenate(boxes), pixels)
    return {**figures, "Black pixels, %": 100 * np.mean(pixels.max(axis=2) == 0)}


def compare_samples(arguments, scratch):
    count = len(open_index(arguments.data))
    folder = copied_dataset(arguments.data, scratch / "data", count)["data"]
    os.environ["YOLO_DATA_CACHE"] = str(scratch / "cache")
    torch.manual_seed(0)
    loaders = {
        "torchvision": data_loader(folder, False, 16, len(os.sched_getaffinity(0))),
        "yolo_data": Loader(folder, "training-detr", device="cpu", transform=Batch.to_torchvision),
    }
    epochs = range(arguments.distributions)
    print_comparison({name: [epoch_figures(own) for _ in epochs] for name, own in loaders.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="a dataset of real photographs, which is copied and left unchanged")
    add("--device", default="cpu")
    add("--files", type=int, help="default: 1,024 on a CPU and 12,800 on a GPU")
    add("--trials", type=int, default=5)
    add("--distributions", type=int, metavar="EPOCHS", help="compare the samples, not the speed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (compare_samples if arguments.distributions else compare_speed)(arguments, Path(folder))
    print(f"\n{hardware(arguments.device, 'torchvision')}")


if __name__ == "__main__":
    main()
