"""The keys for running a model: its hardware, its input, YOLOv4-P5, inference and training."""

from __future__ import annotations

from dataclasses import dataclass

from yolo_data.config.keys import (
    AS_CLOSING_EPOCH,
    IF_CHANGED,
    LAYER_NAMES,
    PROPORTIONS,
    UNUSED,
    Saved,
    key,
)
from yolo_data.layout.letterbox import OutputSize
from yolo_data.support import limits
from yolo_data.support.arguments import FRACTION, at_least, between, one_of

_AS_SIZE = Saved("always", lambda use: use.settings.model.size.label, "image_size")


@dataclass(frozen=True)
class SystemSettings:
    num_workers: int = key(
        20,
        "The number of threads, unless a loader is given one. It is capped at the usable cores, "
        "or at one more for a loader that decodes its images every epoch.",
        at_least(0),
    )
    num_ipus: int = key(
        1,
        "The number of [IPUs](../guides/ipu.md) that the model and its replicas take.",
        at_least(1),
    )


@dataclass(frozen=True)
class AnchorSettings:
    p3width: tuple[float, ...] = key(
        (13, 31, 24, 61),
        "The anchor widths at stride 8, in pixels. Anchors do not scale with the image.",
    )
    p3height: tuple[float, ...] = key((17, 25, 51, 45), "The anchor heights at stride 8.")
    p4width: tuple[float, ...] = key((48, 119, 97, 217), "The anchor widths at stride 16.")
    p4height: tuple[float, ...] = key((102, 96, 189, 184), "The anchor heights at stride 16.")
    p5width: tuple[float, ...] = key((171, 324, 616, 800), "The anchor widths at stride 32.")
    p5height: tuple[float, ...] = key((384, 451, 618, 800), "The anchor heights at stride 32.")


@dataclass(frozen=True)
class ModelSettings:
    image_size: int = key(896, "The output's width and height.", at_least(1), _AS_SIZE)
    image_width: int = key(
        0, "The output's width. If 0, it is `image_size`.", at_least(0), _AS_SIZE
    )
    image_height: int = key(
        0, "The output's height. If 0, it is `image_size`.", at_least(0), _AS_SIZE
    )
    input_channels: int = key(
        3,
        "3 gives RGB images, and 1 gives grey ones. Any other number keeps a file's own "
        "[bands](../guides/deep-images.md#keep-the-bands). Unless it is set, the `channels` of a "
        "`data.yaml` decide.",
        between(1, limits.BANDS),
        IF_CHANGED,
        auto=3,
    )
    micro_batch_size: int = key(1, "The batch size, unless a loader is given one.", at_least(1))
    uint_io: bool = key(True, "Give [images](batch.md) as uint8, and not as floats.")
    precision: str = key(
        "half",
        "On a GPU or IPU, float images are float16 unless this is `single`. `run` also computes "
        "the model in it, and `mixed` keeps the heads in float32.",
        one_of("half", "mixed", "single"),
    )
    mode: str = key(
        "test",
        "`train`, `val`, `test` or `test_inference`, for commands, multimodal pipelines and "
        "IPU options.",
    )
    ipu: bool = key(
        True,
        "If true, `run` uses an IPU when there is one. If false, `Dataset` never gives float16.",
    )
    class_name_path: str = key(
        "configs/class_name.yaml",
        "A file with the model's class names, which also serve a dataset that has none.",
    )

    n_classes: int = key(
        80,
        "The number of classes that YOLOv4-P5 predicts. If a dataset has no class names, "
        "`Dataset` needs its class ids to be below this.",
    )
    activation: str = key("relu", "The model's activation: `mish` or `relu`.")
    normalization: str = key("group", "The model's normalisation: `batch` or `group`.")
    strides: tuple[int, ...] = key((8, 16, 32), "The heads' strides. YOLOv4-P5 takes only these.")
    pipeline_splits: tuple[str, ...] = key(
        (), "The layers at which a new IPU pipeline stage begins.", value_type=LAYER_NAMES
    )
    sharded: bool = key(False, "Train on IPUs with sharded execution, and not with a pipeline.")
    anchors: AnchorSettings = AnchorSettings()

    auto_anchors: bool = key(False, UNUSED)
    anchor_threshold: float = key(4.0, UNUSED)
    recomputation_ckpts: tuple[str, ...] = key((), UNUSED, value_type=LAYER_NAMES)
    max_nlabels_p3: int = key(1800, UNUSED)
    max_nlabels_p4: int = key(1800, UNUSED)
    max_nlabels_p5: int = key(1800, UNUSED)

    @property
    def size(self) -> OutputSize:
        return OutputSize(self.image_width or self.image_size, self.image_height or self.image_size)

    def image_dtype(self, for_accelerator: bool) -> str:
        """Name the dtype of images. A CPU gets no float16, since it is slow there."""
        if self.uint_io:
            return "uint8"
        return "float16" if for_accelerator and self.precision != "single" else "float32"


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
