"""Say which decoder and renderer this machine will use, and check a GPU against the CPU."""

from __future__ import annotations

import argparse
import json
import platform
import warnings
from dataclasses import asdict, dataclass
from importlib import metadata

import torch

from yolo_data import __version__
from yolo_data.cli import options
from yolo_data.cli.doctor_comparison import Comparison, compare_with_cpu
from yolo_data.config import DEFAULT_CONFIG, Settings
from yolo_data.devices.choice import chosen_device
from yolo_data.devices.obstacles import Obstacle, gpu_obstacle
from yolo_data.errors import DataWarning
from yolo_data.index import Data
from yolo_data.loader import Loader
from yolo_data.support.wording import printable

_SYNTHETIC_IMAGES = 32
_WHAT_TO_DO = {
    "renderer": "This device gives wrong batches. Use device='cpu' on this machine.",
    "decoder": "The GPU's decoder cannot be trusted here. Set dataset.gpu_decode to false.",
}
_PACKAGES = (
    "torch",
    "triton",
    "numba",
    "simplejpeg",
    "nvidia-nvimgcodec-cu12",
    "nvidia-nvimgcodec-cu13",
)


@dataclass(frozen=True)
class Choice:
    name: str
    is_fastest: bool
    reason: str | None = None  # Why a faster one is not used.
    remedy: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """Its fields are the keys of `--json`, so none may be renamed or removed."""

    version: int
    ok: bool
    packages: dict[str, str]
    device: str
    renderer: Choice
    decoder: Choice
    comparisons: list[Comparison]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data_options(parser, DEFAULT_CONFIG)
    parser.add_argument("--device", default="auto", help=f"auto (the default), {options.DEVICES}")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def execute(arguments: argparse.Namespace) -> int:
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
    with Loader(
        data, settings, mode=settings.model.mode, device=device, rank=0, world_size=1
    ) as loader:
        found = loader.diagnostics()
    render_obstacle = gpu_obstacle() if device.type == "cpu" else found.renderer_obstacle
    decode_obstacle = found.decoder_obstacle
    if render_obstacle:
        decode_obstacle = Obstacle("a GPU decodes only if it also draws the batches")
    renderer = _choice(found.renderer, render_obstacle)
    decoder = _choice(found.decoder, decode_obstacle)
    comparisons = []
    if device.type != "cpu":
        comparisons = compare_with_cpu(data, settings, device, decodes_on_gpu=decoder.is_fastest)
    return Diagnosis(
        version=1,
        ok=all(comparison.ok for comparison in comparisons),
        packages=_packages(),
        device=options.device_name(device),
        renderer=renderer,
        decoder=decoder,
        comparisons=comparisons,
    )


def _choice(name: str, obstacle: Obstacle | None) -> Choice:
    if obstacle is None:
        return Choice(name, is_fastest=True)
    return Choice(name, False, obstacle.reason, obstacle.remedy or None)


def _packages() -> dict[str, str]:
    installed = {each.metadata["Name"]: each.version for each in metadata.distributions()}
    found = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"python": platform.python_version(), "yolo_data": __version__, **found}


def _text_of(diagnosis: Diagnosis) -> str:
    rows = [
        ("Packages", ", ".join(" ".join(pair) for pair in diagnosis.packages.items())),
        ("Device", diagnosis.device),
    ]
    for title, choice in (("Renderer", diagnosis.renderer), ("Decoder", diagnosis.decoder)):
        why = ", the fastest" if choice.is_fastest else f", since {choice.reason}"
        rows.append((title, f"{choice.name}{why}. {choice.remedy or ''}".rstrip()))
    rows += [("Check", comparison.sentence) for comparison in diagnosis.comparisons]
    failed = [comparison.part for comparison in diagnosis.comparisons if not comparison.ok]
    if failed:
        rows.append(("Result", _WHAT_TO_DO[failed[0]]))
    elif diagnosis.comparisons:
        rows.append(("Result", "This device gives the same batches as the CPU."))
    else:
        rows.append(("Result", "The loader is ready to use."))
    return "\n".join(f"{title + ':':<10}{printable(text)}" for title, text in rows)
