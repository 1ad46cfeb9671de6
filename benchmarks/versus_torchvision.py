"""Compare `training-detr.yaml` with the same recipe in torchvision v2, in speed and samples."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from distributions import PIXEL_STRIDE, print_comparison, sample_figures
from harness import contenders
from harness.contenders import UNCACHED, Trial, fastest, print_pair, run_in_turns
from harness.inputs import copied_dataset
from harness.options import Parser
from harness.tables import usable_cores
from harness.torchvision_detr import data_loader

from yolo_data import Batch, Loader, open_index


def compare_speed(options):
    copy = copied_dataset(options.data, options.scratch / "data", options.files)
    contender = partial(contenders.ours, recipe="training-detr")
    ours = Trial(contender, copy, UNCACHED, device=options.device, seconds=options.seconds)
    cores = usable_cores()
    worker_counts = [cores, cores + 1] if cores < 4 else [cores * 3 // 4, cores]
    candidates = [
        ours._replace(contender=contenders.torchvision, settings={"uses_pil": pil}, workers=workers)
        for workers in worker_counts
        for pil in (True, False)
    ]
    peer = candidates[0] if options.tiny else fastest(candidates)
    images = "PIL" if peer.settings["uses_pil"] else "tensors"
    trials = {"yolo_data": ours, f"torchvision on {images}, {peer.workers} workers": peer}
    print_pair(run_in_turns(trials, options.trials))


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


def compare_samples(options):
    count = len(open_index(options.data))
    folder = copied_dataset(options.data, options.scratch / "samples", count).folder
    torch.manual_seed(0)
    loaders = {
        "torchvision": data_loader(folder, False, 16, usable_cores()),
        "yolo_data": Loader(folder, "training-detr", device="cpu", transform=Batch.to_torchvision),
    }
    epochs = range(options.epochs)
    print_comparison(
        {name: [epoch_figures(loader) for _ in epochs] for name, loader in loaders.items()}
    )


def main():
    parts = {"speed": compare_speed, "samples": compare_samples}
    parser = Parser(__doc__, parts, device="cpu", files=1024, trials=5, seconds=3.0)
    parser.option("epochs", 40, "how many to draw for the samples", tiny=2)
    with parser.running("torchvision") as options:
        for name in options.only:
            parts[name](options)
            print()


if __name__ == "__main__":
    main()
