"""`yolo-data run`: timing and scoring the pipeline and YOLOv4-P5."""

from __future__ import annotations

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from yolo_data.batch.drawing import draw_sheet
from yolo_data.cli import options
from yolo_data.cli.run.batch_sources import (
    BENCHMARK_STEPS,
    BatchSource,
    RepeatedBatches,
    SplitBatches,
    TimedPass,
)
from yolo_data.cli.run.model import Inference, report_pass
from yolo_data.cli.run.target import (
    THRESHOLD_KEY,
    chosen_target,
    config_from,
    scores_weights,
)
from yolo_data.config import Settings, settings_of
from yolo_data.errors import DataError
from yolo_data.reading import roots_of
from yolo_data.redaction import redacted
from yolo_data.support.defaults import SPLIT_OF_MODE
from yolo_data.support.wording import printable

_DATASET_ROOTS = ("/localdata/datasets", ".")  # Graphcore's default, then the working folder.
_SYNTHETIC_IMAGES = 256


def run_command(arguments: argparse.Namespace) -> None:
    cfg = config_from(arguments)
    settings = options.allowing_train_on_val(settings_of(cfg))
    mode, data = settings.model.mode, arguments.data
    if arguments.results is not None and (arguments.weights is None or mode not in ("test", "val")):
        raise DataError("--results needs --weights, and mode test or val.")
    if arguments.show_config:
        print(_without_secrets(cfg).dump())
    wandb_init = _wandb_init() if arguments.wandb else None
    if mode == "test_inference":
        paths = data or []
        print("Mode test_inference repeats one image, and reads no dataset.")
    else:
        data = data or _configured_data(settings)
        paths = roots_of(data, SPLIT_OF_MODE[mode], settings.dataset)
    target = chosen_target(arguments, settings, paths)
    print(f"Device: {target.name}")
    if scores_weights(arguments, cfg):
        threshold = settings.inference.class_conf_threshold
        print(f"Detections count above a score of {threshold:g} ({THRESHOLD_KEY}).")
    source: BatchSource
    if mode == "test_inference":
        source = RepeatedBatches(arguments, settings, target)
    else:
        source = SplitBatches(arguments, settings, target, data)
        # The model must take what the dataset gives.
        settings = settings.changed({"model.input_channels": source.settings.model.input_channels})
    with closing(source):
        figures = _measure(Inference(arguments, settings, target, source, paths))
    if wandb_init and figures:
        folder = options.default_output(settings, "wandb", paths)  # wandb adds that name itself.
        with options.writing(folder):
            run = wandb_init(
                project="yolo_data", config=_without_secrets(cfg), dir=str(folder.parent)
            )
        run.log(figures)
        run.finish()


def _measure(inference: Inference) -> dict[str, float]:
    """Time the pipeline and the model, as far as the options ask, and return the figures."""
    arguments, mode = inference.arguments, inference.settings.model.mode
    if arguments.compile_only:
        model = inference.build_model()
        if mode != "train":
            inference.compile(model)
        print("The model and the loader are built.")
        return {}
    if arguments.weights is not None and mode != "train":
        timed, figures = inference.run(inference.build_model())
        figures.update(report_pass(timed, mode, ", with the model"))
        _draw_first_batch(timed, inference)
        return figures

    if mode == "train" and (arguments.weights is not None or arguments.print_summary):
        inference.build_model()
    limit = BENCHMARK_STEPS if arguments.benchmark or mode == "test_inference" else None
    timed = TimedPass(inference.source, inference.target.device, limit)
    for _ in timed:
        pass
    figures = report_pass(timed, mode)
    _draw_first_batch(timed, inference)
    if mode == "train":
        print("Train mode times the pipeline alone, and trains nothing. See the tutorial.")
        return figures
    try:
        _, model_figures = inference.run(inference.build_model())
        figures.update(model_figures)
    except DataError as error:  # The pipeline takes settings that this one model does not.
        if arguments.benchmark:
            raise
        print(f"The model is not timed. {printable(str(error))}")
    return figures


def _draw_first_batch(timed: TimedPass, inference: Inference) -> None:
    file = options.default_output(inference.settings, "batch.png", inference.dataset_paths)
    options.save_picture(draw_sheet([timed.first], inference.source.names), file)
    print(f"Picture: {file}")


def _configured_data(settings: Settings) -> list[str]:
    """Find the dataset that `dataset.name` names. If that is only the default, generate one."""
    name = settings.dataset.name
    folders = list(dict.fromkeys(Path(root, name).absolute() for root in _DATASET_ROOTS if name))
    for folder in folders:
        if folder.exists():
            return [str(folder)]
    if settings.dataset.given("name"):
        raise DataError(
            f"dataset.name is {name!r}, but there is no {' and no '.join(map(str, folders))}. Name "
            "the dataset with --data."
        )
    print(
        f"No --data was given, and the dataset {name!r} is not at "
        f"{' or '.join(map(str, folders))}. Using synthetic data."
    )
    return options.synthetic_data(_SYNTHETIC_IMAGES, settings)


def _without_secrets(cfg: Any) -> Any:
    """Copy a config for another party. The URL in a key may be signed, or hold a password."""
    shown = cfg.clone()
    sections = [shown]
    while sections:
        section = sections.pop()
        sections += [value for value in section.values() if isinstance(value, dict)]
        section.update({k: redacted(text) for k, text in section.items() if isinstance(text, str)})
    return shown


def _wandb_init() -> Any:
    try:
        from wandb import init
    except ImportError:
        raise DataError("--wandb needs Weights & Biases: pip install wandb") from None
    return init
