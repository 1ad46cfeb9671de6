"""Measure `near_copies`: what it finds among altered photographs, and how it scales."""

from __future__ import annotations

import io
import os

import cv2
import numpy as np
from harness.contenders import peak_resident_mb
from harness.inputs import copied_dataset
from harness.options import Parser
from harness.tables import spread
from harness.timing import timed
from PIL import Image, ImageEnhance, ImageOps

from yolo_data import from_records, open_index
from yolo_data.index.copies.matching import SIDE, matching_pairs
from yolo_data.index.copies.near import thumbnail_of


def resized(image, rng):
    return image.resize([round(side * rng.uniform(0.3, 1.5)) for side in image.size])


def cropped(image, rng, most=0.05):
    cuts = rng.uniform(0, most, 4) * (image.size * 2)
    return ImageOps.crop(image, tuple(cuts.round().astype(int).tolist()))


def recoloured(image, rng):
    for quality in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = quality(image).enhance(rng.uniform(0.7, 1.3))
    hue, saturation, value = image.convert("HSV").split()
    turn = int(rng.integers(-13, 14))  # Up to 18 degrees.
    hue = hue.point(lambda level: (level + turn) % 256)
    return Image.merge("HSV", (hue, saturation, value)).convert("RGB")


def all_changes(image, rng):
    return recoloured(ImageOps.mirror(resized(cropped(image, rng), rng)), rng)


CHANGES = {
    "Saved again": lambda image, rng: image,
    "Resized": resized,
    "Mirrored": lambda image, rng: ImageOps.mirror(image),
    "Recoloured": recoloured,
    "Cropped by up to 5% on each side": cropped,
    "All of those at once": all_changes,
    "Cropped by up to 10% on each side": lambda image, rng: cropped(image, rng, 0.1),
    "Letterboxed": lambda image, rng: ImageOps.pad(image, (640, 640)),
}


def photographs(options):
    index = open_index(options.data, verbose=False)
    paths = [index.path(i) for i in range(len(index))]
    return [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]


def index_of(images, rng):
    """Save each as a JPEG of a quality from 30 to 95."""
    records = []
    for image in images:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=int(rng.integers(30, 96)))
        records.append({"image": file.getvalue(), "boxes": [], "classes": []})
    return from_records(records, ["object"], verbose=False)


def accuracy(options):
    """The dataset must hold no copies of its own, which would count as false pairs."""
    rng, originals = np.random.default_rng(0), photographs(options)
    count = len(originals)
    print(f"Copies of {count} images:")
    for name, change in CHANGES.items():
        copies = [change(image, rng) for image in originals]
        pairs = index_of(originals + copies, rng).near_copies()
        found = (pairs[:, 1] - pairs[:, 0] == count).sum()
        print(f"  {name}: {found / count:.1%} found, and {len(pairs) - found} false pairs")


def files(options):
    copy = copied_dataset(options.data, options.scratch / "data", options.files)
    index = open_index(copy.folder, verbose=False)
    other = index.select(images=[0])
    first, again = [], []
    for trial in range(options.trials):
        os.environ["YOLO_DATA_CACHE"] = str(options.scratch / f"cache{trial}")
        first.append(timed(lambda: index.near_copies(other), items=len(index)).rate)
        again.append(timed(lambda: index.near_copies(other), items=len(index)).rate)
    print(f"{len(index):,} files: {spread(first, ',.0f')} images/s")
    print(f"  With the cache: {spread(again, ',.0f')} images/s")


def generated_thumbnails(count, rng):
    """Return clouds whose spectrum falls as a photograph's does."""
    waves = cv2.dct(np.eye(SIDE, dtype=np.float32), flags=cv2.DCT_ROWS)
    strengths = np.hypot(*np.indices((SIDE, SIDE), np.float32)).clip(1) ** -1.25
    thumbnails = np.empty((count, SIDE, SIDE), np.uint8)
    for chunk in np.array_split(thumbnails, count // 1000 + 1):
        clouds = waves @ (rng.standard_normal(chunk.shape, np.float32) * strengths) @ waves.T
        clouds -= clouds.min(axis=(1, 2), keepdims=True)
        chunk[:] = clouds * (255 / clouds.max(axis=(1, 2), keepdims=True))
    return thumbnails


def scale(options):
    """Hide the photographs and their copies, with all changes at once, among generated pictures."""
    rng, originals = np.random.default_rng(0), photographs(options)
    hidden = originals + [all_changes(image, rng) for image in originals]
    thumbnails = generated_thumbnails(options.hashes, rng)
    thumbnails[: len(hidden)] = [thumbnail_of(np.asarray(image)) for image in hidden]
    for count in (options.hashes // 10, options.hashes):
        results = []
        timing = timed(lambda: results.append(matching_pairs(thumbnails[:count])))  # noqa: B023
        found = (np.diff(results[0]) == len(originals)).sum()
        print(
            f"{count:,} thumbnails: {timing.seconds:.1f} s, {timing.processor_seconds:.1f} s of "
            f"processor time, and a peak of {peak_resident_mb() / 1000:.1f} GB. It found "
            f"{found} of {len(originals)} copies, and {len(results[0]) - found} false pairs."
        )


def main():
    parts = {part.__name__: part for part in (accuracy, files, scale)}
    parser = Parser(__doc__, parts, files=2048, trials=3)
    parser.option("hashes", 1_000_000, "how many thumbnails to match", tiny=1000)
    with parser.running() as options:
        for name in options.only:
            parts[name](options)


if __name__ == "__main__":
    main()
