"""Comparing a few batches from a GPU with the CPU's."""

from __future__ import annotations

import itertools
from dataclasses import asdict, dataclass, replace

import torch

from yolo_data.batch import Batch
from yolo_data.batch.conversion import as_levels
from yolo_data.config import Settings
from yolo_data.devices.trials import Agreement, Tolerance
from yolo_data.layout.letterbox import OutputSize
from yolo_data.loader import Loader
from yolo_data.reading import Data
from yolo_data.render.gpu_trial import renderer_tolerance

_BATCHES, _BATCH_SIZE = 4, 8
# It is wider than in the decoder's trial. The host reduces a large JPEG as it decodes it, which
# shows at sharp edges. A wrong turn, shift or channel order moves far more pixels than this.
_DECODER_TOLERANCE = Tolerance(levels=8, share_required=0.95)


@dataclass(frozen=True)
class Comparison(Agreement):
    """It is `ok` only if the labels agree too."""

    images: int
    gpu_decoded_share: float
    labels_are_identical: bool

    @property
    def sentence(self) -> str:
        decoding = f"The GPU decoded {self.gpu_decoded_share:.0%} of the files. "
        return (
            f"The {self.part} {'passes' if self.ok else 'FAILS'} on {self.images} images. "
            f"{decoding if self.part == 'decoder' else ''}"
            f"Labels {'are identical' if self.labels_are_identical else 'differ'}, and "
            f"{self.figures}."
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
        verbose=False,  # The first loader has described the dataset.
    ) as loader:
        batches = [batch.to("cpu") for batch in itertools.islice(loader, _BATCHES)]
    joined = type(batches[0])(*map(torch.cat, zip(*batches)))
    return joined.replace(images=as_levels(joined).short()), loader.diagnostics().gpu_decoded_share


def _compared(part: str, actual: Batch, gpu_share: float, expected: Batch) -> Comparison:
    height, width = expected.images.shape[-2:]
    is_renderer = part == "renderer"
    tolerance = renderer_tolerance(OutputSize(width, height)) if is_renderer else _DECODER_TOLERANCE
    differences = (actual.images - expected.images).numpy()
    pixels = Agreement.of(part, "the first batches", differences, tolerance)
    are_identical = all(map(torch.equal, actual[1:], expected[1:]))
    is_ok = pixels.ok and are_identical and (is_renderer or gpu_share > 0)
    return Comparison(
        **asdict(replace(pixels, ok=is_ok)),
        images=len(actual.images),
        gpu_decoded_share=gpu_share,
        labels_are_identical=are_identical,
    )
