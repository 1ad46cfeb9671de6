"""The map-style `Dataset` in a DataLoader, which is also the drop-in for Graphcore's app."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

from harness.peer import ultralytics_dataset
from harness.tables import usable_cores
from torch.utils.data import DataLoader

from cases.bench import Bench, Comparison
from cases.files import KINDS
from yolo_data import Dataset, load_config


def in_data_loader(dataset, bench: Bench, collate=None):
    """Its workers fetch only a few batches ahead, and end when it is dropped."""
    options = {"num_workers": usable_cores(), "persistent_workers": True, "collate_fn": collate}
    dataset[0]  # This compiles, which each new worker would else do again.
    return bench.epochs(lambda: nullcontext(DataLoader(dataset, 4, **options)))


def compare(kind: str, mode: str, recipe: str, bench: Bench):
    copy = bench.dataset(kind, bench.options.files // 2)
    cfg = load_config(recipe)
    ours = Dataset(copy.folder, cfg, mode, verbose=False)
    peer = ultralytics_dataset(copy, mode, imgsz=cfg.model.image_size)
    return Comparison(
        f"`Dataset`, {mode} mode, {KINDS[kind].title}, `{recipe}`",
        in_data_loader(ours, bench),
        "Ultralytics",
        in_data_loader(peer, bench, peer.collate_fn),
        is_slow=mode == "train",
    )


CASES = {
    "dataset/train": partial(compare, "photos", "train", "training-640"),
    "dataset/train-1080p": partial(compare, "1080p", "train", "training-640"),
    "dataset/test": partial(compare, "photos", "test", "training-640"),
    "graphcore/train": partial(compare, "photos", "train", "training-yolov4p5"),
    "graphcore/test": partial(compare, "photos", "test", "inference-yolov4p5"),
}
