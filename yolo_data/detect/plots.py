"""Detections drawn on the images that they were found in."""

from __future__ import annotations

from typing import Callable, Iterator, Sequence

from PIL import Image

from yolo_data.batch import Batch
from yolo_data.detect.yolov4.nms import Detections
from yolo_data.imaging.overlays import draw_box


def detection_pictures(
    batch: Batch,
    detections: Detections,
    original: Callable[[int], Image.Image | None],
    names: Sequence[str],
    threshold: float,
) -> Iterator[tuple[int, Image.Image]]:
    """Yield each image's place in the index, and its picture with the boxes above `threshold`.

    `original` gives a copy of an image to draw on, or None if it cannot be read.
    """
    rows, counts = (tensor.cpu() for tensor in detections)
    all_corners = batch.to_original(rows[..., :4])
    for row, image in enumerate(batch.indices.tolist()):
        picture = original(image) if image >= 0 else None
        if picture is None:
            continue
        corners = all_corners[row].tolist()
        for place in reversed(range(counts[row])):  # So that the best lie on top.
            score, class_id = float(rows[row, place, 4]), int(rows[row, place, 5])
            if score > threshold:
                name = names[class_id] if class_id < len(names) else class_id
                draw_box(picture, corners[place], f"{name} {score:.2f}", class_id)
        yield image, picture
