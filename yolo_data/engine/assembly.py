"""Putting the stages together, with the fastest renderer and decoder that work on a device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Sequence

import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.config import DatasetSettings, Settings
from yolo_data.config.settings import check_training_keys
from yolo_data.devices.backends import Backend, backend_for
from yolo_data.devices.choice import Fallback, codec_remedy, gist_of, why_no_kernel
from yolo_data.devices.memory import OutOfMemoryError, allocating
from yolo_data.devices.trials import Agreement, worst_failure
from yolo_data.engine.builder import BatchBuilder
from yolo_data.engine.hook import Hook
from yolo_data.engine.prefetching_loader import SharedByCopies
from yolo_data.engine.stages import Stages
from yolo_data.errors import warn
from yolo_data.index import Index
from yolo_data.order.share import EpochShare
from yolo_data.pixels.caches import open_caches
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.file_reader import FileReader
from yolo_data.pixels.gpu_decoder import GpuDecoder, open_codecs, suits_gpu
from yolo_data.pixels.gpu_trial import decoder_trial, shows_losses
from yolo_data.pixels.nvidia_codec import LIBRARY
from yolo_data.plan import Planner, Recipe
from yolo_data.plan.lost_objects import warn_of_lost_objects
from yolo_data.render import CpuRenderer, Renderer, TritonRenderer, UploadingRenderer
from yolo_data.render.gpu_trial import renderer_trial

_REPORT_IT = "Please report this, with the output of: yolo-data doctor"


@dataclass(frozen=True, eq=False)
class Assembly(SharedByCopies):
    """What the stages of a loader, or of a server's split, are made from."""

    index: Index
    settings: Settings
    is_training: bool
    threads: int
    image_weights: Any = None
    augment: Hook | None = None
    is_for_clients: bool = False

    def stages(self, share: EpochShare, seed: int, device: torch.device) -> Stages:
        index, settings, is_training = self.index, self.settings, self.is_training
        recipe = Recipe.from_settings(settings, is_training)
        recipe = replace(recipe, has_hook=self.augment is not None)
        if is_training:
            check_training_keys(settings)
        warn_of_lost_objects(index, recipe)
        planner = Planner.of(index, recipe, seed, self.image_weights)
        is_gpu = device.type != "cpu"
        spec = BatchSpec.from_settings(settings, is_training, share.batch_size, is_gpu, index)
        if self.is_for_clients:  # Clients convert the images to floats, so that less is sent.
            spec = spec.unfinished
        backend = backend_for(device)
        renderer, render_fallback, render_trial = choose_renderer(backend, spec, recipe)
        pool_backend = renderer.source_backend
        decoder = HostDecoder.for_mode(index, settings, is_training)
        gpu_decoder, decode_fallback, decode_trial = choose_gpu_decoder(
            decoder, pool_backend, self.threads, settings.dataset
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
            builder=BatchBuilder(decoder, recipe, renderer, backend, self.augment),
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


class RendererChoice(NamedTuple):
    renderer: Renderer
    fallback: Fallback | None = None  # Why the CPU renders for a GPU.
    trial: Sequence[Agreement] = ()  # Empty if the GPU's kernel never ran.


class DecoderChoice(NamedTuple):
    decoder: GpuDecoder | None = None
    fallback: Fallback | None = None  # Why the host decodes for a pool on a GPU.
    trial: Sequence[Agreement] = ()


def choose_renderer(backend: Backend, spec: BatchSpec, recipe: Recipe) -> RendererChoice:
    """Return a renderer that has passed its trial, and warn if a GPU falls back to the CPU."""
    device = backend.device
    if device.type == "cpu":
        return RendererChoice(_cpu_renderer(backend, spec, recipe))
    if recipe.has_hook:  # The caller has asked for it, so it is no cause for a warning.
        needs_host = Fallback("augment needs the pixels on the host")
        return RendererChoice(_cpu_renderer(backend, spec, recipe), needs_host)
    fallback = why_no_kernel(device)
    trial: list[Agreement] = []
    if fallback is None:
        try:
            with allocating("a sample", spec.images.sample_bytes, device, "Free some first."):
                renderer = TritonRenderer(spec, backend)
                trial = renderer_trial(renderer, recipe)
        except OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its assembler and the driver raise different types.
            fallback = Fallback(
                f"the GPU kernel does not compile or start ({gist_of(error)})",
                "Install the version of Triton that torch asks for, and a driver that suits both.",
            )
        else:
            fallback = _fallback_in(trial, "the GPU kernel draws")
            if fallback is None:
                return RendererChoice(renderer, trial=trial)
    warn(fallback.explained(f"Batches are drawn on the CPU and copied to {device}"))
    return RendererChoice(_cpu_renderer(backend, spec, recipe), fallback, trial)


def choose_gpu_decoder(
    host: HostDecoder, backend: Backend, threads: int, dataset: DatasetSettings
) -> DecoderChoice:
    """Return a decoder for a pool on a GPU, or else the reason why the host must decode."""
    if not _is_on_gpu(backend):
        return DecoderChoice()
    if reason := _reason_to_stay_on_host(host, dataset):  # No cause for a warning.
        return DecoderChoice(fallback=Fallback(reason))
    trial: list[Agreement] = []
    try:
        codecs = open_codecs(backend, host.channels, threads)
        trial = decoder_trial(codecs, backend, host.channels)
        are_losses_shown = shows_losses(codecs[0], backend, host.channels)
    except Exception as error:  # Such as a build for a newer driver, or one without nvJPEG.
        fallback: Fallback | None = _codec_fallback(error)
    else:
        fallback = _fallback_in(trial, "the GPU decodes")
    if fallback is None:
        decoder = GpuDecoder(host, backend, codecs, dataset.train.block_size, are_losses_shown)
        return DecoderChoice(decoder, trial=trial)
    warn(fallback.explained("Images are decoded on the host"))
    return DecoderChoice(None, fallback, trial)


def _reason_to_stay_on_host(host: HostDecoder, dataset: DatasetSettings) -> str | None:
    if not dataset.gpu_decode:
        return "dataset.gpu_decode is false"
    if host.is_cut.all():
        return "tiles are cut on the host"
    if not host.decoded_form.is_for_pictures:
        return "dataset.value_range and bands are read on the host"
    if not suits_gpu(host).any():
        return "the dataset has no JPEG for the GPU"
    return None


def _codec_fallback(error: Exception) -> Fallback:
    if isinstance(error, ModuleNotFoundError) and error.name in ("nvidia", LIBRARY):
        return Fallback("nvImageCodec is not installed", codec_remedy())
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return Fallback("the GPU has no room to try nvImageCodec", "Free some memory first.")
    return Fallback(f"nvImageCodec does not work ({gist_of(error)})", codec_remedy())


def _fallback_in(trial: Sequence[Agreement], action: str) -> Fallback | None:
    if failure := worst_failure(trial):
        return Fallback(f"{action} {failure.case} wrongly ({failure.figures})", _REPORT_IT)
    return None


def _cpu_renderer(backend: Backend, spec: BatchSpec, recipe: Recipe) -> CpuRenderer:
    is_cuda = backend.device.type == "cuda"
    renderer = UploadingRenderer(spec, backend) if is_cuda else CpuRenderer(spec)
    renderer.compile_for(recipe)
    return renderer


def _is_on_gpu(backend: Backend) -> bool:
    return backend.device.type == "cuda"
