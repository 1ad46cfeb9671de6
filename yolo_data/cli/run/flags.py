"""The options of `run`, and the config that they describe."""

from __future__ import annotations

import argparse
from typing import Any

from yolo_data.cli import options
from yolo_data.config import load_config
from yolo_data.graphcore.flags import KEY_BY_FLAG, SETTING_BY_SWITCH
from yolo_data.support.arguments import checked_mode

_MODES = ("train", "test", "val", "test_inference")
_KEYS = (*KEY_BY_FLAG.values(), *(key for key, _ in SETTING_BY_SWITCH.values()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices = "cpu, cuda, cuda:N, mps or ipu"
    options.add_loader_options(parser, "configs/inference-yolov4p5.yaml", _MODES, devices)
    add = parser.add_argument
    add("--weights", metavar="FILE", help="a YOLOv4-P5 checkpoint (default: random weights)")
    add(
        "--results",
        metavar="FILE",
        help="where the detections go (default: detections.json in inference.plot_dir)",
    )
    add("--benchmark", action="store_true", help="stop after 101 batches, and skip pycocotools")
    add("--compile-only", action="store_true", help="stop once the model and loader are built")
    add("--profile-dir", metavar="FOLDER", help="where PopTorch writes its profile")
    add("--show-config", action="store_true", help="print the merged config")
    add("--print-summary", action="store_true", help="print the model's layers")
    add("--wandb", action="store_true", help="send the config and figures to Weights & Biases")
    add = parser.add_argument_group("config keys", "Each of these sets the key shown.").add_argument
    for flag, key in KEY_BY_FLAG.items():
        add(flag, dest=key, metavar="VALUE", help=key)
    for flag, (key, value) in SETTING_BY_SWITCH.items():
        add(flag, dest=key, action="store_const", const=value, help=f"{key} {value}")


def config_from(arguments: argparse.Namespace) -> Any:
    """Return the node of the file, then the KEY VALUE pairs, then the flags that were given."""
    given = {key: getattr(arguments, key) for key in _KEYS}
    given["model.mode"], given["system.num_workers"] = arguments.mode, arguments.num_workers
    flags = [word for pair in given.items() if pair[1] is not None for word in pair]
    cfg = load_config(arguments.config, [*arguments.overrides, *flags])
    cfg.model.mode = checked_mode(cfg.model.mode, "test_inference")
    return cfg


def asks_for_cpu(arguments: argparse.Namespace) -> bool:
    """`--cpu` rules out a GPU too, which `model.ipu: false` does not."""
    return getattr(arguments, "model.ipu") is not None
