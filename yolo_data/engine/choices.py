"""Choosing the fastest renderer and decoder that work. Each is tried before it is trusted."""

from __future__ import annotations

from yolo_data.batch.spec import BatchSpec
from yolo_data.config import DatasetSettings
from yolo_data.devices.allocation import allocating
from yolo_data.devices.lanes import Lane
from yolo_data.devices.obstacles import Obstacle, codec_remedy, gist_of, kernel_obstacle
from yolo_data.errors import DataError, warn
from yolo_data.pixels import GpuDecoder, HostDecoder
from yolo_data.pixels.gpu_decoder import suits_gpu
from yolo_data.plan import Recipe
from yolo_data.render import CpuRenderer, Renderer, TritonRenderer, UploadingRenderer


def choose_renderer(
    lane: Lane, spec: BatchSpec, recipe: Recipe
) -> tuple[Renderer, Obstacle | None]:
    """Return a renderer for the lane's device and, if the CPU draws for a GPU, the reason."""
    if lane.device.type == "cpu":
        return _on_cpu(lane, spec, recipe), None
    if recipe.has_hook:  # The caller has asked for it, so it is no cause for a warning.
        return _on_cpu(lane, spec, recipe), Obstacle("augment needs the pixels on the host")
    obstacle = kernel_obstacle(lane.device)
    if obstacle is None:
        try:
            with allocating("a sample", spec.images.sample_bytes, lane.device, "Free some first."):
                renderer = TritonRenderer(spec, lane)
                renderer.compile_for(recipe)
            return renderer, None
        except DataError:
            raise
        except Exception as error:  # Triton, its assembler and the driver each have their own.
            obstacle = Obstacle(
                f"the GPU kernel does not compile ({gist_of(error)})",
                "Install the version of Triton that torch asks for, and a driver that suits both.",
            )
    warn(obstacle.explained(f"Batches are drawn on the CPU and copied to {lane.device}"))
    return _on_cpu(lane, spec, recipe), obstacle


def choose_gpu_decoder(
    host: HostDecoder, lane: Lane, threads: int, dataset: DatasetSettings
) -> tuple[GpuDecoder | None, Obstacle | None]:
    """Return a decoder for a pool on a GPU, or else what keeps that from having one."""
    if not _is_on_gpu(lane):
        return None, None
    if not dataset.gpu_decode:
        return None, Obstacle("dataset.gpu_decode is false")
    if host.is_cut.all():
        return None, Obstacle("tiles are cut on the host")
    if not host.decoded_form.is_for_pictures:
        return None, Obstacle("dataset.value_range and bands are read on the host")
    if not suits_gpu(host).any():
        return None, Obstacle("the dataset has no JPEG for the GPU")
    try:
        return GpuDecoder(host, lane, threads, dataset.train.block_size), None
    except ModuleNotFoundError:  # It is an extra, so its absence is no cause for a warning.
        return None, Obstacle("nvImageCodec is not installed", codec_remedy())
    except Exception as error:  # Such as a build for a newer driver, or one without nvJPEG.
        obstacle = Obstacle(f"nvImageCodec does not work ({gist_of(error)})", codec_remedy())
        warn(obstacle.explained("Images are decoded on the host"))
        return None, obstacle


def _on_cpu(lane: Lane, spec: BatchSpec, recipe: Recipe) -> CpuRenderer:
    renderer = UploadingRenderer(spec, lane) if lane.device.type == "cuda" else CpuRenderer(spec)
    renderer.compile_for(recipe)
    return renderer


def _is_on_gpu(lane: Lane) -> bool:
    return lane.device.type == "cuda"
