"""The flags of Graphcore's `run.py`. Most are another way to write a config key."""

from __future__ import annotations

import argparse

from yacs.config import CfgNode

from yolo_data.cli import options
from yolo_data.config.loading import load_config
from yolo_data.errors import DataError

_MODES = ("train", "test", "test_inference")
_KEY_BY_FLAG = {
    "--num-ipus": "system.num_ipus",
    "--input-channels": "model.input_channels",
    "--image-size": "model.image_size",
    "--micro-batch-size": "model.micro_batch_size",
    "--num-classes": "model.n_classes",
    "--activation": "model.activation",
    "--normalization": "model.normalization",
    "--class-name-path": "model.class_name_path",
    "--precision": "model.precision",
    "--device-iterations": "ipuopts.device_iterations",
    "--gradient-accumulation": "ipuopts.gradient_accumulation",
    "--class-conf-threshold": "inference.class_conf_threshold",
    "--obj-threshold": "inference.obj_threshold",
    "--iou-threshold": "inference.iou_threshold",
    "--pre-nms-topk-k": "inference.pre_nms_topk_k",
    "--nms-max-detections": "inference.nms_max_detections",
    "--plot-step": "inference.plot_step",
    "--plot-dir": "inference.plot_dir",
    "--plot-threshold": "inference.plot_threshold",
    "--dataset-name": "dataset.name",
    "--train-file": "dataset.train.file",
    "--test-file": "dataset.test.file",
    "--max-bbox-per-scale": "dataset.max_bbox_per_scale",
    "--exec-cache": "training.exec_cache_path",
    "--epochs": "training.epochs",
    "--checkpoint-interval": "training.checkpoint_interval",
    "--logging-interval": "training.logging_interval",
    "--initial-lr": "training.initial_lr",
    "--momentum-lr": "training.momentum",
    "--weight-avg-decay": "training.weight_avg_decay",
}
_SETTING_BY_SWITCH = {
    "--cpu": ("model.ipu", "false"),
    "--sharded": ("model.sharded", "true"),
    "--plot-output": ("inference.plot_output", "true"),
    "--no-eval": ("eval.metrics", "false"),
    "--verbose": ("eval.verbose", "true"),
    "--auto-loss-scaling": ("training.auto_loss_scaling", "true"),
}
_KEYS = (*_KEY_BY_FLAG.values(), *(key for key, _ in _SETTING_BY_SWITCH.values()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices = "cpu, cuda, cuda:N, mps or ipu"
    options.add_loader_options(parser, "configs/inference-yolov4p5.yaml", _MODES, devices)
    add = parser.add_argument
    add("--weights", metavar="FILE", help="a YOLOv4-P5 checkpoint; default: random weights")
    add("--results", metavar="FILE", help="default: detections.json in inference.plot_dir")
    add("--benchmark", action="store_true", help="stop after 101 batches, and skip pycocotools")
    add("--compile-only", action="store_true", help="stop once the model and loader are built")
    add("--profile-dir", metavar="FOLDER", help="where PopTorch writes its profile")
    add("--show-config", action="store_true", help="print the merged config")
    add("--print-summary", action="store_true", help="print the model's layers")
    add("--wandb", action="store_true", help="send the config and figures to Weights & Biases")
    add = parser.add_argument_group("config keys", "Each of these sets the key shown.").add_argument
    for flag, key in _KEY_BY_FLAG.items():
        add(flag, dest=key, metavar="VALUE", help=key)
    for flag, (key, value) in _SETTING_BY_SWITCH.items():
        add(flag, dest=key, action="store_const", const=value, help=f"{key} {value}")


def config_from(arguments: argparse.Namespace) -> CfgNode:
    """Merge the file, then the KEY VALUE pairs, then only the flags that were given."""
    given = {key: getattr(arguments, key) for key in _KEYS}
    given["model.mode"], given["system.num_workers"] = arguments.mode, arguments.num_workers
    flags = [word for pair in given.items() if pair[1] is not None for word in pair]
    cfg = load_config(arguments.config, [*arguments.overrides, *flags])
    if cfg.model.mode not in _MODES:
        raise DataError(
            f"model.mode must be train, test or test_inference, not {cfg.model.mode!r}."
        )
    return cfg


def asks_for_cpu(arguments: argparse.Namespace) -> bool:
    """`--cpu` rules out a GPU too, which `model.ipu: false` does not."""
    return getattr(arguments, "model.ipu") is not None
