"""The config that the options of `run` describe."""

from __future__ import annotations

import argparse
from typing import Any

from yolo_data.config import load_config
from yolo_data.graphcore.flags import KEY_BY_FLAG, SETTING_BY_SWITCH
from yolo_data.support.arguments import checked_mode

_KEYS = (*KEY_BY_FLAG.values(), *(key for key, _ in SETTING_BY_SWITCH.values()))


def config_from(arguments: argparse.Namespace) -> Any:
    """Return the node of the file, then the KEY VALUE pairs, then the flags that were given."""
    given = {key: getattr(arguments, key) for key in _KEYS}
    given["model.mode"], given["system.num_workers"] = arguments.mode, arguments.num_workers
    flags = [word for pair in given.items() if pair[1] is not None for word in pair]
    cfg = load_config(arguments.config, [*arguments.overrides, *flags])
    checked_mode(cfg.model.mode, "test_inference")
    return cfg


def asks_for_cpu(arguments: argparse.Namespace) -> bool:
    """`--cpu` rules out a GPU too, which `model.ipu: false` does not."""
    return getattr(arguments, "model.ipu") is not None
