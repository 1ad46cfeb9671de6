"""Comparing a few batches from a GPU with the CPU's."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch

from yolo_data.batch import Batch
from yolo_data.batching.levels import as_levels
from yolo_data.config import Settings
from yolo_data.index import Data
from yolo_data.loader import Loader

_BATCHES, _BATCH_SIZE = 4, 8
# For each part: the levels by which a pixel may differ, and the share that may differ by more.
# Decoders round differently, and the host reduces a large JPEG as it decodes it, which shows at
# sharp edges. A wrong turn, shift or channel order moves far more pixels than this.
_TOLERANCES = {"renderer": (1, 0.001), "decoder": (8, 0.05)}


@dataclass(frozen=True)
class Comparison:
    part: str  # "renderer" or "decoder"
    ok: bool
    images: int
    gpu_decoded_share: float
    labels_are_identical: bool
    levels: int
    share_within_levels: float
    share_required: float

    @property
    def sentence(self) -> str:
        decoding = f"The GPU decoded {self.gpu_decoded_share:.0%} of the files. "
        return (
            f"The {self.part} {'passes' if self.ok else 'FAILS'} on {self.images} images. "
            f"{decoding if self.part == 'decoder' else ''}"
            f"Labels {'are identical' if self.labels_are_identical else 'differ'}, and "
            f"{self.share_within_levels:.2%} of the pixel values are within {self.levels} of the "
            f"CPU's ({self.share_required:.1%} must be)."
        )


def compare_with_cpu(
    data: Data, settings: Settings, device: torch.device, decodes_on_gpu: bool
) -> list[Comparison]:
    """Compare the renderer on the host's decoding first, so that a failure names its part."""
    on_host, on_gpu = (settings.changed({"dataset.gpu_decode": each}) for each in (False, True))
    expected, _ = _first_batches(data, on_host, torch.device("cpu"))
    comparisons = [_compared("renderer", *_first_batches(data, on_host, device), expected)]
    if decodes_on_gpu:
        comparisons.append(_compared("decoder", *_first_batches(data, on_gpu, device), expected))
    return comparisons


def _first_batches(data: Data, settings: Settings, device: torch.device) -> tuple[Batch, float]:
    """Return them as one, and the share of the images that the GPU decoded."""
    with Loader(
        data,
        settings,
        mode=settings.model.mode,
        batch_size=_BATCH_SIZE,
        device=device,
        rank=0,
        world_size=1,
    ) as loader:
        batches = [batch.to("cpu") for batch in itertools.islice(loader, _BATCHES)]
    joined = type(batches[0])(*map(torch.cat, zip(*batches)))
    return joined.replace(images=as_levels(joined).short()), loader.diagnostics().gpu_decoded_share


def _compared(part: str, actual: Batch, gpu_share: float, expected: Batch) -> Comparison:
    levels, share_beyond = _TOLERANCES[part]
    are_identical = all(map(torch.equal, actual[1:], expected[1:]))
    is_within = (actual.images - expected.images).abs() <= levels
    share = int(is_within.count_nonzero()) / is_within.numel()
    return Comparison(
        part=part,
        ok=are_identical and share >= 1 - share_beyond and (part == "renderer" or gpu_share > 0),
        images=len(actual.images),
        gpu_decoded_share=gpu_share,
        labels_are_identical=are_identical,
        levels=levels,
        share_within_levels=share,
        share_required=1 - share_beyond,
    )
