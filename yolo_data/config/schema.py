"""Every config key, with its default and the values that it may take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

DEFAULT_BLOCK_SIZE = 512
DEFAULTS: dict[str, Any] = {
    "system": {"num_ipus": 1, "num_workers": 20},
    "model": {
        "input_channels": 3,
        "activation": "relu",
        "normalization": "group",
        "n_classes": 80,
        "class_name_path": "configs/class_name.yaml",
        "image_size": 896,
        "image_width": 0,
        "image_height": 0,
        "strides": [8, 16, 32],
        "precision": "half",
        "micro_batch_size": 1,
        "mode": "test",
        "ipu": True,
        "uint_io": True,
        "auto_anchors": False,
        "anchor_threshold": 4.0,
        "pipeline_splits": [],
        "recomputation_ckpts": [],
        "sharded": False,
        "max_nlabels_p3": 1800,
        "max_nlabels_p4": 1800,
        "max_nlabels_p5": 1800,
        "anchors": {
            "p3width": [13, 31, 24, 61],
            "p3height": [17, 25, 51, 45],
            "p4width": [48, 119, 97, 217],
            "p4height": [102, 96, 189, 184],
            "p5width": [171, 324, 616, 800],
            "p5height": [384, 451, 618, 800],
        },
    },
    "ipuopts": {
        "device_iterations": 1,
        "gradient_accumulation": 1,
        "available_memory_proportion": None,
    },
    "inference": {
        "nms": True,
        "obj_threshold": 0.4,
        "class_conf_threshold": 0.6,
        "iou_threshold": 0.65,
        "nms_max_detections": 300,
        "pre_nms_topk_k": 2000,
        "plot_output": False,
        "plot_step": 250,
        "plot_dir": "plots",
        "plot_threshold": 0.3,
    },
    "training": {
        "initial_lr": 0.01,
        "momentum": 0.937,
        "weight_decay": 0.0005,
        "loss_scaling": 4096.0,
        "auto_loss_scaling": False,
        "stochastic_rounding": False,
        "epochs": 300,
        "logging_interval": 200,
        "exec_cache_path": "./exec_cache",
        "checkpoint_interval": 10,
        "box_gain": 0.05,
        "class_gain": 0.5,
        "object_gain": 1.0,
        "fl_gamma": 0.0,
        "ciou_ratio": 1.0,
        "weight_avg_decay": 0.9999,
    },
    "dataset": {
        "name": "coco",
        "max_bbox_per_scale": 90,
        "mosaic": False,
        "color": False,
        "format": "auto",
        "strict": False,
        "trust_cache": False,
        "cache_budget_gb": 0.0,
        "gpu_decode": True,
        "train": {
            "cache_data": False,
            "file": "train2017.txt",
            "cache_path": "",
            "data_aug": False,
            "cutout_obscured_pct": 0.6,
            "cutout_scaled_treshold": 0.3,  # Graphcore's spelling, so that its files load.
            "hsv_h_gain": 0.5,
            "hsv_s_gain": 0.5,
            "hsv_v_gain": 0.5,
            "degrees": 0.0,
            "translate": 0.5,
            "scale": 0.5,
            "shear": 0.0,
            "perspective": 0.0,
            "flipud": 0.0,
            "fliplr": 0.5,
            "mosaic_jitter": 0.0,
            "min_box_side": 2.0,
            "max_box_aspect": 20.0,
            "min_box_visible": 0.2,
            "mosaic_probability": 1.0,
            "close_mosaic": 0,
            "mixup": 0.0,
            "cutout": 0.0,
            "cutout_scales": [0.5] + [0.25] * 2 + [0.125] * 4 + [0.0625] * 8 + [0.03125] * 16,
            "balance_classes": False,
            "block_size": DEFAULT_BLOCK_SIZE,
        },
        "test": {
            "cache_data": False,
            "file": "val2017.txt",
            "annotation": "instances_val2017.json",
            "image": "",
            "cache_path": "",
            "data_aug": False,
        },
    },
    "eval": {"metrics": True, "verbose": False},
    "multimodal": {
        "pipeline": "",
        "features": "",
        "tokenizer": "google-bert/bert-base-uncased",
        "token_mask_prob": 0.1,
        "region_mask_prob": 0.15,
        "max_tokens": 256,
        "max_regions": 37,
        "max_masked": 40,
        "max_captions": 5,
        "overflow": "error",
    },
}


@dataclass(frozen=True)
class Range:
    holds: Callable[[Any], bool]
    wording: str  # Completes "must be ...".


def _between(low: float, high: float) -> Range:
    return Range(lambda value: low <= value <= high, f"from {low} to {high}")


def _below(limit: float) -> Range:
    return Range(lambda value: 0 <= value < limit, f"at least 0 and below {limit}")


def _at_least(low: float) -> Range:
    return Range(lambda value: value >= low, f"at least {low}")


def _one_of(*choices: Any) -> Range:
    return Range(lambda value: value in choices, "one of " + ", ".join(map(str, choices)))


_FRACTION = _between(0, 1)
_CACHE_KINDS = _one_of(False, True, "ram", "disk", "device")

RANGES: dict[str, Range] = {
    "system.num_ipus": _at_least(1),
    "system.num_workers": _at_least(0),
    "model.input_channels": _one_of(1, 3),
    "model.image_size": _at_least(1),
    "model.image_width": _at_least(0),
    "model.image_height": _at_least(0),
    "model.precision": _one_of("half", "mixed", "single"),
    "model.micro_batch_size": _at_least(1),
    "ipuopts.device_iterations": _at_least(1),
    "ipuopts.gradient_accumulation": _at_least(1),
    "inference.obj_threshold": _FRACTION,
    "inference.class_conf_threshold": _FRACTION,
    "inference.iou_threshold": _FRACTION,
    "dataset.max_bbox_per_scale": _at_least(1),
    "dataset.format": _one_of("auto", "yolo", "coco", "voc"),
    "dataset.cache_budget_gb": _at_least(0),
    "dataset.train.cache_data": _CACHE_KINDS,
    "dataset.train.hsv_h_gain": _FRACTION,
    "dataset.train.hsv_s_gain": _FRACTION,
    "dataset.train.hsv_v_gain": _FRACTION,
    "dataset.train.degrees": _between(0, 360),
    "dataset.train.translate": _FRACTION,
    # A scale of 1 or a shear of 45 degrees can flatten the picture to a point or a line.
    "dataset.train.scale": _below(1),
    "dataset.train.shear": _below(45),
    "dataset.train.perspective": _between(0, 0.01),
    "dataset.train.flipud": _FRACTION,
    "dataset.train.fliplr": _FRACTION,
    "dataset.train.mosaic_jitter": _FRACTION,
    "dataset.train.min_box_side": _at_least(0),
    "dataset.train.max_box_aspect": Range(lambda value: value > 1, "above 1"),
    "dataset.train.min_box_visible": _below(1),
    "dataset.train.mosaic_probability": _FRACTION,
    "dataset.train.close_mosaic": _at_least(0),
    "dataset.train.mixup": _FRACTION,
    "dataset.train.cutout": _FRACTION,
    "dataset.train.cutout_scales": Range(
        lambda scales: len(scales) > 0 and all(0 < scale <= 1 for scale in scales),
        "one or more numbers above 0 and at most 1",
    ),
    "dataset.train.block_size": _at_least(4),  # The images of one mosaic.
    "dataset.test.cache_data": _CACHE_KINDS,
    "multimodal.token_mask_prob": _FRACTION,
    "multimodal.region_mask_prob": _FRACTION,
    "multimodal.max_tokens": _at_least(2),
    "multimodal.max_regions": _at_least(1),
    "multimodal.max_masked": _at_least(1),
    "multimodal.max_captions": _at_least(1),
    "multimodal.overflow": _one_of("error", "truncate"),
}
