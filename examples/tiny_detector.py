"""The model of train_ipu.py and train_gpu.py: it finds the centres and sizes of boxes.

Every shape in it is fixed, as an IPU needs. So padding is multiplied away, and never indexed out.
"""

import torch
from torch import nn
from torch.nn import functional


class TinyDetector(nn.Module):
    def __init__(self, channels, class_count):
        super().__init__()
        layers = []
        for width in (16, 32, 64, 64):
            layers += [nn.Conv2d(channels, width, 3, 2, 1), nn.GroupNorm(2, width), nn.ReLU()]
            channels = width
        self.body = nn.Sequential(*layers)
        self.scores = nn.Conv2d(channels, class_count, 1)
        self.sizes = nn.Conv2d(channels, 2, 1)
        nn.init.constant_(self.scores.bias, -5)  # Nearly every cell is empty.

    def forward(self, images, labels):
        """Return the loss of a training batch."""
        pixels = images.float() / 255 if images.dtype == torch.uint8 else images.float()
        features = self.body(pixels)
        rows, columns = features.shape[2:]
        scores = self.scores(features).flatten(2)  # (B, classes, cells)
        sizes = self.sizes(features).flatten(2).sigmoid()  # (B, 2, cells)

        classes, cx, cy = labels[..., 0], labels[..., 1], labels[..., 2]
        real = (labels[..., 3:4] > 0).float()  # (B, boxes, 1)
        cells = (cy * rows).floor() * columns + (cx * columns).floor()
        in_cell = one_hot(cells, rows * columns) * real  # (B, boxes, cells)
        in_class = one_hot(classes - 1, scores.shape[1])  # In train mode, classes start at 1.

        centres = (in_class.transpose(1, 2) @ in_cell).clamp(max=1)
        score_loss = functional.binary_cross_entropy_with_logits(scores, centres, reduction="sum")
        size_loss = ((in_cell @ sizes.transpose(1, 2) - labels[..., 3:]).abs() * real).sum()
        return (score_loss + size_loss) / (len(images) * rows * columns)


def one_hot(numbers, count):
    return (numbers[..., None] == torch.arange(count, device=numbers.device)).float()
