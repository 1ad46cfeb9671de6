"""Datasets that are the same under every version of every library.

Pixels and labels come from integer arithmetic. JPEG encoders differ, so those files are stored.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from yolo_data import multimodal

JPEGS = Path(__file__).parent / "jpegs"
NAMES = ("cat", "dog", "bird")
_EXIF_ORIENTATION = 0x0112


class Picture(NamedTuple):
    name: str
    width: int  # Of the upright image.
    height: int
    box_count: int
    orientation: int = 1  # EXIF's 6 is a quarter turn.


LARGE = Picture("large.jpg", 421, 301, 3)  # Large enough to be reduced as it is decoded.
PLAIN = Picture("plain.jpg", 96, 72, 2)
TURNED = Picture("turned.jpg", 56, 80, 2, orientation=6)
SMALL = {  # Each split is sorted by name, as its index is.
    "train": [
        Picture("a.png", 64, 64, 1),
        Picture("b.png", 31, 45, 2),
        Picture("c.png", 130, 47, 4),
        Picture("d.png", 50, 101, 3),
        Picture("e.png", 77, 60, 0),
        Picture("f.png", 40, 23, 1),
        Picture("g.png", 90, 91, 5),
        LARGE,
        PLAIN,
        TURNED,
    ],
    "val": [Picture("h.png", 29, 38, 1), Picture("i.png", 111, 52, 4), LARGE, PLAIN, TURNED],
}
# One more than the 512 images of a block.
MANY = [Picture(f"{n:03}.png", 12 + n % 13, 12 + n % 7, 1) for n in range(513)]
CAPTIONED = [  # Each image's id, and its captions.
    (42, Picture("wide.png", 20, 12, 0), ["Wide stripes.", "Des rayures color\u00e9es."]),
    (7, Picture("tall.png", 12, 16, 0), ["Tall stripes."]),
]


def write_datasets(folder):
    """Write the datasets that cases name, and return their folders by name."""
    splits = {"small": SMALL, "one-block": {"train": MANY[:-1]}, "two-blocks": {"train": MANY}}
    return {name: write_dataset(folder / name, splits[name]) for name in splits}


def write_dataset(folder, splits, blank=False):
    """Write a YOLO dataset. A blank one has the same sizes and labels, but black images."""
    for split, pictures in splits.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for picture in pictures:
            file = images / picture.name
            if file.suffix == ".jpg" and not blank:
                shutil.copyfile(JPEGS / picture.name, file)
            else:
                write_image(file, picture, blank)
            (labels / f"{file.stem}.txt").write_text(_label_rows(picture))
    entries = "".join(f"{split}: images/{split}\n" for split in splits)
    (folder / "data.yaml").write_text(f"{entries}names: [{', '.join(NAMES)}]\n")
    return folder


def write_untidy_dataset(folder):
    """Write the small dataset, with a repeated box and a box that is too small to train on."""
    write_dataset(folder, SMALL)
    rows = "1 0.5 0.5 0.25 0.5\n" * 2 + "2 0.5 0.5 0.001 0.001\n"
    (folder / "labels/train/a.txt").write_text(rows)
    return folder


def write_captions(folder):
    """Write the captioned images, and return the path of their Arrow file."""
    images, document = folder / "captioned", {"images": [], "annotations": []}
    images.mkdir()
    for image_id, picture, captions in CAPTIONED:
        write_image(images / picture.name, picture)
        document["images"].append({"id": image_id, "file_name": picture.name})
        document["annotations"] += [{"image_id": image_id, "caption": text} for text in captions]
    (images / "captions.json").write_text(json.dumps(document))
    multimodal.write_caption_arrow(images / "captions.json", images, folder / "captions.arrow")
    return folder / "captions.arrow"


def write_image(file, picture, blank=False):
    levels = pixels(picture) * np.uint8(not blank)
    options = {}
    if picture.orientation == 6:
        levels, exif = np.rot90(levels), Image.Exif()
        exif[_EXIF_ORIENTATION] = picture.orientation
        options["exif"] = exif.tobytes()
    Image.fromarray(np.ascontiguousarray(levels)).save(file, **options)


def pixels(picture):
    """Return (H, W, 3) RGB stripes. Each channel runs its own way, so any shift or swap shows."""
    y, x = np.mgrid[: picture.height, : picture.width]
    side, numbers = max(picture.width, picture.height), _numbers(picture.name)
    channels = []
    for along_x, along_y in (1100, 200), (-300, 900), (700, -800):
        phase = ((along_x * x + along_y * y) // side + next(numbers)) % 400
        channels.append(25 + abs(phase - 200))
    return np.dstack(channels).astype(np.uint8)


def _label_rows(picture):
    numbers, rows = _numbers(f"boxes of {picture.name}"), []
    for _ in range(picture.box_count):
        class_id = (0, 0, 0, 1, 1, 2)[next(numbers) % 6]  # Uneven, so that balancing has an effect.
        half_w, half_h = (50 + next(numbers) % 250 for _ in "wh")  # In thousandths.
        cx, cy = (half + next(numbers) % (1000 - 2 * half) for half in (half_w, half_h))
        rows.append(f"{class_id} 0.{cx:03} 0.{cy:03} 0.{2 * half_w:03} 0.{2 * half_h:03}\n")
    return "".join(rows)


def _numbers(seed):
    """Yield the numbers of a linear congruential generator, which a text seeds."""
    state = int.from_bytes(seed.encode(), "big")
    while True:
        state = state * 48271 % (2**31 - 1)
        yield state >> 8
