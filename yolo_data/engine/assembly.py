"""Putting the stages together for a config and a device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.config import Settings
from yolo_data.config.idle_keys import check_training_keys
from yolo_data.devices.backends import backend_for
from yolo_data.engine.builder import BatchBuilder
from yolo_data.engine.choices import choose_gpu_decoder, choose_renderer
from yolo_data.engine.hook import Hook
from yolo_data.engine.stages import Stages
from yolo_data.index import Index
from yolo_data.order.share import EpochShare
from yolo_data.pixels import HostDecoder
from yolo_data.pixels.caches import open_caches
from yolo_data.pixels.files import FileReader
from yolo_data.plan import Planner, Recipe
from yolo_data.plan.lost_objects import warn_of_lost_objects


def assemble(
    index: Index,
    settings: Settings,
    is_training: bool,
    share: EpochShare,
    seed: int,
    device: torch.device,
    threads: int,
    image_weights: Any = None,
    augment: Hook | None = None,
    is_for_clients: bool = False,
) -> Stages:
    recipe = replace(Recipe.from_settings(settings, is_training), has_hook=augment is not None)
    if is_training:
        check_training_keys(settings)
    warn_of_lost_objects(index, recipe)
    planner = Planner.of(index, recipe, seed, image_weights)
    is_accelerated = device.type != "cpu"
    spec = BatchSpec.from_settings(settings, is_training, share.batch_size, is_accelerated, index)
    spec = spec.unfinished if is_for_clients else spec  # They make any floats.
    backend = backend_for(device)
    renderer, render_fallback, render_trial = choose_renderer(backend, spec, recipe)
    pool_backend = renderer.source_backend
    decoder = HostDecoder.for_mode(index, settings, is_training)
    gpu_decoder, decode_fallback, decode_trial = choose_gpu_decoder(
        decoder, pool_backend, threads, settings.dataset
    )
    return Stages(
        index=index,
        planner=planner,
        share=share,
        reader=FileReader(index),
        decoder=decoder,
        gpu_decoder=gpu_decoder,
        caches=open_caches(
            settings.dataset,
            is_training,
            decoder,
            pool_backend,
            share.world_size,
            decodes_on_gpu=gpu_decoder is not None,
        ),
        builder=BatchBuilder(decoder, recipe, renderer, backend, augment),
        pool_backend=pool_backend,
        allocate_pool=pool_backend.allocate,
        render_fallback=render_fallback,
        decode_fallback=decode_fallback,
        trials=(*render_trial, *decode_trial),
        storage_timeout=settings.dataset.storage_timeout,
    )


def with_share_and_seed(stages: Stages, share: EpochShare, seed: int) -> Stages:
    """Return stages for another share and seed, with the same index, decoders and caches."""
    builder = stages.builder.with_batch_size(share.batch_size)
    planner = replace(stages.planner, seed=seed)
    return replace(stages, planner=planner, share=share, builder=builder)
