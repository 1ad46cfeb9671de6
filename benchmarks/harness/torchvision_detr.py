"""The recipe of RT-DETR in torchvision's v2 transforms, as a peer for `training-detr.yaml`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import io, tv_tensors
from torchvision.transforms import v2

SIZE = 640


class DetrSamples(torch.utils.data.Dataset):
    """It reads a folder from `copied_dataset`. RT-DETR's own code works on PIL's images."""

    def __init__(self, folder, uses_pil: bool) -> None:
        self.paths, self.uses_pil = sorted(Path(folder, "images").iterdir()), uses_pil
        texts = (Path(folder, "labels", f"{path.stem}.txt").read_text() for path in self.paths)
        self.rows = [np.array(text.split(), np.float32).reshape(-1, 5) for text in texts]
        steps = [
            v2.RandomPhotometricDistort(p=0.5),
            v2.RandomZoomOut(fill=0),
            v2.RandomApply([v2.RandomIoUCrop()], p=0.8),
            v2.SanitizeBoundingBoxes(min_size=1),
            v2.RandomHorizontalFlip(),
            v2.Resize((SIZE, SIZE)),
            v2.SanitizeBoundingBoxes(min_size=1),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
        ]
        self.with_boxes = v2.Compose(steps)
        # Its crop cannot take an image without boxes.
        self.without_boxes = v2.Compose([*steps[:2], *steps[3:]])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int):
        path, rows = self.paths[number], torch.from_numpy(self.rows[number])
        if self.uses_pil:
            image = Image.open(path).convert("RGB")
        else:
            image = tv_tensors.Image(io.decode_image(io.read_file(str(path)), io.ImageReadMode.RGB))
        height, width = v2.functional.get_size(image)
        centres, sides = (rows[:, 1:] * torch.tensor([width, height] * 2)).chunk(2, dim=1)
        # Its filter drops any box that rounding has left outside the image.
        corners = torch.hstack([centres - sides / 2, centres + sides / 2]).clamp(min=0)
        corners = corners.minimum(torch.tensor([width, height] * 2))
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
        pipeline = self.with_boxes if len(rows) else self.without_boxes
        return pipeline(image, {"boxes": boxes, "labels": rows[:, 0].long()})


def collate(samples):
    images, targets = zip(*samples)
    return torch.utils.data.default_collate(images), targets


def data_loader(folder, uses_pil: bool, batch_size: int, workers: int, pin_memory: bool = False):
    return torch.utils.data.DataLoader(
        DetrSamples(folder, uses_pil),
        batch_size,
        shuffle=True,
        num_workers=workers,
        collate_fn=collate,
        persistent_workers=workers > 0,
        pin_memory=pin_memory,
    )
