"""The kinds of dataset that the cases read, all made from the user's photographs."""

from __future__ import annotations

import io
from functools import lru_cache
from pathlib import Path
from typing import Callable, NamedTuple

import cv2
import numpy as np
from harness.inputs import Copy, box_rows, copied_dataset, encoded, resized_to
from PIL import ExifTags, Image

_CLASSES = 4  # Of generated labels. Any source has as many.
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)


def _turned(image: np.ndarray) -> tuple[str, bytes]:
    """Store it on its side, with the tag that turns it upright, as a phone does."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(image[..., ::-1])).save(file, "JPEG", quality=95, exif=exif)
    return ".jpg", file.getvalue()


def _with_grain(width: int, height: int) -> Callable:
    """An enlarged photograph is smooth, and would decode much faster than a camera's."""

    def rewrite(image):
        grain = np.resize(np.random.default_rng(0).integers(0, 12, 100_003, np.uint8), shape)
        return encoded(cv2.add(cv2.resize(image, (width, height)), grain), ".jpg", quality, 90)

    shape, quality = (height, width, 3), cv2.IMWRITE_JPEG_QUALITY
    return rewrite


class Kind(NamedTuple):
    title: str
    rewrite: Callable | None = None  # As `copied_dataset` takes it.
    share_of_files: float = 1.0  # Large files are fewer, so that no case takes long.
    task: str = "detect"
    objects: int = 0  # Generated for each image, in place of its own.


KINDS = {
    "photos": Kind("photographs"),
    "420": Kind("4:2:0 JPEGs", encoded),
    "progressive": Kind(
        "progressive JPEGs",
        lambda image: encoded(image, ".jpg", cv2.IMWRITE_JPEG_PROGRESSIVE, 1),
        0.5,
    ),
    "turned": Kind("JPEGs that EXIF turns", _turned),
    "png": Kind("PNGs", lambda image: encoded(image, ".png"), 0.25),
    "small": Kind("160x120 JPEGs", resized_to(160, 120)),
    "720p": Kind("720p JPEGs", _with_grain(1280, 720), 0.5),
    "1080p": Kind("1080p JPEGs", _with_grain(1920, 1080), 0.25),
    "huge": Kind("4000x3000 JPEGs", _with_grain(4000, 3000), 1 / 16),
    "busy": Kind("170 boxes an image", objects=170, share_of_files=0.25),
    "crowded": Kind("1,000 boxes an image", objects=1000),
    "segment": Kind("8 masks an image", task="segment", objects=8),
    "segment-1080p": Kind("1080p JPEGs", _with_grain(1920, 1080), 1 / 16, "segment", 8),
    "segment-crowded": Kind("500 masks an image", None, 0.25, "segment", 500),
    "pose": Kind("8 poses an image", task="pose", objects=8),
    "obb": Kind("8 oriented boxes an image", task="obb", objects=8),
}


@lru_cache(maxsize=None)
def dataset_of(name: str, source: str, scratch: Path, files: int) -> Copy:
    kind = KINDS[name]
    count = max(round(files * kind.share_of_files), 2)
    copy = copied_dataset(source, scratch / f"{name}-{files}", count, rewrite=kind.rewrite)
    if kind.objects:
        rng = np.random.default_rng(0)
        for file in sorted((copy.folder / "labels").iterdir()):
            file.write_text(box_rows(_label_rows(kind, rng)))
    if kind.task == "pose":
        copy = copy._replace(keys={"kpt_shape": [17, 3], "flip_idx": list(range(17))})
    manifest = {"train": "images", "val": "images", "nc": copy.classes, **copy.keys}
    (copy.folder / "data.yaml").write_text("".join(f"{k}: {v}\n" for k, v in manifest.items()))
    return copy


def _label_rows(kind: Kind, rng: np.random.Generator) -> np.ndarray:
    """Generate objects that are the smaller, the more of them there are."""
    count = kind.objects
    classes = rng.integers(_CLASSES, size=(count, 1))
    sides = rng.uniform(0.3, 1, (count, 2)) / np.sqrt(count)
    centres = rng.uniform(sides / 2, 1 - sides / 2)
    if kind.task == "detect":
        return np.hstack([classes, centres, sides])
    circle = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
    outlines = centres[:, None] + sides[:, None] / 2 * circle
    if kind.task == "pose":
        points = np.dstack([outlines[:, :17], np.full((count, 17), 2)])
        return np.hstack([classes, centres, sides, points.reshape(count, -1)])
    corners = outlines[:, [1, 5, 13, 17]] if kind.task == "obb" else outlines
    return np.hstack([classes, corners.reshape(count, -1)])
