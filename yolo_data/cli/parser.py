"""Every command's options. It imports no library, so that help and refusals come at once."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from yolo_data import __version__
from yolo_data.graphcore.flags import KEY_BY_FLAG, SETTING_BY_SWITCH
from yolo_data.support.defaults import (
    DEFAULT_CONFIG,
    DEFAULT_PORT,
    EXPORT_FORMATS,
    LOOPBACK,
    MAX_BATCH_SIZE,
    MAX_CLIENTS,
    PIPELINE_NAMES,
    SPLIT_OF_MODE,
    TOKEN_VARIABLE,
)

_DEVICES = "cpu, cuda, cuda:N or mps"
_RUN_MODES = ("train", "test", "val", "test_inference")
_DEFAULT = "(default: %(default)s)"

_Commands = Any  # argparse gives the result of `add_subparsers` no public type.


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "yolo-data", description="A data pipeline for object detection."
    )
    parser.add_argument("--version", action="version", version=f"yolo_data {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_run(commands)
    _add_bench(commands)
    _add_check(commands)
    _add_preview(commands)
    _add_export(commands)
    _add_cache(commands)
    _add_serve(commands)
    _add_doctor(commands)
    _add_generate(commands)
    return parser


def _add_command(
    commands: _Commands, name: str, about: str, module: str = ""
) -> argparse.ArgumentParser:
    """Add a command that `<name>_command` carries out, in `cli/<module>.py` or `cli/<name>.py`."""
    parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    parser.set_defaults(module=module or name)
    return parser


def _add_run(commands: _Commands) -> None:
    about = "Run the pipeline and YOLOv4-P5 over a dataset, and report their speed and accuracy."
    parser = _add_command(commands, "run", about)
    devices = "cpu, cuda, cuda:N, mps or ipu"
    _add_loader_options(parser, "configs/inference-yolov4p5.yaml", _RUN_MODES, devices)
    add = parser.add_argument
    add("--weights", metavar="FILE", help="a YOLOv4-P5 checkpoint (default: random weights)")
    add(
        "--results",
        metavar="FILE",
        help="where the detections go (default: detections.json in inference.plot_dir)",
    )
    add("--benchmark", action="store_true", help="stop after 101 batches, and skip COCO's scores")
    add("--compile-only", action="store_true", help="stop once the model and loader are built")
    add("--profile-dir", metavar="FOLDER", help="where PopTorch writes its profile")
    add("--show-config", action="store_true", help="print the merged config")
    add("--print-summary", action="store_true", help="print the model's layers")
    add("--wandb", action="store_true", help="send the config and figures to Weights & Biases")
    add = parser.add_argument_group("config keys", "Each of these sets the key shown.").add_argument
    for flag, key in KEY_BY_FLAG.items():
        add(flag, dest=key, metavar="VALUE", help=key)
    for flag, (key, value) in SETTING_BY_SWITCH.items():
        add(flag, dest=key, action="store_const", const=value, help=f"{key} {value}")


def _add_bench(commands: _Commands) -> None:
    about = "Measure the loader's speed and memory, and each stage's share of its work."
    parser = _add_command(commands, "bench", about)
    _add_loader_options(parser)
    parser.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help="how many epochs to time after the warm-up (default: 3, or more if they are short)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument(
        "--pipeline",
        choices=PIPELINE_NAMES,
        help="time this multimodal pipeline in place of the detection loader",
    )


def _add_check(commands: _Commands) -> None:
    about = "Show what is wrong with a dataset, and what a config would do to its boxes."
    parser = _add_command(commands, "check", about, module="datasets")
    _add_data_options(parser)
    add = parser.add_argument
    add("--deep", action="store_true", help="also decode every image")
    add("--strict", action="store_true", help="fail on any note, as dataset.strict does")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="KIND",
        help="let findings of this kind pass, such as near_copies. Repeat it for several.",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", metavar="FILE", help="also write one self-contained page")


def _add_preview(commands: _Commands) -> None:
    about = "Draw samples exactly as a model gets them, with their boxes, classes and files."
    parser = _add_command(commands, "preview", about)
    _add_loader_options(parser)
    add = parser.add_argument
    add("--count", type=int, default=16, metavar="N", help="how many samples (default: 16)")
    add(
        "--out",
        metavar="FILE",
        help="a .png or .jpg file (default: preview.png in inference.plot_dir)",
    )


def _add_export(commands: _Commands) -> None:
    about = "Write a dataset, with cleaned labels, as YOLO, COCO or tar shards into a new folder."
    parser = _add_command(commands, "export", about, module="datasets")
    _add_data_options(parser)
    add = parser.add_argument
    add("--out", metavar="FOLDER", help="a folder that does not exist yet, or is empty")
    add("--format", choices=EXPORT_FORMATS, default="yolo", help=f"what to write {_DEFAULT}")
    add("--copy", action="store_true", help="copy the images, in place of linking to them")
    add("--boxes-only", action="store_true", help="leave out outlines and keypoints")
    add("--max-side", type=int, metavar="N", help="for shards, shrink larger images to this size")


def _add_cache(commands: _Commands) -> None:
    about = "Build, list or clear the caches on disk."
    parser = _add_command(commands, "cache", about)
    parser.add_argument("action", choices=("build", "list", "clear"))
    _add_data_options(parser)
    parser.add_argument(
        "--mode",
        choices=tuple(SPLIT_OF_MODE),
        help="build only this mode's split (default: both)",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="also clear the archives that release 0.3.0 unpacked, into which its exports link",
    )
    parser.usage = "%(prog)s {build,list,clear} [DATA] [options] [KEY VALUE ...]"


def _add_serve(commands: _Commands) -> None:
    about = "Serve batches to RemoteLoaders, by Apache Arrow Flight."
    parser = _add_command(commands, "serve", about)
    _add_data_options(parser)
    add = parser.add_argument
    add(
        "--host",
        default=LOOPBACK,
        help=f"the address to listen on. Any but loopback needs a token and TLS. {_DEFAULT}",
    )
    add("--port", type=int, default=DEFAULT_PORT, help=f"0 takes any free port {_DEFAULT}")
    add("--device", default="auto", help=f"auto, cpu, cuda or cuda:N {_DEFAULT}")
    add("--num-workers", type=int, metavar="N", help="threads per client (default: one per core)")
    add("--token-file", metavar="FILE", help=f"holds the token (default: read ${TOKEN_VARIABLE})")
    add("--tls-cert", metavar="FILE", help="a PEM certificate chain, which turns on TLS")
    add("--tls-key", metavar="FILE", help="the certificate's PEM key")
    add("--no-tls", action="store_true", help="serve a network in the clear, token and images")
    add("--max-batch-size", type=int, default=MAX_BATCH_SIZE, metavar="N", help=_DEFAULT)
    add("--max-clients", type=int, default=MAX_CLIENTS, metavar="N", help=_DEFAULT)
    add(
        "--max-memory-gb",
        type=float,
        metavar="GB",
        help="the memory for all clients together (default: 40%% of what is free)",
    )


def _add_doctor(commands: _Commands) -> None:
    about = "Say which decoder and renderer this machine will use, and check a GPU against the CPU."
    parser = _add_command(commands, "doctor", about)
    _add_data_options(parser)
    parser.add_argument("--device", default="auto", help=f"auto (the default), {_DEVICES}")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def _add_generate(commands: _Commands) -> None:
    about = "Write a small dataset of coloured shapes, to try the package without data of your own."
    parser = _add_command(commands, "generate", about, module="datasets")
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a folder that does not exist yet, or is empty")
    add("--images", type=int, default=500, metavar="N", help=f"how many {_DEFAULT}")
    add(
        "--task",
        choices=("detect", "segment", "pose"),
        default="detect",
        help=f"label boxes, polygons or keypoints {_DEFAULT}",
    )


def _add_data_options(
    parser: argparse.ArgumentParser, default_config: str = DEFAULT_CONFIG
) -> None:
    parser.usage = "%(prog)s [DATA] [options] [KEY VALUE ...]"
    parser.epilog = "KEY VALUE pairs override the config, as in: model.image_size 416"
    add = parser.add_argument
    add(
        "--config",
        default=default_config,
        metavar="FILE",
        help=f"a config file or a recipe's name {_DEFAULT}",
    )
    add(
        "--data",
        action="append",
        metavar="PATH",
        help="the dataset: the path or URL of a folder, data.yaml, list, annotation file or "
        "archive. Repeat the option to mix datasets.",
    )
    add(
        "--no-empty",
        action="store_true",
        help="leave out the images without a box, as dataset.empty_images false does",
    )


def _add_loader_options(
    parser: argparse.ArgumentParser,
    default_config: str = DEFAULT_CONFIG,
    modes: Sequence[str] = tuple(SPLIT_OF_MODE),
    devices: str = _DEVICES,
) -> None:
    _add_data_options(parser, default_config)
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
        help=f"the seed of all random choices {_DEFAULT}",
    )
