"""YOLOv4-P5, with the layer names, order and outputs of Graphcore's, and its NMS."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert, nms

from yolo_data.config import Config, Settings, settings_of
from yolo_data.config.model_keys import AnchorSettings
from yolo_data.detect.yolov4.layers import Backbone, ConvBlock, CrossStage, LayerKinds, Neck
from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number

_STRIDES = [8, 16, 32]
_NMS_ROWS_FACTOR = 4  # How many times more boxes each round of suppression looks at.


class Yolov4P5(nn.Module):
    """The model that the `model` and `inference` sections describe, with random weights.

    It takes (B, C, H, W) images, uint8 or floats from 0 to 1, whose sides are multiples of 32.
    In training it returns the three heads' raw values, finest first. After `eval()` it returns
    `Detections`, or the three heads' decoded rows if `inference.nms` is false.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        settings = settings_of(cfg)
        model = settings.model
        if (strides := list(model.strides)) != _STRIDES:
            raise DataError(f"model.strides must be {_STRIDES} for YOLOv4-P5, not {strides}.")
        kinds = LayerKinds(model.activation, model.normalization)
        class_count = whole_number("model.n_classes", model.n_classes, 1)
        self.suppression = Suppression.from_settings(settings)
        self.suppresses = settings.inference.nms
        self.backbone = Backbone(kinds, model.input_channels)
        self.neck = Neck(kinds)
        self.headp3 = Head(256, _anchor_wh(model.anchors, "p3"), _STRIDES[0], class_count)
        self.headp4 = Head(512, _anchor_wh(model.anchors, "p4"), _STRIDES[1], class_count)
        self.headp5 = Head(1024, _anchor_wh(model.anchors, "p5"), _STRIDES[2], class_count)

    @property
    def heads(self) -> tuple[Head, Head, Head]:
        return self.headp3, self.headp4, self.headp5

    def forward(self, images: Tensor) -> Any:
        if self.training:
            return self._raw_outputs(images)
        if self.suppresses:
            return self.suppression.detections(self.candidates(images))
        return self._decoded_outputs(images)

    def candidates(self, images: Tensor) -> Tensor:
        """Return the decoded rows that NMS chooses from. No shape here depends on the pixels."""
        return self.suppression.candidates(torch.cat(self._decoded_outputs(images), 1))

    def optimize_for_inference(self, fuse_all_layers: bool = True) -> Yolov4P5:
        """Fold each block's batch norm into its convolution, and switch to `eval()`.

        `fuse_all_layers` also folds the backbone's five norms that follow a concatenation.
        """
        for module in list(self.modules()):
            if isinstance(module, ConvBlock) or (
                fuse_all_layers and isinstance(module, CrossStage)
            ):
                module.fuse()
        return self.eval()

    def _raw_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        check_sides(images.shape)
        x = images.to(self.backbone.conv1.conv.weight.dtype)
        maps = self.neck(*self.backbone(x if images.is_floating_point() else x / 255))
        return tuple(head(level) for head, level in zip(self.heads, maps))

    def _decoded_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(head.decoded(raw) for head, raw in zip(self.heads, self._raw_outputs(images)))


class Head(nn.Module):
    """Predicts x, y, w, h, objectness and the classes, for each anchor at each grid point."""

    anchor_wh: Tensor

    def __init__(self, channels: int, anchor_wh: Tensor, stride: int, class_count: int) -> None:
        super().__init__()
        self.detect = nn.Conv2d(channels, len(anchor_wh) * (5 + class_count), 1)
        self.register_buffer("anchor_wh", anchor_wh, persistent=False)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        """Return raw (B, anchors, rows, columns, 5 + classes) values."""
        batch, _, rows, columns = x.shape
        raw = self.detect(x.to(self.detect.weight.dtype))
        return raw.reshape(batch, len(self.anchor_wh), -1, rows, columns).permute(0, 1, 3, 4, 2)

    def decoded(self, raw: Tensor) -> Tensor:
        """Return (B, n, 5 + classes) rows: cx, cy, w, h in input pixels, then probabilities."""
        values = raw.float().sigmoid()  # Past 512, float16 counts in half pixels.
        rows, columns = (torch.arange(side, device=raw.device).float() for side in raw.shape[2:4])
        cx = (2 * values[..., 0:1] - 0.5 + columns[:, None]) * self.stride
        cy = (2 * values[..., 1:2] - 0.5 + rows[:, None, None]) * self.stride
        wh = (2 * values[..., 2:4]) ** 2 * self.anchor_wh.float()[:, None, None]
        return torch.cat([cx, cy, wh, values[..., 4:]], -1).flatten(1, 3)


def check_sides(shape: Sequence[int]) -> None:
    height, width = shape[-2:]
    if height % _STRIDES[-1] or width % _STRIDES[-1]:
        raise DataError(
            f"YOLOv4-P5 takes images whose sides are multiples of {_STRIDES[-1]}, "
            f"not {width}x{height}."
        )


def _anchor_wh(anchors: AnchorSettings, level: str) -> Tensor:
    widths, heights = (list(getattr(anchors, level + side)) for side in ("width", "height"))
    if not len(widths) or len(widths) != len(heights) or min(*widths, *heights) <= 0:
        raise DataError(
            f"model.anchors.{level}width and {level}height must be equally long lists of "
            f"positive numbers, not {widths} and {heights}."
        )
    return torch.tensor(list(zip(widths, heights)), dtype=torch.float32)


class Detections(NamedTuple):
    """What a detector found in a batch. An image with nothing in it has a count of 0."""

    rows: Tensor  # (B, max, 6): x0, y0, x1, y1 in pixels of the batch, score, class from 0
    counts: Tensor  # (B,) int32, how many of each image's rows are real. Those come first.


@dataclass(frozen=True)
class Suppression:
    """The settings of NMS, and its two steps. Only the first has fixed shapes, as an IPU needs."""

    top_k: int
    score_threshold: float
    iou_threshold: float
    max_detections: int

    @classmethod
    def from_settings(cls, settings: Settings) -> Suppression:
        inference = settings.inference
        return cls(
            whole_number("inference.pre_nms_topk_k", inference.pre_nms_topk_k, 1),
            inference.class_conf_threshold,
            inference.iou_threshold,
            whole_number("inference.nms_max_detections", inference.nms_max_detections, 1),
        )

    def candidates(self, decoded: Tensor) -> Tensor:
        """Keep the `top_k` of (B, n, 5 + classes) rows that have the highest objectness."""
        _, best = torch.topk(decoded[..., 4], min(self.top_k, decoded.shape[1]), dim=1)
        return torch.gather(decoded, 1, best[..., None].expand(-1, -1, decoded.shape[2]))

    def detections(self, candidates: Tensor) -> Detections:
        """Suppress within each class. Rows come by falling score, and then are zeros."""
        found = [self._suppress_image(image) for image in candidates.detach().float()]
        rows = candidates.new_zeros((len(found), self.max_detections, 6), dtype=torch.float32)
        for padded, real in zip(rows, found):
            padded[: len(real)] = real
        return Detections(rows, rows.new_tensor(list(map(len, found)), dtype=torch.int32))

    def _suppress_image(self, candidates: Tensor) -> Tensor:
        # A score is at most its objectness, so one threshold serves both.
        scores = candidates[:, 4:5] * candidates[:, 5:]
        is_finite = candidates[:, :4].isfinite().all(1, keepdim=True)  # float16 can overflow.
        box_ids, classes = torch.where((scores > self.score_threshold) & is_finite)
        corners = box_convert(candidates[box_ids, :4], "cxcywh", "xyxy")
        rows = torch.column_stack([corners, scores[box_ids, classes], classes.float()])
        rows = rows[torch.sort(rows[:, 4], descending=True, stable=True).indices]
        # No box is suppressed by a worse one. So the best few give the exact result once enough
        # of them survive, and a low threshold's 100,000 rows are seldom looked at.
        count = _NMS_ROWS_FACTOR * self.max_detections
        while True:
            kept = self._survivors(rows[:count])
            if len(kept) >= self.max_detections or count >= len(rows):
                return kept[: self.max_detections]
            count *= _NMS_ROWS_FACTOR

    def _survivors(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows
        # Classes are moved apart, so that one call serves all. In float32 that would move edges.
        # torchvision's batched_nms lets classes meet if a corner is negative, or loops over them.
        corners, scores, classes = rows.double().split([4, 1, 1], 1)
        apart = corners + classes * (corners.max() - corners.min() + 1)
        return rows[nms(apart, scores[:, 0], self.iou_threshold)]
