"""Non-maximum suppression, with results of a fixed shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_convert, nms

from yolo_data.config import Settings
from yolo_data.support.arguments import whole_number

_GROWTH = 4  # How many times more boxes each round of suppression looks at.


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
        keys = settings.inference
        return cls(
            whole_number("inference.pre_nms_topk_k", keys.pre_nms_topk_k, 1),
            keys.class_conf_threshold,
            keys.iou_threshold,
            whole_number("inference.nms_max_detections", keys.nms_max_detections, 1),
        )

    def candidates(self, decoded: Tensor) -> Tensor:
        """Keep the `top_k` of (B, n, 5 + classes) rows that have the highest objectness."""
        _, best = torch.topk(decoded[..., 4], min(self.top_k, decoded.shape[1]), dim=1)
        return torch.gather(decoded, 1, best[..., None].expand(-1, -1, decoded.shape[2]))

    def detections(self, candidates: Tensor) -> Detections:
        """Suppress within each class. Rows come by falling score, and then are zeros."""
        found = [self._of_one_image(image) for image in candidates.detach().float()]
        rows = candidates.new_zeros((len(found), self.max_detections, 6), dtype=torch.float32)
        for padded, real in zip(rows, found):
            padded[: len(real)] = real
        return Detections(rows, rows.new_tensor(list(map(len, found)), dtype=torch.int32))

    def _of_one_image(self, candidates: Tensor) -> Tensor:
        # A score is at most its objectness, so one threshold serves both.
        scores = candidates[:, 4:5] * candidates[:, 5:]
        is_finite = candidates[:, :4].isfinite().all(1, keepdim=True)  # float16 can overflow.
        boxes, classes = torch.where((scores > self.score_threshold) & is_finite)
        corners = box_convert(candidates[boxes, :4], "cxcywh", "xyxy")
        rows = torch.column_stack([corners, scores[boxes, classes], classes.float()])
        rows = rows[torch.sort(rows[:, 4], descending=True, stable=True).indices]
        # No box is suppressed by a worse one. So the best few give the exact result once enough
        # of them survive, and a low threshold's 100,000 rows are seldom looked at.
        count = _GROWTH * self.max_detections
        while True:
            kept = self._survivors(rows[:count])
            if len(kept) >= self.max_detections or count >= len(rows):
                return kept[: self.max_detections]
            count *= _GROWTH

    def _survivors(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows
        # Classes are moved apart, so that one call serves all. In float32 that would move edges.
        # torchvision's batched_nms lets classes meet if a corner is negative, or loops over them.
        corners, scores, classes = rows.double().split([4, 1, 1], 1)
        apart = corners + classes * (corners.max() - corners.min() + 1)
        return rows[nms(apart, scores[:, 0], self.iou_threshold)]
