"""The keys under `system` and `model`: the hardware, a batch's images, and YOLOv4-P5."""

from __future__ import annotations

from dataclasses import dataclass

from yolo_data.config.keys import IF_CHANGED, UNUSED, Saved, at_least, between, key, one_of
from yolo_data.config.values import LAYER_NAMES
from yolo_data.layout.letterbox import OutputSize
from yolo_data.support import limits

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
