"""The Loader that a command's options describe, and what commands report of it."""

from __future__ import annotations

import argparse
import platform
from typing import Any

import torch

from yolo_data.config import Settings
from yolo_data.ipu import IpuLoader
from yolo_data.loader import Loader
from yolo_data.reading import Data


def without_default_cache(arguments: argparse.Namespace, settings: Settings) -> Settings:
    """Turn `dataset.train.cache_data: auto` off, unless the command line sets that key.

    A single pass gains nothing from a cache, and a rate that is timed should include the decoding.
    """
    key = "dataset.train.cache_data"
    if settings.dataset.train.cache_data == "auto" and key not in arguments.overrides:
        return settings.changed({key: False})
    return settings


def loader_from(
    arguments: argparse.Namespace,
    settings: Settings,
    data: Data,
    device: torch.device | None = None,
) -> Loader:
    return whole_split_loader(
        data,
        without_default_cache(arguments, settings),
        batch_size=arguments.batch_size,
        device=device or arguments.device,
        num_workers=arguments.num_workers,
        seed=arguments.seed,
    )


def whole_split_loader(data: Data, settings: Settings, **options: Any) -> Loader:
    """Return a Loader in the config's mode, which no launcher's variables make one rank of many."""
    return Loader(data, settings, mode=settings.model.mode, rank=0, world_size=1, **options)


def images_in_epoch(loader: Loader | IpuLoader, settings: Settings) -> int:
    """Count an epoch's real images. Only train mode fills its last batch with real ones."""
    return len(loader) * loader.batch_size if settings.model.mode == "train" else len(loader.index)


def device_name(device: torch.device) -> str:
    is_gpu = device.type == "cuda"
    return f"{device} ({torch.cuda.get_device_name(device) if is_gpu else platform.machine()})"
