"""The keys under `dataset` and `multimodal`: what is read, and how it is cached and augmented."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from yolo_data.config.keys import (
    AS_CLOSING_EPOCH,
    AS_MAX_BBOX,
    BOOL_OR_WORD,
    CLASS_CHOICE,
    IF_AUGMENTING,
    IF_AUGMENTING_AND_CHANGED,
    IF_CHANGED,
    VALUE_RANGE,
    Saved,
    key,
    saved_if,
)
from yolo_data.layout.letterbox import FILL
from yolo_data.layout.levels import WHOLE_TYPE, ValueRange
from yolo_data.storage.retries import DEFAULT_SECONDS
from yolo_data.support import limits
from yolo_data.support.arguments import (
    FRACTION,
    POSITIVE_FRACTION,
    Range,
    at_least,
    below,
    between,
    one_of,
)

GROUP_KINDS = ("auto", "files", "folders")
SMALLEST_CROP = 0.3  # Of each side, in `iou_crop`.
MOST_OVERLAP = 0.9  # Each pixel then lies in a hundred tiles.
OUTLINES = "outlines"  # What shapes are read for, where the task itself needs none.
_CACHE_KINDS = one_of(False, True, "auto", "ram", "disk", "device")
_CACHE_DATA = "Keep this split's decoded images in a [cache](caches.md#pixel-caches)."
_CACHE_PATH = "The folder for this split's [caches](caches.md), in place of the usual one."
_IF_CUTOUT = saved_if("with cutout", lambda use: use.augments and use.settings.dataset.train.cutout)
_IF_SEGMENT = saved_if("for `segment`", lambda use: use.settings.dataset.task == "segment")


def _probability(meaning: str, is_strong: bool = False) -> Any:
    """Declare the probability of an augmentation that is off by default."""
    return key(0.0, meaning, FRACTION, IF_AUGMENTING_AND_CHANGED, is_strong=is_strong)


def _saved_by_the_loader(wording: str, if_absent: str) -> Saved:
    """For a key whose effect depends on the dataset. `engine/identity.py` makes its entry."""
    return Saved(wording, lambda use: None, if_absent=if_absent)


def _is_zoom_range(ends: tuple[float, ...]) -> bool:
    return not ends or (len(ends) == 2 and 0 < ends[0] <= ends[1] <= 10)


def _is_value_range(ends: ValueRange) -> bool:
    return isinstance(ends, str) or not ends or (len(ends) == 2 and ends[0] < ends[1])


@dataclass(frozen=True)
class TrainSettings:
    file: str = key("train2017.txt", "A [list of the training images](datasets.md#what-to-name).")
    cache_data: bool | str = key("auto", _CACHE_DATA, _CACHE_KINDS, value_type=BOOL_OR_WORD)
    cache_path: str = key("", _CACHE_PATH)
    balance_classes: bool = key(
        False,
        "Draw images of rare classes [more "
        "often](../guides/choosing-data.md#draw-some-images-more-often).",
        saved=saved_if("in train mode, if on", lambda use: use.is_training and use.value),
    )
    block_size: int = key(
        512,
        "How many decoded images are held at a time. The images of a mosaic come from one block, "
        "so a smaller block takes less memory and gives other samples.",
        at_least(4),
        IF_AUGMENTING_AND_CHANGED._replace(
            wording="with tiles or `shuffle: shards`; otherwise with `data_aug`, if changed"
        ),
    )
    shuffle: str = key(
        "images",
        "`images` shuffles the whole dataset. `shards` [reads a few shards at a time]"
        "(storage.md#the-shard-order).",
        one_of("images", "shards"),
        saved_if("in train mode, if changed", lambda use: use.is_training and use.is_changed),
    )
    # Every key that is declared after this one counts as an augmentation.
    data_aug: bool = key(False, "Augment in train mode. The keys below need it.")

    mosaic_probability: float = key(
        1.0,
        "The fraction of samples that are mosaics, with `dataset.mosaic`. The others show one "
        "image.",
        FRACTION,
        saved_if(
            "with mosaic, if between 0 and 1",
            lambda use: use.augments and use.settings.dataset.mosaic and 0 < use.value < 1,
        ),
        is_strong=True,
    )
    mosaic_jitter: float = key(
        0.0,
        "Move the mosaic's centre by up to this fraction of the output.",
        FRACTION,
        IF_AUGMENTING,
    )
    close_mosaic: int = key(
        0,
        "Turn off mosaic, mixup, copy-paste, cutmix, `photometric`, `zoom_out` and `iou_crop` "
        "for this many epochs at the end of `training.epochs`. They stay off after that, and "
        "after a resume.",
        at_least(0),
        AS_CLOSING_EPOCH,
    )
    perspective: float = key(
        0.0,
        "Tilt the picture. This bounds two entries in the bottom row of the warp's matrix, and "
        "0.001 is already strong.",
        between(0, 0.01),
        IF_AUGMENTING,
    )
    degrees: float = key(
        0.0, "Rotate by up to this many degrees, either way.", between(0, 360), IF_AUGMENTING
    )
    # A scale of 1 or a shear of 45 degrees can flatten the picture to a point or a line.
    scale: float = key(0.5, "Zoom by a factor of 1 ± this.", below(1), IF_AUGMENTING)
    zoom_range: tuple[float, ...] = key(
        (),
        "Zoom by a factor from `[low, high]`, in place of 1 ± `scale`.",
        Range(_is_zoom_range, "[low, high] with 0 < low <= high <= 10"),
        IF_AUGMENTING_AND_CHANGED,
    )
    zoom_out: float = _probability(
        "The probability of [putting an image on a canvas](augmentation.md#the-detr-recipe) up to "
        "four times as wide and high.",
        is_strong=True,
    )
    iou_crop: float = _probability(
        "The probability of SSD's [random crop](augmentation.md#the-detr-recipe) around the boxes.",
        is_strong=True,
    )
    shear: float = key(0.0, "Shear each axis by up to this many degrees.", below(45), IF_AUGMENTING)
    translate: float = key(
        0.5, "Shift each axis by up to this fraction of the output.", FRACTION, IF_AUGMENTING
    )
    flipud: float = key(0.0, "The probability of a vertical flip.", FRACTION, IF_AUGMENTING)
    fliplr: float = key(
        0.5,
        "The probability of a horizontal flip. Unless you set it, it is 0 for [classes that are "
        "named left and right](augmentation.md#classes-with-a-side).",
        FRACTION,
        IF_AUGMENTING,
        auto=0.5,
    )
    rot90: float = _probability("The probability of a turn by 90, 180 or 270 degrees.")
    mixup: float = _probability(
        "The probability of blending in a second picture, which has its own images and its own "
        "warp. Its weight is drawn from Beta(32, 32). The boxes of both stay.",
        is_strong=True,
    )
    copy_paste: float = _probability(
        "The probability of [pasting objects](augmentation.md#copy-paste-and-cutmix) from another "
        "image.",
        is_strong=True,
    )
    copy_paste_mode: str = key(
        "other",
        "`other` pastes objects from another image. `mirror` pastes mirror images of the "
        "sample's own objects, and `copy_paste` is then the fraction to paste.",
        one_of("other", "mirror"),
        IF_AUGMENTING_AND_CHANGED,
    )
    cutmix: float = _probability(
        "The probability of pasting a rectangle of another image.", is_strong=True
    )
    hsv_h_gain: float = key(
        0.5, "Multiply the hue by 1 ± this. Hue wraps around.", FRACTION, IF_AUGMENTING
    )
    hsv_s_gain: float = key(0.5, "Multiply the saturation by 1 ± this.", FRACTION, IF_AUGMENTING)
    hsv_v_gain: float = key(
        0.5,
        "Multiply the brightness by 1 ± this. An image that is not RGB takes only this gain.",
        FRACTION,
        IF_AUGMENTING,
    )
    photometric: float = _probability(
        "The probability of each step of SSD's [photometric distortion]"
        "(augmentation.md#the-detr-recipe).",
        is_strong=True,
    )
    gray: float = _probability("The probability of turning a sample grey.")
    bgr: float = _probability("The probability of swapping red and blue.")

    cutout: float = _probability("The probability of [painting patches](augmentation.md#cutout).")
    cutout_scales: tuple[float, ...] = key(
        (0.5, *[0.25] * 2, *[0.125] * 4, *[0.0625] * 8, *[0.03125] * 16),
        "Each number gives one patch, whose sides are below that fraction of the output's.",
        Range(
            lambda scales: len(scales) > 0 and all(0 < scale <= 1 for scale in scales),
            "one or more numbers above 0 and at most 1",
        ),
        _IF_CUTOUT,
    )
    # Graphcore's app never reads the next two keys, so its files may hold any value there.
    cutout_obscured_pct: float = key(
        0.6,
        "Drop a box if one patch covers this fraction of it or more.",
        FRACTION,
        _IF_CUTOUT,
        is_checked_late=True,
    )
    cutout_scaled_treshold: float = key(
        0.3,
        "Only a patch with a scale above this can drop a box. The spelling is Graphcore's.",
        FRACTION,
        _IF_CUTOUT,
        is_checked_late=True,
    )

    min_box_side: float = key(
        2.0,
        "Drop a box unless both its sides are longer than this many output pixels.",
        at_least(0),
        IF_AUGMENTING,
    )
    max_box_aspect: float = key(
        20.0,
        "Drop a box if its long side is this many times its short side, or more.",
        Range(lambda value: value > 1, "above 1"),
        IF_AUGMENTING,
    )
    min_box_visible: float = key(
        0.2,
        "Drop a box unless more than this fraction of its area on the canvas is still in the "
        "picture.",
        below(1),
        IF_AUGMENTING,
    )

    @property
    def zooms(self) -> tuple[float, ...]:
        """The least and the largest zoom of the warp."""
        return self.zoom_range or (1 - self.scale, 1 + self.scale)

    @property
    def slants(self) -> bool:
        """Whether the warp can turn an upright box into another shape."""
        return bool(self.degrees or self.shear or self.perspective)

    @property
    def detail(self) -> float:
        """How many source pixels are kept along each axis for each pixel of the fitted image."""
        return max((1, *self.zoom_range)) / (SMALLEST_CROP if self.iou_crop else 1)


@dataclass(frozen=True)
class TestSettings:
    file: str = key("val2017.txt", "A [list of the validation images](datasets.md#what-to-name).")
    annotation: str = key("instances_val2017.json", "The COCO annotation file of the split `val`.")
    image: str = key(
        "",
        "The path or URL of the image that `test_inference` repeats. If empty, an image is "
        "generated.",
    )
    cache_data: bool | str = key(False, _CACHE_DATA, _CACHE_KINDS, value_type=BOOL_OR_WORD)
    cache_path: str = key("", _CACHE_PATH)
    data_aug: bool = key(False, "Augment in test mode, with the strengths in `dataset.train`.")


@dataclass(frozen=True)
class DatasetSettings:
    name: str = key("coco", "The [subfolder](datasets.md#what-to-name) that holds the dataset.")
    # Its choices are the rows of `reading/formats/table.py`, and are checked when a dataset opens.
    format: str = key("auto", "The format of the labels, for a folder that holds several.")
    box_format: str = key(
        "xywh",
        "What the four numbers of a `bbox` are in `metadata.jsonl`, Parquet or a shard's JSON: "
        "a corner and a size, or two corners.",
        one_of("xywh", "xyxy"),
    )
    task: str = key(
        "detect",
        "What a batch holds [beside the boxes](../guides/masks-and-poses.md): nothing, masks, "
        "keypoints or oriented boxes.",
        one_of("detect", "segment", "pose", "obb"),
        IF_CHANGED,
    )
    mask_ratio: int = key(
        4, "The images are this many times as wide and high as the masks.", at_least(1), _IF_SEGMENT
    )
    mask_margin: float = key(
        0.0,
        "Grow each mask by this many output pixels. It is for validators whose own true masks "
        "are too large, as Ultralytics' are.",
        between(0, 2),
        IF_CHANGED,
    )
    mask_layout: str = key(
        "overlap",
        "`overlap` gives a sample one map of its objects' numbers. `planes` gives each object a "
        "mask of its own.",
        one_of("overlap", "planes"),
        _IF_SEGMENT,
    )
    missing_outlines: str = key(
        "refuse",
        "For `segment` and `obb`, what becomes of [objects without an outline]"
        "(shapes.md#objects-without-an-outline). `box` takes their boxes, and `drop` leaves them "
        "out.",
        one_of("refuse", "box", "drop"),
    )
    tight_boxes: bool = key(
        True,
        "Where a sample is rotated, sheared, tilted or tiled, take each box from [what is left of "
        "its outline](shapes.md#boxes-that-follow-their-outlines).",
        saved=_saved_by_the_loader("if it changes a box", if_absent="false"),
    )
    flip_idx: tuple[float, ...] = key(
        (),
        "For each keypoint, the index of its partner in a mirror image. It overrides the "
        "dataset's own list.",
    )
    classes: tuple[Any, ...] = key(
        (),
        "[Keep only these classes](../guides/choosing-data.md), in this order. A mapping renames "
        "or merges them.",
        value_type=CLASS_CHOICE,
    )
    fraction: float = key(1.0, "Use this fraction of the images of every split.", POSITIVE_FRACTION)
    val_fraction: float = key(
        0.0, "Take this fraction of `train` as `val`, in place of the dataset's own.", below(1)
    )
    val_groups: str = key(
        "auto",
        "Which images `val_fraction` [keeps on one side]"
        "(../guides/choosing-data.md#make-a-validation-split).",
        one_of(*GROUP_KINDS),
        _saved_by_the_loader("if it moves an image", if_absent="files"),
    )
    empty_images: bool = key(
        True, "Keep the images without a box, in every split. `--no-empty` turns it off."
    )
    train_on_val: bool = key(
        False, "Let train mode read validation data, such as a mix of train and val."
    )
    tile_size: int = key(
        0,
        "Cut the images into [tiles](../guides/large-images.md) of this many pixels on a side. "
        "0 turns tiling off.",
        Range(
            lambda value: value == 0 or value >= limits.SMALLEST_TILE,
            f"0, or at least {limits.SMALLEST_TILE}",
        ),
    )
    tile_overlap: float = key(
        0.2, "The fraction of a tile that it shares with its neighbour.", between(0, MOST_OVERLAP)
    )
    tile_empty_share: float = key(
        1.0, "The largest share of the training tiles that may be without a box.", FRACTION
    )
    empty_tiles_by_path: bool = key(
        False,
        "Let `tile_empty_share` choose tiles by each image's path, as release 0.3.0 did, and not "
        "by its bytes.",
        saved=_saved_by_the_loader("if it changes the tiles", if_absent="true"),
    )
    skip_unsupported: bool = key(
        False, "Go on without compressed shards, and without images that need another package."
    )
    strict: bool = key(False, "Refuse a dataset that has any [note](datasets.md).")
    allow_lost_classes: bool = key(
        False,
        "Train even if the box filter [removes nearly all of a common class]"
        "(../guides/large-images.md).",
    )
    max_bbox_per_scale: int = key(
        90,
        "The number of rows in a sample's labels. Unless you set it, it [rises to what the "
        "dataset needs](batch.md#the-number-of-rows). If you do, a sample with more boxes keeps "
        "its largest.",
        at_least(1),
        AS_MAX_BBOX,
        auto=300,
    )
    fit: str = key(
        "letterbox",
        "`letterbox` keeps an image's proportions and adds a border. `stretch` fills the output.",
        one_of("letterbox", "stretch"),
        IF_CHANGED,
    )
    fill: int = key(FILL, "The grey level of the border.", between(0, 255), IF_CHANGED)
    value_range: ValueRange = key(
        (),
        "The [values](../guides/deep-images.md#keep-the-contrast) that become black and white. "
        "By default, deep images get the range of their train split. `image` stretches each image "
        "by its own percentiles, and `type` takes the whole range of its type.",
        Range(_is_value_range, "[low, high] with low below high, image or type"),
        Saved(
            "unless it is `type`",
            lambda use: use.settings.levels.value_range or None,
            if_absent=WHOLE_TYPE,
        ),
        VALUE_RANGE,
    )
    mean: tuple[float, ...] = key(
        (),
        "Subtract this from float images that go from 0 to 1. Give one number, or one per channel.",
        saved=IF_CHANGED,
    )
    std: tuple[float, ...] = key(
        (),
        "Then divide them by this.",
        Range(lambda values: all(value > 0 for value in values), "numbers above 0"),
        IF_CHANGED,
    )
    mosaic: bool = key(
        False,
        "Join four images in each sample. It needs `data_aug`.",
        saved=Saved(
            "always",
            lambda use: (
                use.augments and use.value and use.settings.dataset.train.mosaic_probability > 0
            ),
        ),
    )
    color: bool = key(
        False,
        "Change hue, saturation and brightness. It needs `data_aug`.",
        saved=Saved("always", lambda use: use.augments and use.value),
    )
    gpu_decode: bool = key(
        True, "Decode JPEGs [on the GPU](../guides/gpu.md), if the `gpu` extra is installed."
    )
    trust_cache: bool = key(
        False, "Use the [label cache](caches.md) without checking whether files have changed."
    )
    storage_timeout: float = key(
        DEFAULT_SECONDS,
        "For how many seconds a read that fails or hangs is [tried again](storage.md#failures). "
        "The download of an archive has [its own rules](datasets.md#archives).",
        Range(lambda value: value > 0, "above 0"),
    )
    cache_budget_gb: float = key(
        0.0,
        "The largest size of each pixel cache. If 0, it is 40% of the free space, or a quarter for "
        "`auto`.",
        at_least(0),
    )
    train: TrainSettings = TrainSettings()
    test: TestSettings = TestSettings()

    def split(self, is_training: bool) -> TrainSettings | TestSettings:
        return self.train if is_training else self.test

    def needs_shapes(self, is_training: bool) -> bool:
        """Say whether the task or copy-paste works on a split's outlines or keypoints."""
        pastes = self.train.copy_paste and self.split(is_training).data_aug
        return self.task != "detect" or bool(pastes)

    def shapes_for(self, is_training: bool) -> str:
        """Return the task that a split's shapes are read for, or "" if its boxes are enough."""
        if self.task != "detect":
            return self.task
        slants = self.train.slants and self.split(is_training).data_aug
        tightens = self.tight_boxes and (slants or self.tile_size)
        return OUTLINES if tightens or self.needs_shapes(is_training) else ""

    def given(self, name: str) -> Any:
        """Return the value of a key such as `train.file`, or None if it is the default or empty."""
        value, default = (attrgetter(name)(section) for section in (self, DatasetSettings()))
        return value if value and value != default else None


@dataclass(frozen=True)
class MultimodalSettings:
    pipeline: str = key("", "The name of a [multimodal pipeline](../guides/multimodal.md).")
    features: str = key("", "The path of its region features.")
    tokenizer: str = key(
        "google-bert/bert-base-uncased", "A Hugging Face name or folder, `clip` or `clip-fast`."
    )
    token_mask_prob: float = key(0.1, "The fraction of dialog tokens to mask.", FRACTION)
    region_mask_prob: float = key(0.15, "The fraction of regions to mask.", FRACTION)
    max_tokens: int = key(
        256, "The maximum number of tokens per sample, with CLS and SEP.", at_least(2)
    )
    max_regions: int = key(37, "The maximum number of regions per sample.", at_least(1))
    max_masked: int = key(40, "The maximum number of region targets per sample.", at_least(1))
    max_captions: int = key(
        5,
        "The maximum number of captions per image in test mode. In train mode each caption is a "
        "sample.",
        at_least(1),
    )
    overflow: str = key(
        "error",
        "What happens to a sample that is past a limit. The included configs use `truncate`.",
        one_of("error", "truncate"),
    )
