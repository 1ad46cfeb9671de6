"""`yolo-data doctor`: this machine's decoder and renderer, and a GPU checked against the CPU."""

from __future__ import annotations

import argparse
import itertools
import json
import platform
import subprocess
import warnings
from dataclasses import asdict, dataclass, replace
from importlib import metadata

import torch

from yolo_data import __version__
from yolo_data.batch import Batch
from yolo_data.batch.conversion import as_levels
from yolo_data.cli import loaders, options
from yolo_data.config import Settings
from yolo_data.devices.choice import Fallback, chosen_device, why_no_gpu
from yolo_data.devices.trials import Agreement, Tolerance, worst_failure
from yolo_data.errors import DataWarning
from yolo_data.layout.letterbox import OutputSize
from yolo_data.reading import Data
from yolo_data.render.gpu_trial import renderer_tolerance
from yolo_data.support.wording import printable

_SYNTHETIC_IMAGES = 32
_DRIVER_SECONDS = 10
_WHAT_TO_DO = {
    "renderer": "This device gives wrong batches. Use device='cpu' on this machine.",
    "decoder": "The GPU's decoder cannot be trusted here. Set dataset.gpu_decode to false.",
}
_PACKAGES = (
    "torch",
    "triton",
    "numba",
    "numpy",
    "simplejpeg",
    "nvidia-nvimgcodec-cu12",
    "nvidia-nvimgcodec-cu13",
    "nvidia-nvjpeg-cu12",
    "nvidia-nvjpeg",
)
_BATCHES, _BATCH_SIZE = 4, 8
# It is wider than in the decoder's trial. The host reduces a large JPEG as it decodes it, which
# shows at sharp edges. A wrong turn, shift or channel order moves far more pixels than this.
_DECODER_TOLERANCE = Tolerance(levels=8, share_required=0.95)


@dataclass(frozen=True)
class Choice:
    """The renderer or the decoder that a loader has chosen."""

    name: str
    is_fastest: bool
    reason: str | None = None  # Why a faster one is not used.
    remedy: str | None = None


@dataclass(frozen=True)
class Gpu:
    capability: str
    memory_gb: float
    driver: str | None  # Its version, if nvidia-smi gives it.
    cuda: str | None  # The version that torch was built for.


@dataclass(frozen=True)
class Comparison(Agreement):
    """How a GPU's batches agree with the CPU's. `ok` also needs their labels to be identical."""

    images: int
    gpu_decoded_share: float
    labels_are_identical: bool

    @property
    def sentence(self) -> str:
        text = f"The {self.part} {'passes' if self.ok else 'FAILS'} on {self.images} images. "
        if self.part == "decoder":
            text += f"The GPU decoded {self.gpu_decoded_share:.0%} of the files. "
        labels = "are identical" if self.labels_are_identical else "differ"
        return f"{text}Labels {labels}, and {self.figures}."


@dataclass(frozen=True)
class Diagnosis:
    """The fields are the keys of `--json`, so none may be renamed or removed."""

    version: int
    ok: bool
    packages: dict[str, str]
    system: str
    device: str
    gpu: Gpu | None  # If the device is one of CUDA's.
    samples: str  # Their shape and dtype, for which the kernel is compiled.
    renderer: Choice
    decoder: Choice
    trials: list[Agreement]  # Those that a loader runs as it starts.
    comparisons: list[Comparison]


def doctor_command(arguments: argparse.Namespace) -> int:
    no_caches = {"dataset.train.cache_data": False, "dataset.test.cache_data": False}
    settings = options.settings_from(arguments).changed(no_caches)  # A cache would skip decoding.
    data = arguments.data or options.synthetic_data(_SYNTHETIC_IMAGES, settings)
    device = chosen_device(arguments.device)
    with warnings.catch_warnings():
        for reported_below in ("Batches are drawn on the CPU", "Images are decoded on the host"):
            warnings.filterwarnings("ignore", reported_below, DataWarning)
        diagnosis = _diagnose(data, settings, device)
    print(json.dumps(asdict(diagnosis), indent=2) if arguments.json else _text_of(diagnosis))
    return 0 if diagnosis.ok else 1


def _diagnose(data: Data, settings: Settings, device: torch.device) -> Diagnosis:
    with loaders.whole_split_loader(data, settings, device=device) as loader:
        diagnostics = loader.diagnostics()
        settings = settings.changed({"model.input_channels": loader.cfg.model.input_channels})
    render_fallback = why_no_gpu() if device.type == "cpu" else diagnostics.renderer_obstacle
    decode_fallback = diagnostics.decoder_obstacle
    if render_fallback:
        decode_fallback = Fallback("a GPU decodes only if it also draws the batches")
    renderer = _choice(diagnostics.renderer, render_fallback)
    decoder = _choice(diagnostics.decoder, decode_fallback)
    comparisons = []
    if device.type != "cpu":
        comparisons = _compare_with_cpu(data, settings, device, decodes_on_gpu=decoder.is_fastest)
    return Diagnosis(
        version=1,
        ok=all(each.ok for each in (*diagnostics.trials, *comparisons)),
        packages=_packages(),
        system=platform.platform(),
        device=loaders.device_name(device),
        gpu=_gpu(device) if device.type == "cuda" else None,
        samples=_samples(settings, device),
        renderer=renderer,
        decoder=decoder,
        trials=list(diagnostics.trials),
        comparisons=comparisons,
    )


def _choice(name: str, fallback: Fallback | None) -> Choice:
    if fallback is None:
        return Choice(name, is_fastest=True)
    return Choice(name, False, fallback.reason, fallback.remedy or None)


def _gpu(device: torch.device) -> Gpu:
    card = torch.cuda.get_device_properties(device)
    memory_gb = round(card.total_memory / 1e9, 1)
    return Gpu(f"{card.major}.{card.minor}", memory_gb, _driver_version(), torch.version.cuda)


def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, text=True, timeout=_DRIVER_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.partition("\n")[0]


def _samples(settings: Settings, device: torch.device) -> str:
    model = settings.model
    (width, height), dtype = model.size, model.image_dtype(device.type != "cpu")
    return f"{model.input_channels}x{height}x{width} {dtype}, in {model.mode} mode"


def _packages() -> dict[str, str]:
    installed = {each.metadata["Name"]: each.version for each in metadata.distributions()}
    found = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"python": platform.python_version(), "yolo_data": __version__, **found}


def _text_of(diagnosis: Diagnosis) -> str:
    """Return the report. It names no user, host or folder, so it can go into a bug report."""
    rows = [
        ("Packages", ", ".join(" ".join(pair) for pair in diagnosis.packages.items())),
        ("System", diagnosis.system),
        ("Device", diagnosis.device),
    ]
    if gpu := diagnosis.gpu:
        card = f"compute capability {gpu.capability}, {gpu.memory_gb} GB"
        rows.append(("GPU", f"{card}, driver {gpu.driver or 'unknown'}, CUDA {gpu.cuda or 'none'}"))
    rows.append(("Samples", diagnosis.samples))
    for title, choice in (("Renderer", diagnosis.renderer), ("Decoder", diagnosis.decoder)):
        why = ", the fastest" if choice.is_fastest else f", since {choice.reason}"
        rows.append((title, f"{choice.name}{why}. {choice.remedy or ''}".rstrip()))
    rows += [("Trial", _trial_text(trial)) for trial in diagnosis.trials]
    rows += [("Check", comparison.sentence) for comparison in diagnosis.comparisons]
    rows.append(("Result", _result_of(diagnosis)))
    return "\n".join(f"{title + ':':<10}{printable(text)}" for title, text in rows)


def _trial_text(trial: Agreement) -> str:
    verdict = f"The {trial.part} {'passes' if trial.ok else 'FAILS'} on {trial.case}."
    return f"{verdict} {trial.figures}. The largest difference is {trial.largest_difference:g}."


def _result_of(diagnosis: Diagnosis) -> str:
    for comparison in diagnosis.comparisons:
        if not comparison.ok:
            return _WHAT_TO_DO[comparison.part]
    if failure := worst_failure(diagnosis.trials):
        return (
            f"The GPU's {failure.part} gives wrong pixels, so loaders leave that step to the CPU. "
            "Their batches are right, but come more slowly."
        )
    if diagnosis.comparisons:
        return "This device gives the same batches as the CPU, within rounding."
    return "The loader is ready to use."


def _compare_with_cpu(
    data: Data, settings: Settings, device: torch.device, decodes_on_gpu: bool
) -> list[Comparison]:
    """Compare the renderer on the host's decoding first, so that a failure names its part."""
    on_host = settings.changed({"dataset.gpu_decode": False})
    on_gpu = settings.changed({"dataset.gpu_decode": True})
    expected, _ = _first_batches(data, on_host, torch.device("cpu"))
    found = [_compare_batches("renderer", *_first_batches(data, on_host, device), expected)]
    if decodes_on_gpu:
        found.append(_compare_batches("decoder", *_first_batches(data, on_gpu, device), expected))
    return found


def _first_batches(data: Data, settings: Settings, device: torch.device) -> tuple[Batch, float]:
    """Return a loader's first batches as one, and the share of its images that the GPU decoded."""
    with loaders.whole_split_loader(
        data, settings, batch_size=_BATCH_SIZE, device=device, verbose=False
    ) as loader:  # It is quiet, since the first loader has described the dataset.
        batches = [batch.to("cpu") for batch in itertools.islice(loader, _BATCHES)]
    joined = type(batches[0])(*map(torch.cat, zip(*batches)))
    return joined.replace(images=as_levels(joined).short()), loader.diagnostics().gpu_decoded_share


def _compare_batches(part: str, actual: Batch, gpu_share: float, expected: Batch) -> Comparison:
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
