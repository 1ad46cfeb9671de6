"""Add torchvision's v2 transforms to a Loader, keeping the shapes of its batches.

    python examples/torchvision_transform.py path/to/data

It saves the first batch as transformed.png. It needs torchvision 0.16 or later.
"""

import sys

import torch
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms import v2
from torchvision.utils import draw_bounding_boxes, save_image

from yolo_data import Loader


def per_sample(transform):
    """Make a batch transform from a v2 transform that keeps the size of an image."""

    def apply(batch):
        height, width = batch.images.shape[-2:]
        scale = batch.labels.new_tensor([width, height, width, height])
        images, labels = [], torch.zeros_like(batch.labels)
        for place, (real, corners) in enumerate(zip(batch.mask(), batch.corners())):
            target = {
                "boxes": tv_tensors.BoundingBoxes(
                    corners[real], format="XYXY", canvas_size=(height, width)
                ),
                "labels": batch.labels[place, real, 0],
            }
            image, target = transform(tv_tensors.Image(batch.images[place]), target)
            images.append(image)
            boxes = box_convert(target["boxes"] / scale, "xyxy", "cxcywh")
            rows = torch.column_stack([target["labels"], boxes])
            labels[place, : len(rows)] = rows  # Real rows first, then zeros.
        return batch.replace(images=torch.stack(images), labels=labels)

    return apply


def crop_and_blur(size):
    return v2.Compose(
        [
            v2.RandomResizedCrop(size, scale=(0.3, 1.0), antialias=True),
            v2.RandomApply([v2.GaussianBlur(5)], p=0.3),
            v2.ClampBoundingBoxes(),  # Or the next step drops boxes that round past an edge.
            v2.SanitizeBoundingBoxes(),  # Drops the boxes that the crop left out.
        ]
    )


if __name__ == "__main__":
    with Loader(sys.argv[1], batch_size=4, transform=per_sample(crop_and_blur(640))) as loader:
        batch = next(iter(loader)).to("cpu")
    pictures = [
        draw_bounding_boxes(image, corners[real], colors="yellow", width=2) / 255
        for image, corners, real in zip(batch.images, batch.corners(), batch.mask())
    ]
    save_image(pictures, "transformed.png", nrow=2)
