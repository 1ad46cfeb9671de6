"""What the loaders hand out. Pickled batches name this module, so its classes stay in it."""

from __future__ import annotations

import functools
from collections import namedtuple
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Sequence, Sized

import torch

from yolo_data.batch import adapters
from yolo_data.batch.drawing import draw_sheet
from yolo_data.batch.framing import Framing, has_flat_borders, letterboxes_for_corners, warps
from yolo_data.batch.replacing import replaced
from yolo_data.batch.task_methods import FIELDS_OF_TASK, METHODS
from yolo_data.config import Config, Settings, loader_settings
from yolo_data.errors import DataError
from yolo_data.layout.levels import USUAL_FORM, ImageForm
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.support.wording import quoted

if TYPE_CHECKING:
    from PIL import Image

    from yolo_data.index import Index


class _Fields(NamedTuple):
    images: torch.Tensor  # (B, C, H, W), RGB, grey or bands: uint8, or floats
    labels: torch.Tensor  # (B, max_bbox, 5) float32: class, cx, cy, w, h; then rows of zeros
    sizes: torch.Tensor  # (B, 2) int64, the original width and height of the leading image
    indices: torch.Tensor  # (B,) int64, that image's place in the index, or -1 for a filler


class Batch(_Fields):
    """Tensors of fixed shape. A batch belongs to the caller, and is never overwritten.

    `images` is (B, C, H, W). `labels` is (B, max_bbox, 5): a class, and cx, cy, w, h as fractions,
    and then rows of zeros. Its classes start at 1 in train mode, so prefer `classes()`, `corners()`
    and `mask()`. `sizes` and `indices` are each leading image's width and height, and its place in
    `loader.index`. A task adds `masks`, `keypoints` or `oriented`. To make one from loose tensors,
    use `Batch.of`.
    """

    __slots__ = ()
    drawn_size: ClassVar[tuple[int, ...]] = ()  # As in `Framing`.

    def __init__(self, images: Any, labels: Any, sizes: Any, indices: Any) -> None:
        """Every batch that we make is of a subclass, which knows how its tensors are meant."""
        if type(self) is Batch:
            raise DataError(
                "Tensors alone do not say whether classes start at 0 or 1, or how the images were "
                "made. Use batch.replace(...), or Batch.of(*tensors, mode=..., cfg=...)."
            )

    @property
    def first_class(self) -> int:
        """The number of the first class in `labels`: 1 in train mode, 0 in test mode."""
        return 0

    @property
    def fit(self) -> str:
        """How the images were brought to their size: `"letterbox"` or `"stretch"`."""
        return "letterbox"

    @property
    def is_warped(self) -> bool:
        """Whether augmentation has moved or mixed the pictures. Colours alone do not count."""
        return False

    @property
    def mean(self) -> tuple[float, ...]:
        """What was subtracted from float images that went from 0 to 1. It is empty for nothing."""
        return ()

    @property
    def std(self) -> tuple[float, ...]:
        """What they were then divided by, if anything."""
        return ()

    def mask(self) -> torch.Tensor:
        """Return (B, max_bbox) booleans, true for the rows that hold a box."""
        return self.labels[..., 3] > 0

    def classes(self) -> torch.Tensor:
        """Return (B, max_bbox) int64 classes from 0 in either mode, and -1 for padding."""
        return torch.where(self.mask(), self.labels[..., 0].long() - self.first_class, -1)

    def corners(self) -> torch.Tensor:
        """Return (B, max_bbox, 4) x0, y0, x1, y1 in pixels of `images`, and zeros for padding."""
        height, width = self.images.shape[-2:]
        cx, cy, w, h = self.labels[..., 1:].unbind(-1)
        x0, x1 = (cx - w / 2).clamp(min=0) * width, (cx + w / 2).clamp(max=1) * width
        y0, y1 = (cy - h / 2).clamp(min=0) * height, (cy + h / 2).clamp(max=1) * height
        return torch.stack([x0, y0, x1, y1], -1)

    def to_original(self, corners: torch.Tensor | None = None) -> torch.Tensor:
        """Map (B, n, 4) corners from pixels of `images` to pixels of the original images.

        The default is this batch's own boxes. The result is float32 and clipped to each image. It
        raises DataError for a batch that `is_warped`.
        """
        corners = self.corners() if corners is None else corners
        if corners.ndim != 3 or corners.shape[::2] != (len(self.sizes), 4):
            raise ValueError(f"corners must be ({len(self.sizes)}, n, 4), not {[*corners.shape]}.")
        near, fitted, original = letterboxes_for_corners(self, corners.device)
        return ((corners.float() - near) / fitted).clamp(0, 1) * original

    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """Return the batch on another device."""
        device = torch.device(device)
        return type(self)._make(tensor.to(device, non_blocking=non_blocking) for tensor in self)

    def replace(self, **fields: torch.Tensor) -> Batch:
        """Return the batch with some other tensors, as in `batch.replace(images=blurred)`.

        Images of another size count as resized, and the other fields follow them. Images that come
        with other boxes count as warped. If a field cannot follow, it raises DataError.
        """
        return with_framing(*replaced(self, fields))

    @staticmethod
    def of(*tensors: torch.Tensor, mode: str, cfg: Config | None = None) -> Batch:
        """Make a batch of `images`, `labels`, `sizes` and `indices`, such as a Dataset's.

        Args:
            tensors: Those four, and then the field of `dataset.task`, if it has one.
            mode: That of whatever made the labels, since classes start at 1 in train mode.
            cfg: Its config. Without it, images that are not letterboxed count as warped.
        """
        settings = _default_settings() if cfg is None else loader_settings(cfg)
        names = (*Batch._fields, *FIELDS_OF_TASK[settings.dataset.task])
        if len(tensors) != len(names):
            raise DataError(
                f"With this cfg, a batch has the tensors {', '.join(names)}. There are "
                f"{len(tensors)}."
            )
        is_training = checked_mode(mode) == "train"
        framing = Framing(is_warped=warps(settings.saved(is_training)))
        fields = dict(zip(names, tensors))
        batch = batch_of(names, is_training, fields, settings.image_form, framing)
        return _checked_against_default(batch) if cfg is None else batch

    def draw(self, names: Sequence[str] | None = None, count: int = 16) -> Image.Image:
        """Return a picture of the first `count` samples with their labels. A notebook shows it.

        `names` are those of the classes, as in `loader.index.names`. The default is their numbers.
        """
        if not (self.indices >= 0).any():
            raise DataError("There is nothing to draw, since the batch holds only fillers.")
        numbers = range(int(self.classes().max()) + 1)
        shown = numbers if names is None else names
        if not isinstance(shown, Sized) or len(shown) < len(numbers):
            raise DataError(f"names must list {len(numbers)} classes or more, not {quoted(names)}.")
        count = whole_number("count", count, 1)
        return draw_sheet([self], [str(shown[number]) for number in numbers], count)

    def __repr__(self) -> str:
        fields = (f"{name}={_outline(tensor)}" for name, tensor in zip(self._fields, self))
        return f"{type(self).__name__}({', '.join(fields)})"

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows."""
        return self.draw()._repr_png_() if (self.indices >= 0).any() else None

    def to_transformers(self, model_type: str = "detr") -> dict[str, Any]:
        """Return `pixel_values`, `pixel_mask` and `labels` for Hugging Face's DETR family.

        Fillers are dropped. Images are floats from 0 to 1, or as `dataset.mean` and `std` have
        normalised them. In test mode each image moves to the top left corner, its border is masked,
        and its boxes are fractions of the image without that border. A task's field is in `labels`.

        Args:
            model_type: The model's `config.model_type`. For one that ignores `pixel_mask`, such as
                RT-DETR, boxes are fractions of the image with its border.
        """
        return adapters.for_transformers(self, model_type)

    def to_torchvision(self) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
        """Return the images and targets that torchvision's detectors take, without fillers.

        Images are float32 from 0 to 1. A target holds `boxes` (corners in pixels), `labels` (from
        1 in either mode, since 0 is the background) and `image_id` (the place in the index). For
        `segment` it also holds `masks` at the images' size, and for `pose`, `keypoints` in pixels.
        For `obb` it holds `oriented`.
        """
        return adapters.for_torchvision(self)

    def to_ultralytics(self, index: Index | None = None) -> dict[str, Any]:
        """Return the dictionary that Ultralytics' trainer, loss and validator read.

        Fillers are dropped. With the loader's `index`, `im_file` holds paths, and not numbers. A
        batch that `is_warped` has no `ori_shape` and no `ratio_pad`.
        """
        return adapters.for_ultralytics(self, index)


@functools.lru_cache(maxsize=None)  # They come from a file, and a loop asks for every batch.
def _default_settings() -> Settings:
    return loader_settings(None)


def _checked_against_default(batch: Batch) -> Batch:
    """The images may show that they are not from the default recipe."""
    images = batch.images
    if images.is_floating_point() and ((images < 0) | (images > 1)).any():
        raise DataError("The images do not run from 0 to 1. Pass Batch.of the cfg that made them.")
    if batch.is_warped or has_flat_borders(batch):
        return batch
    return with_framing(batch, Framing(is_warped=True))


def _outline(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return repr(tensor)
    place = "" if tensor.device.type == "cpu" else f" on {tensor.device}"
    return f"{str(tensor.dtype).partition('.')[2]}{list(tensor.shape)}{place}"


class TrainBatch(Batch):
    """The class carries `first_class`, so that it survives pickling without a fifth field."""

    __slots__ = ()

    @property
    def first_class(self) -> int:
        return 1


def batch_of(
    names: tuple[str, ...],
    is_training: bool,
    tensors: dict[str, Any],
    form: Any = USUAL_FORM,
    framing: Any = (),
) -> Batch:
    kind = _batch_class(names, is_training, ImageForm(*form), Framing(*framing))
    return kind._make(tensors[name] for name in names)


def _refuse_rounded_labels(batch: Batch, *_: Any, **__: Any) -> None:
    """Trainers cast a named tuple's tensors, and then call its class."""
    if getattr(batch.labels, "dtype", None) == torch.bfloat16:
        raise DataError(
            "The labels were cast to bfloat16, which shifts boxes by pixels and changes classes "
            "above 256. Use a mixed precision, such as Lightning's bf16-mixed."
        )


def with_framing(batch: Batch, framing: Framing) -> Batch:
    form = [getattr(batch, name) for name in ImageForm._fields]
    return batch_of(batch._fields, batch.first_class == 1, batch._asdict(), form, framing)


@functools.lru_cache(maxsize=None)
def _batch_class(
    names: tuple[str, ...], is_training: bool, form: ImageForm, framing: Framing
) -> type[Batch]:
    """The class carries all but the tensors. Further fields give a wider tuple."""
    usual = TrainBatch if is_training else Batch

    def reduce(batch: Batch) -> tuple[Any, ...]:
        return batch_of, (names, is_training, batch._asdict(), tuple(form), tuple(framing))

    bases = (namedtuple(usual.__name__, names), *filter(None, map(METHODS.get, names)), usual)
    members = {
        "__slots__": (),
        "__init__": _refuse_rounded_labels,
        "__reduce__": reduce,
        "__repr__": usual.__repr__,
        "__doc__": Batch.__doc__,
    }
    return type(usual.__name__, bases, {**members, **form._asdict(), **framing._asdict()})
