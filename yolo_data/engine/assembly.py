"""Putting the stages together for a config and a device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from yacs.config import CfgNode

from yolo_data.engine.stages import Stages
from yolo_data.errors import warn
from yolo_data.index import Index
from yolo_data.lanes import CudaLane, HostLane, Lane
from yolo_data.pixels import GpuDecoder, HostDecoder
from yolo_data.pixels.caches import open_caches
from yolo_data.plan import EpochShare, Planner, Recipe, Samples, labels_for
from yolo_data.plan.recipe import warn_of_idle_keys
from yolo_data.plan.weights import sampling_weights
from yolo_data.render import CpuRenderer, ImageFormat, Renderer, TritonRenderer


def assemble(
    index: Index,
    cfg: CfgNode,
    is_training: bool,
    share: EpochShare,
    seed: int,
    device: torch.device,
    image_weights: Any = None,
) -> Stages:
    recipe = Recipe.from_config(cfg, is_training)
    if is_training:
        warn_of_idle_keys(cfg)
    planner = Planner(index.image_wh, recipe, seed, sampling_weights(index, recipe, image_weights))
    labels_for(Samples.fillers(1, recipe), index, recipe)  # Compile now, and not later on a thread.
    image_format = ImageFormat.from_config(cfg, share.batch_size, device)
    lane, renderer = _lane_and_renderer(device, image_format)
    decoder = HostDecoder(index, recipe.size, image_format.channels)
    wants_gpu_decoder = cfg.dataset.gpu_decode and _decodes_on(device)
    gpu_decoder = _gpu_decoder(decoder, lane) if wants_gpu_decoder else None
    caches = open_caches(cfg.dataset, is_training, decoder, lane)
    return Stages(index, planner, share, decoder, gpu_decoder, caches, renderer, lane)


def sibling(stages: Stages, cfg: CfgNode, share: EpochShare, seed: int) -> Stages:
    """Return stages for another share and seed, with the same index, decoders and caches."""
    device = stages.lane.device
    _, renderer = _lane_and_renderer(device, ImageFormat.from_config(cfg, share.batch_size, device))
    planner = replace(stages.planner, seed=seed)
    return replace(stages, planner=planner, share=share, renderer=renderer)


def _lane_and_renderer(device: torch.device, image_format: ImageFormat) -> tuple[Lane, Renderer]:
    if device.type == "cpu":
        return HostLane(), CpuRenderer(image_format)
    lane = CudaLane(device)
    return lane, TritonRenderer(image_format, lane)


def _decodes_on(device: torch.device) -> bool:
    return device.type == "cuda"


def _gpu_decoder(host: HostDecoder, lane: Lane) -> GpuDecoder | None:
    try:
        return GpuDecoder(host, lane)
    except ImportError:  # The `gpu` extra is not installed.
        return None
    except RuntimeError as error:  # Such as a driver that is older than the library needs.
        warn(f"nvImageCodec did not start, so images are decoded on the host: {error}")
        return None
