"""A generated YOLO dataset: JPEGs of mixed sizes, with labelled shapes on textured backgrounds."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from yolo_data.storage.cache_folder import written_once
from yolo_data.support.parallel import map_with_progress

_VERSION = 1  # Part of the folder's name. Raise it when the pictures change.
_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)
_OUTLINES = {  # Each touches all four sides of the unit square, so that its box is tight.
    "rectangle": np.array([[0, 0], [1, 0], [1, 1], [0, 1]]),
    "ellipse": 0.5 + 0.5 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1),
    "triangle": np.array([[0.5, 0], [1, 1], [0, 1]]),
    "diamond": np.array([[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]]),
}
_MANIFEST = f"train: images\nval: images\nnames: [{', '.join(_OUTLINES)}]\n"
_MANIFEST_KEYS = {
    "": "",
    "segment": "task: segment\n",
    "pose": "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]\n",
}
_LANDSCAPE_SHARE = 0.7
_LONG_SIDES = (333, 500, 640, 640, 640, 640, 640, 801)


def synthetic_dataset(image_count: int, task: str = "") -> Path:
    """Return the dataset's folder, in the cache. The first call writes it.

    It has keypoints for the task `pose`, polygons for any other, and only boxes for none.
    """
    if task not in ("", "pose"):
        task = "segment"
    stem = f"{image_count}-{task}" if task else str(image_count)
    name = f"synthetic/{stem}.v{_VERSION}"
    return written_once(name, lambda folder: _write_dataset(folder, image_count, task), "data.yaml")


def is_synthetic_dataset(folder: Path) -> bool:
    try:
        return (folder / "data.yaml").read_bytes().startswith(_MANIFEST.encode())
    except OSError:
        return False


def synthetic_jpeg() -> bytes:
    return _encoded(_random_picture(np.random.default_rng(0))[0])


def _encoded(image: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()


def _write_dataset(folder: Path, image_count: int, task: str) -> None:
    def write(number: int) -> None:
        image, rows = _random_picture(np.random.default_rng(number), task)
        (folder / "images" / f"{number:06}.jpg").write_bytes(_encoded(image))
        (folder / "labels" / f"{number:06}.txt").write_text("".join(rows))

    (folder / "images").mkdir()
    (folder / "labels").mkdir()
    list(map_with_progress(write, range(image_count), "Generating"))
    (folder / "data.yaml").write_text(_MANIFEST + _MANIFEST_KEYS[task])


def _random_picture(rng: np.random.Generator, task: str = "") -> tuple[np.ndarray, list[str]]:
    """Return a BGR image, and the lines of its label file."""
    long_side = rng.choice(_LONG_SIDES)
    image_wh = np.array([long_side, int(long_side * rng.uniform(0.55, 1))])
    width, height = image_wh.tolist()
    if rng.random() >= _LANDSCAPE_SHARE:
        width, height = height, width
    blotches = rng.integers(40, 170, (5, 5, 3), np.uint8)
    image = cv2.resize(blotches, (width, height), interpolation=cv2.INTER_CUBIC)

    rows = []
    # One shape to each slot of a 4 by 3 grid, so that none is hidden.
    slot_wh = np.array([width, height]) // (4, 3)
    for slot in rng.permutation(12)[: rng.integers(1, 13)]:
        wh = (slot_wh * rng.uniform(0.25, 1, 2)).astype(int)
        corner = slot_wh * (slot % 4, slot // 4) + rng.integers(0, slot_wh - wh + 1)
        class_id = int(rng.integers(len(_OUTLINES)))
        outline = corner + list(_OUTLINES.values())[class_id] * (wh - 1)
        colour = rng.permutation(rng.integers([0, 0, 200], [40, 225, 225])).tolist()
        cv2.fillPoly(image, [outline.round().astype(np.int32)], colour)
        fractions = np.hstack([corner + wh / 2, wh]) / (width, height, width, height)
        points = (outline.round() + 0.5) / (width, height)
        if task == "segment":
            fractions = points.ravel()
        elif task == "pose":  # The leftmost point, the rightmost one, and the centre.
            left = points[(points @ (-1, 1e-3)).argmax()]  # Of several, the lowest.
            right = points[(points @ (1, 1e-3)).argmax()]
            fractions = np.hstack([fractions, left, 2, right, 2, fractions[:2], 2])
        rows.append(f"{class_id} {' '.join(f'{value:.6f}' for value in fractions)}\n")
    # Grain makes the picture as costly to decode as a photograph.
    grain = rng.integers(0, 30, (height, width, 1), np.uint8)
    return image + cv2.cvtColor(grain, cv2.COLOR_GRAY2BGR), rows  # Broadcasting is far slower.
