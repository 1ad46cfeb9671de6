"""`Batch`, and how one is made."""

from __future__ import annotations

import functools
import math
from collections import namedtuple
from typing import Any, Callable, Mapping, Sequence, Sized

import torch
from PIL import Image
from torch import Tensor

from yolo_data.batch.adapters import for_torchvision, for_transformers, for_ultralytics
from yolo_data.batch.drawing import draw_sheet
from yolo_data.batch.fields import FIELD_OF_TASK, BatchFields, BatchInfo, map_tensors, size_of
from yolo_data.batch.framing import (
    has_flat_borders,
    keypoints_in_pixels,
    letterboxes,
    letterboxes_for_corners,
    oriented_corners,
    oriented_in_original,
    rendered_letterboxes,
    warps,
)
from yolo_data.batch.masks import real_masks, resampled, resize_nearest, separate_masks
from yolo_data.config import Config, Settings, loader_settings
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.support.arguments import checked_mode, whole_number
from yolo_data.support.wording import quoted

_ROUNDING = 1e-5  # Of a box that has been through another library's coordinates.


class Batch(BatchFields):
    """Tensors of fixed shape. A batch belongs to the caller, and is never overwritten.

    `images` is (B, C, H, W). `labels` is (B, max_bbox, 5): a class, and cx, cy, w, h as fractions,
    and then rows of zeros. Its classes start at 1 in train mode, so prefer `classes()`, `corners()`
    and `mask()`. `sizes` and `indices` are each leading image's width and height, and its position
    in `loader.index`. A task adds `masks`, `keypoints` or `oriented`. To make a batch from loose
    tensors, use `Batch.of`.
    """

    __slots__ = ()
    _replace: Callable[..., Batch]  # That of the named tuple, which checks nothing.

    def __new__(cls, images: Any, labels: Any, sizes: Any, indices: Any, *_: Any) -> Batch:
        """The class of a real batch overrides this, so `type(batch)(*tensors)` works."""
        raise DataError(
            "Tensors alone do not say whether classes start at 0 or 1, or how the images were "
            "made. Use batch.replace(...), or Batch.of(*tensors, mode=..., cfg=...)."
        )

    def __init__(
        self, images: Any, labels: Any, sizes: Any, indices: Any, *_: Any, **__: Any
    ) -> None:
        # Trainers cast a named tuple's tensors, and then call its class.
        if getattr(labels, "dtype", None) == torch.bfloat16:
            raise DataError(
                "The labels were cast to bfloat16, which shifts boxes by pixels and changes "
                "classes above 256. Use a mixed precision, such as Lightning's bf16-mixed."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return make_batch, (self._asdict(), self.info)

    def to_original(self, corners: Tensor | None = None) -> Tensor:
        """Map (B, n, 4) corners from pixels of `images` to pixels of the original images.

        The default is this batch's boxes. The result is float32 and clipped to each image. It
        raises DataError for a batch that `is_warped`.
        """
        corners = self.corners() if corners is None else corners
        if corners.ndim != 3 or corners.shape[::2] != (len(self.sizes), 4):
            raise ValueError(f"corners must be ({len(self.sizes)}, n, 4), not {[*corners.shape]}.")
        corner, fitted, original = letterboxes_for_corners(self, corners.device)
        return ((corners.float() - corner) / fitted).clamp(0, 1) * original

    def instance_masks(self) -> Tensor:
        """Return (B, max_bbox, h, w) booleans, one mask for each row of `labels`."""
        rows = self.masks if self.masks.ndim == 4 else self.labels
        return separate_masks(self.masks, rows.shape[1])

    def masks_to_original(self, masks: Sequence[Tensor] | Tensor | None = None) -> list[Tensor]:
        """Return for each sample (n, H, W) booleans at the size of its original image.

        `masks` holds for each sample (n, h, w) booleans or probabilities, which span the whole of
        `images` at any resolution. The default is the batch's masks, without the padding. Like
        `to_original`, it refuses a batch that `is_warped`.
        """
        masks = real_masks(self) if masks is None else masks
        if len(masks) != len(self.sizes) or any(planes.ndim != 3 for planes in masks):
            raise ValueError(f"masks must hold {len(self.sizes)} tensors of the shape (n, h, w).")
        if any(len(planes) > 0 and 0 in planes.shape[1:] for planes in masks):
            raise ValueError("A mask must have at least one pixel.")
        boxes = (pair[:, 0].tolist() for pair in rendered_letterboxes(self, torch.device("cpu")))
        size = self.info.rendered_size or size_of(self)
        return [resampled(planes, size, *box) for planes, *box in zip(masks, *boxes)]

    def keypoints_to_original(self, keypoints: Tensor | None = None) -> Tensor:
        """Map (B, n, K, 2 or 3) keypoints from pixels of `images` to pixels of the originals.

        The default is the batch's keypoints, of which those that are not labelled stay zeros.
        """
        if keypoints is None or keypoints is self.keypoints:  # Those are fractions.
            pixels = keypoints_in_pixels(self)
            return torch.where(pixels[..., 2:] > 0, self.keypoints_to_original(pixels), pixels)
        if keypoints.ndim != 4 or len(keypoints) != len(self.sizes) or keypoints.shape[3] < 2:
            raise ValueError(
                f"keypoints must be ({len(self.sizes)}, n, K, 2 or 3), not {[*keypoints.shape]}."
            )
        corner, fitted, original = (pair[:, None] for pair in letterboxes(self, keypoints.device))
        points = (keypoints[..., :2].float() - corner) / fitted * original
        return torch.cat([points, keypoints[..., 2:].float()], -1)

    def oriented_corners(self, oriented: Tensor | None = None) -> Tensor:
        """Return the (B, n, 4, 2) corners of (B, n, 5) oriented boxes, by default the batch's."""
        return oriented_corners(self.oriented if oriented is None else oriented)

    def oriented_to_original(self, oriented: Tensor | None = None) -> Tensor:
        """Map (B, n, 5) oriented boxes from pixels of `images` to pixels of the originals."""
        if oriented is None:
            return self.oriented_to_original(self.oriented) * self.mask()[..., None]
        if oriented.ndim != 3 or oriented.shape[::2] != (len(self.sizes), 5):
            raise ValueError(
                f"oriented must be ({len(self.sizes)}, n, 5), not {[*oriented.shape]}."
            )
        return oriented_in_original(oriented, letterboxes(self, oriented.device))

    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """Return the batch on another device."""
        device = torch.device(device)
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def replace(self, **fields: Tensor) -> Batch:
        """Return the batch with some other tensors, as in `batch.replace(images=blurred)`.

        Images of another size count as resized, and the other fields follow them. Images that come
        with other boxes count as warped. If a field cannot follow, it raises DataError.
        """
        return _replace_fields(self, fields)

    @staticmethod
    def of(*tensors: Tensor, mode: str, cfg: Config | None = None) -> Batch:
        """Make a batch of `images`, `labels`, `sizes` and `indices`, such as a Dataset's.

        Args:
            tensors: Those four, and then the field of `dataset.task`, if it has one.
            mode: That of whatever made the labels, since classes start at 1 in train mode.
            cfg: Its config. Without it, images that are not letterboxed count as warped.
        """
        settings = _default_settings() if cfg is None else loader_settings(cfg)
        names = list(Batch._fields)
        if settings.dataset.task in FIELD_OF_TASK:
            names.append(FIELD_OF_TASK[settings.dataset.task])
        if len(tensors) != len(names):
            raise DataError(
                f"With this cfg, a batch has the tensors {', '.join(names)}. There are "
                f"{len(tensors)}."
            )
        is_training = checked_mode(mode) == "train"
        info = BatchInfo(is_training, settings.image_form, warps(settings.saved(is_training)))
        batch = make_batch(dict(zip(names, tensors)), info)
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
        fields = (f"{name}={_describe(tensor)}" for name, tensor in zip(self._fields, self))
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
        return for_transformers(self, model_type)

    def to_torchvision(self) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        """Return the images and targets that torchvision's detectors take, without fillers.

        Images are float32 from 0 to 1. A target holds `boxes` (corners in pixels), `labels` (from
        1 in either mode, since 0 is the background) and `image_id` (the position in the index).
        For `segment` it also holds `masks` at the images' size, and for `pose`, `keypoints` in
        pixels. For `obb` it holds `oriented`.
        """
        return for_torchvision(self)

    def to_ultralytics(self, index: Index | None = None) -> dict[str, Any]:
        """Return the dictionary that Ultralytics' trainer, loss and validator read.

        Fillers are dropped. With the loader's `index`, `im_file` holds paths, and not numbers. A
        batch that `is_warped` has no `ori_shape` and no `ratio_pad`.
        """
        return for_ultralytics(self, index)


def make_batch(tensors: Mapping[str, Tensor], info: BatchInfo) -> Batch:
    """Make a batch whose fields are those of `tensors`, in their order."""
    return tuple.__new__(_batch_class(tuple(tensors), info), tensors.values())


def as_warped(batch: BatchFields) -> Batch:
    """Return the same tensors, as a batch that cannot be mapped back to its original images."""
    return make_batch(batch._asdict(), batch.info._replace(is_warped=True, rendered_size=None))


@functools.lru_cache(maxsize=None)
def _batch_class(names: tuple[str, ...], info: BatchInfo) -> type[Batch]:
    """Return the subclass of Batch that is a named tuple of these fields.

    Torch, Lightning and Accelerate rebuild a named tuple as `type(batch)(*tensors)`. So all else
    that a batch knows must be an attribute of its class.
    """
    name = "TrainBatch" if info.is_training else "Batch"
    members = {"__slots__": (), "__doc__": Batch.__doc__, "__repr__": Batch.__repr__, "info": info}
    return type(name, (namedtuple(name, names), Batch), members)


@functools.lru_cache(maxsize=None)  # They come from a file, and a loop asks for every batch.
def _default_settings() -> Settings:
    return loader_settings(None)


def _checked_against_default(batch: Batch) -> Batch:
    """Look in the images for signs that they are not from the default recipe."""
    images = batch.images
    if images.is_floating_point() and ((images < 0) | (images > 1)).any():
        raise DataError("The images do not run from 0 to 1. Pass Batch.of the cfg that made them.")
    if batch.is_warped or has_flat_borders(batch):
        return batch
    return as_warped(batch)


def _describe(tensor: Any) -> str:
    if not isinstance(tensor, Tensor):
        return repr(tensor)
    device = "" if tensor.device.type == "cpu" else f" on {tensor.device}"
    return f"{str(tensor.dtype).partition('.')[2]}{list(tensor.shape)}{device}"


def _replace_fields(old: Batch, fields: dict[str, Tensor]) -> Batch:
    """Replace some tensors, and change the others so that they describe the same pictures."""
    new = old._replace(**fields)
    lengths = {name: len(part) for name, part in new._asdict().items() if torch.is_tensor(part)}
    if len(set(lengths.values())) > 1:
        raise DataError(f"All fields must have the same number of samples, and have {lengths}.")
    kept_shapes = [
        name for name in FIELD_OF_TASK.values() if name in old._fields and name not in fields
    ]
    if "labels" in fields:
        if kept_shapes and not _has_same_boxes(new, old.labels):
            raise DataError(
                f"The new labels have other boxes, which {kept_shapes[0]} cannot follow. Pass "
                f"{kept_shapes[0]} to replace too."
            )
        may_warp = "images" in fields and not old.is_warped
        if may_warp and not _has_same_boxes(new, _old_labels_for(new, old)):
            return as_warped(new)
    if not torch.is_tensor(new.images) or size_of(new) == size_of(old):
        return new
    return _follow_resizing(old, new, "labels" in fields, kept_shapes)


def _follow_resizing(old: Batch, new: Batch, has_new_labels: bool, kept_shapes: list[str]) -> Batch:
    """Resize the fields `kept_shapes` of `new`, whose images have another size than in `old`."""
    if new.images.shape[1:] == old.images.movedim(1, -1).shape[1:]:
        raise DataError(
            "A batch's images must stay (B, C, H, W), since its methods take their size from the "
            "last two axes. Move the channels outside the batch, or use memory_format."
        )
    (old_width, old_height), (width, height) = size_of(old), size_of(new)
    resized = f"The images go from {old_width}x{old_height} to {width}x{height}"
    keeps_aspect = abs(width * old_height - height * old_width) < max(old_width, old_height)
    if not keeps_aspect and not has_new_labels:
        raise DataError(
            f"{resized}, which may be a stretch, a crop or padding. Pass labels that suit them "
            "too. After a stretch, that is labels=batch.labels."
        )
    tensors = new._asdict()
    if "oriented" in kept_shapes:
        if not keeps_aspect:
            raise DataError(f"{resized}, which skews oriented boxes. Pass oriented to replace too.")
        scale_x, scale_y = width / old_width, height / old_height
        scale = math.sqrt(scale_x * scale_y)
        factors = old.oriented.new_tensor([scale_x, scale_y, scale, scale, 1])
        tensors["oriented"] = old.oriented * factors
    if "masks" in kept_shapes:
        ratio = max(old_width // old.masks.shape[-1], 1)
        if width % ratio or height % ratio:
            raise DataError(f"{resized}, but dataset.mask_ratio, {ratio}, must divide both sides.")
        tensors["masks"] = resize_nearest(old.masks, width // ratio, height // ratio)
    rendered_size = old.info.rendered_size or size_of(old)
    if old.is_warped or rendered_size == (width, height):
        return make_batch(tensors, old.info._replace(rendered_size=None))
    return make_batch(tensors, old.info._replace(rendered_size=rendered_size))


def _old_labels_for(new: Batch, old: Batch) -> Tensor:
    """Return the old labels of the samples and rows that `new` has kept, in its order."""
    labels = old.labels
    if torch.is_tensor(new.indices) and new.indices.tolist() != old.indices.tolist():
        sample_of_image = {image_id: sample for sample, image_id in enumerate(old.indices.tolist())}
        labels = labels[[sample_of_image.get(image_id, 0) for image_id in new.indices.tolist()]]
    return labels[:, : new.labels.shape[-2]] if torch.is_tensor(new.labels) else labels


def _has_same_boxes(batch: Batch, old_labels: Tensor) -> bool:
    """Compare only the boxes. Classes may have changed, and rows may have become padding."""
    if not torch.is_tensor(batch.labels) or batch.labels.shape != old_labels.shape:
        return False
    shifts = batch.labels[..., 1:] - old_labels[..., 1:].to(batch.labels)
    return not ((shifts.abs() > _ROUNDING).any(-1) & batch.mask()).any()
