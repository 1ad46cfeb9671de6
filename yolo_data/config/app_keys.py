"""The keys that Graphcore's app has for running a model: on IPUs, for inference and in training."""

from __future__ import annotations

from dataclasses import dataclass

from yolo_data.config.keys import AS_CLOSING_EPOCH, FRACTION, UNUSED, at_least, key
from yolo_data.config.values import PROPORTIONS


@dataclass(frozen=True)
class IpuSettings:
    device_iterations: int = key(
        1, "The number of batches in one call of a model on an IPU.", at_least(1)
    )
    gradient_accumulation: int = key(
        1, "The number of batches in one update on an IPU.", at_least(1)
    )
    available_memory_proportion: float | tuple[float, ...] | None = key(
        None,
        "PopTorch's option of this name: one number, or one for each pipeline stage.",
        value_type=PROPORTIONS,
    )


@dataclass(frozen=True)
class InferenceSettings:
    nms: bool = key(True, "Apply non-maximum suppression (NMS) to the model's output.")
    pre_nms_topk_k: int = key(
        2000, "Only this many predictions, those with the highest objectness, go into NMS."
    )
    class_conf_threshold: float = key(
        0.6,
        "Objectness times class probability must exceed this. A box may pass for several classes.",
        FRACTION,
    )
    iou_threshold: float = key(
        0.65, "Drop a box if a better one of its class has a higher IoU with it.", FRACTION
    )
    nms_max_detections: int = key(300, "Keep this many of the best detections per image.")
    plot_output: bool = key(False, "`run` draws detections on the original images.")
    plot_step: int = key(250, "Draw one batch in this many.")
    plot_threshold: float = key(0.3, "Draw the detections whose score is above this.")
    plot_dir: str = key("plots", "The folder for the commands' pictures and results.")

    obj_threshold: float = key(0.4, UNUSED, FRACTION)


@dataclass(frozen=True)
class TrainingSettings:
    epochs: int = key(
        300, "The length of the training, for `dataset.train.close_mosaic`.", saved=AS_CLOSING_EPOCH
    )
    initial_lr: float = key(0.01, "The learning rate in the examples.")
    exec_cache_path: str = key("./exec_cache", "Where PopTorch keeps compiled models.")
    auto_loss_scaling: bool = key(False, "Train on IPUs with automatic loss scaling.")
    stochastic_rounding: bool = key(False, "Train on IPUs with stochastic rounding.")

    momentum: float = key(0.937, UNUSED)
    weight_decay: float = key(0.0005, UNUSED)
    loss_scaling: float = key(4096.0, UNUSED)
    logging_interval: int = key(200, UNUSED)
    checkpoint_interval: int = key(10, UNUSED)
    box_gain: float = key(0.05, UNUSED)
    class_gain: float = key(0.5, UNUSED)
    object_gain: float = key(1.0, UNUSED)
    fl_gamma: float = key(0.0, UNUSED)
    ciou_ratio: float = key(1.0, UNUSED)
    weight_avg_decay: float = key(0.9999, UNUSED)


@dataclass(frozen=True)
class EvalSettings:
    metrics: bool = key(True, "`run` prints the model's accuracy.")
    verbose: bool = key(False, "The table of accuracy has a row for each class.")
