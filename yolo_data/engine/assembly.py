"""Putting the stages together for a config and a device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from yolo_data.config import (
    Settings,
)
from yolo_data.devices.lanes import lane_for
from yolo_data.engine.choices import choose_gpu_decoder, choose_renderer
from yolo_data.engine.stages import Stages
from yolo_data.index import Index
from yolo_data.order.share import EpochShare
from yolo_data.pixels import HostDecoder
from yolo_data.pixels.caches import open_caches
from yolo_data.pixels.files import FileReader
from yolo_data.plan import Planner, Recipe, Samples, labels_for
from yolo_data.plan.recipe import warn_of_idle_keys
from yolo_data.plan.weights import sampling_weights
from yolo_data.render import ImageFormat


def assemble(
    index: Index,
    settings: Settings,
    is_training: bool,
    share: EpochShare,
    seed: int,
    device: torch.device,
    threads: int,
    image_weights: Any = None,
) -> Stages:
    recipe = Recipe.from_settings(settings, is_training)
    if is_training:
        warn_of_idle_keys(settings)
    planner = Planner(index.image_wh, recipe, seed, sampling_weights(index, recipe, image_weights))
    labels_for(Samples.fillers(1, recipe), index, recipe)  # Compile now, and not later on a thread.
    lane, image_format = (
        lane_for(device),
        ImageFormat.from_settings(settings, share.batch_size, device),
    )
    renderer, render_obstacle = choose_renderer(lane, image_format, recipe)
    pool_lane = renderer.source_lane
    decoder = HostDecoder(index, recipe.size, image_format.channels)
    gpu_decoder, decode_obstacle = choose_gpu_decoder(decoder, pool_lane, threads, settings.dataset)
    return Stages(
        index=index,
        planner=planner,
        share=share,
        reader=FileReader(index),
        decoder=decoder,
        gpu_decoder=gpu_decoder,
        caches=open_caches(settings.dataset, is_training, decoder, pool_lane),
        renderer=renderer,
        lane=lane,
        pool_lane=pool_lane,
        render_obstacle=render_obstacle,
        decode_obstacle=decode_obstacle,
    )


def sibling(stages: Stages, share: EpochShare, seed: int) -> Stages:
    """Return stages for another share and seed, with the same index, decoders and caches."""
    renderer = stages.renderer.with_batch_size(share.batch_size)
    planner = replace(stages.planner, seed=seed)
    return replace(stages, planner=planner, share=share, renderer=renderer)
