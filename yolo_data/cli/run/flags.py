"""The config that the options of `run` describe."""

from __future__ import annotations

import argparse
from typing import Any

from yolo_data.config import keys_set_by_user, load_config
from yolo_data.graphcore.flags import KEY_BY_FLAG, SETTING_BY_SWITCH
from yolo_data.support.arguments import checked_mode

_KEYS = (*KEY_BY_FLAG.values(), *(key for key, _ in SETTING_BY_SWITCH.values()))
THRESHOLD_KEY = "inference.class_conf_threshold"
_SCORING_THRESHOLD = 0.001  # Average precision needs the doubtful detections too.


def config_from(arguments: argparse.Namespace) -> Any:
    """Return the node of the file, then the KEY VALUE pairs, then the flags that were given."""
    given = {key: getattr(arguments, key) for key in _KEYS}
    given["model.mode"], given["system.num_workers"] = arguments.mode, arguments.num_workers
    flags = [word for pair in given.items() if pair[1] is not None for word in pair]
    overrides = [*arguments.overrides, *flags]
    cfg = load_config(arguments.config, overrides)
    checked_mode(cfg.model.mode, "test_inference")
    # The threshold in the shipped config suits plots, and is not the user's choice.
    is_scored = scores_weights(arguments, cfg)
    if is_scored and THRESHOLD_KEY not in keys_set_by_user(arguments.config, overrides):
        cfg.inference.class_conf_threshold = _SCORING_THRESHOLD
    return cfg


def scores_weights(arguments: argparse.Namespace, cfg: Any) -> bool:
    has_detections = cfg.model.mode in ("test", "val") and cfg.inference.nms
    return bool(has_detections) and arguments.weights is not None


def asks_for_cpu(arguments: argparse.Namespace) -> bool:
    """`--cpu` rules out a GPU too, which `model.ipu: false` does not."""
    return getattr(arguments, "model.ipu") is not None
