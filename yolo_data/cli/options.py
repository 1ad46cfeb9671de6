"""The options that commands share, and the Loader that they describe."""

from __future__ import annotations

import argparse
import platform
import warnings
from typing import Sequence

import torch

from yolo_data.config import Settings, load_config, settings_of
from yolo_data.errors import DataError, DataWarning
from yolo_data.index import Data
from yolo_data.ipu import IpuLoader
from yolo_data.loader import Loader
from yolo_data.storage.synthetic import synthetic_dataset
from yolo_data.support.arguments import checked_mode, whole_number

SPLIT_OF_MODE = {"train": "train", "test": "val", "val": "val"}  # The split that each mode reads.
DEVICES = "cpu, cuda, cuda:N or mps"


def add_data_options(parser: argparse.ArgumentParser, default_config: str) -> None:
    parser.usage = "%(prog)s [DATA] [options] [KEY VALUE ...]"
    parser.epilog = "KEY VALUE pairs override the config, as in: model.image_size 416"
    add = parser.add_argument
    add(
        "--config",
        default=default_config,
        metavar="FILE",
        help="a config file or a recipe's name (default: %(default)s)",
    )
    add(
        "--data",
        action="append",
        metavar="PATH",
        help="the dataset: the path or URL of a folder, data.yaml, list, annotation file or "
        "archive. Repeat the option to mix datasets.",
    )


def add_loader_options(
    parser: argparse.ArgumentParser,
    default_config: str,
    modes: Sequence[str] = tuple(SPLIT_OF_MODE),
    devices: str = DEVICES,
) -> None:
    add_data_options(parser, default_config)
    add = parser.add_argument
    add("--mode", choices=modes, help="which split to read, and how (default: model.mode)")
    add("--device", default="auto", help=f"auto, {devices} (default: auto)")
    add("--batch-size", type=int, metavar="N", help="(default: model.micro_batch_size)")
    add("--num-workers", type=int, metavar="N", help="how many threads (default: one per core)")
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="the seed of all random choices (default: 0)",
    )


def settings_from(arguments: argparse.Namespace) -> Settings:
    settings = settings_of(load_config(arguments.config, arguments.overrides))
    mode = checked_mode(getattr(arguments, "mode", None) or settings.model.mode, "test_inference")
    return settings.changed({"model.mode": "train" if mode == "train" else "test"})


def required_data(arguments: argparse.Namespace) -> list[str]:
    if arguments.data is None:
        raise DataError(f"Name a dataset, as in: yolo-data {arguments.command} --data path/to/data")
    return list(arguments.data)


def synthetic_data(image_count: int, settings: Settings) -> list[str]:
    """Its images serve both modes by design. `main` restores the filters of warnings."""
    warnings.filterwarnings("ignore", "Train and val", DataWarning)
    return [str(synthetic_dataset(image_count, settings.dataset.shapes_for(True)))]


def loader_from(
    arguments: argparse.Namespace,
    settings: Settings,
    data: Data,
    device: torch.device | None = None,
) -> Loader:
    return Loader(
        data,
        settings,
        mode=settings.model.mode,
        batch_size=arguments.batch_size,
        device=device or arguments.device,
        num_workers=arguments.num_workers,
        seed=arguments.seed,
        rank=0,
        world_size=1,
    )


def images_in_epoch(loader: Loader | IpuLoader, settings: Settings) -> int:
    """Train mode fills its last batch with real samples. Test mode's fillers do not count."""
    return len(loader) * loader.batch_size if settings.model.mode == "train" else len(loader.index)


def device_name(device: torch.device) -> str:
    is_gpu = device.type == "cuda"
    return f"{device} ({torch.cuda.get_device_name(device) if is_gpu else platform.machine()})"


def micro_batch_size(arguments: argparse.Namespace, settings: Settings) -> int:
    size = settings.model.micro_batch_size if arguments.batch_size is None else arguments.batch_size
    return whole_number("batch_size", size, 1)
