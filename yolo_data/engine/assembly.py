"""Putting the stages together for a config and a device."""

from __future__ import annotations

import torch
from yacs.config import CfgNode

from yolo_data.engine.stages import Stages
from yolo_data.errors import warn
from yolo_data.index import Index
from yolo_data.lanes import CudaLane, HostLane, Lane
from yolo_data.pixels import HostDecoder
from yolo_data.plan import EpochShare, Recipe
from yolo_data.render import CpuRenderer, ImageFormat, Renderer, TritonRenderer


def assemble(
    index: Index,
    cfg: CfgNode,
    is_training: bool,
    share: EpochShare,
    seed: int,
    device: torch.device,
) -> Stages:
    recipe = Recipe.from_config(cfg, is_training)
    if is_training and not recipe.augmentation and (cfg.dataset.mosaic or cfg.dataset.color):
        warn("dataset.mosaic and dataset.color have no effect without dataset.train.data_aug.")
    if (cfg.dataset.train if is_training else cfg.dataset.test).cache_data:
        warn("cache_data has no effect: every image is decoded once an epoch.")
    image_format = ImageFormat.from_config(cfg, share.batch_size, device)
    decoder = HostDecoder(index, image_format.size, image_format.channels)
    lane, renderer = _lane_and_renderer(device, image_format)
    return Stages(index, recipe, share, seed, decoder, renderer, lane)


def _lane_and_renderer(device: torch.device, image_format: ImageFormat) -> tuple[Lane, Renderer]:
    if device.type == "cpu":
        return HostLane(), CpuRenderer(image_format)
    lane = CudaLane(device)
    return lane, TritonRenderer(image_format, lane)
