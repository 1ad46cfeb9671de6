"""Time the tiles of large images beside ordinary photographs, and tile one huge image.

The large images are collages of the dataset's photographs at their own resolution, so that they
have as much detail in each pixel, and as many bytes.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from pathlib import Path

import cv2
import numpy as np
from common import copied_dataset, distinct_jpeg, hardware, run_trial
from versus_ultralytics import print_table

from yolo_data import open_index

HUGE_SIDE = 20_000


def collage(index, width: int, height: int, first: int = 0) -> tuple[np.ndarray, str]:
    """Return an image that is filled with rows of photographs, and its YOLO labels."""
    image, rows, x, y = np.empty((height, width, 3), np.uint8), [], 0, 0
    row_height = int(np.percentile(index.image_wh[:, 1], 25))
    for number in itertools.cycle(np.roll(np.arange(len(index)), -first).tolist()):
        if y >= height:
            break
        if index.image_wh[number, 1] < row_height:
            continue
        place = image[y : y + row_height, x : x + index.image_wh[number, 0]]
        place[...] = cv2.imread(index.path(number))[: len(place), : place.shape[1]]
        for name, *box in index.boxes(number) * [1, *np.tile(index.image_wh[number], 2)]:
            if box[0] + box[2] / 2 <= place.shape[1] and box[1] + box[3] / 2 <= len(place):
                fractions = np.add(box, [x, y, 0, 0]) / ([width, height] * 2)
                rows.append(f"{name:.0f} {' '.join(map('{:.8f}'.format, fractions))}\n")
        x += place.shape[1]
        x, y = (x, y) if x < width else (0, y + row_height)
    return image, "".join(rows)


def write_dataset(folder: Path, files: list[tuple[bytes, str]], suffix: str) -> str:
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number, (data, labels) in enumerate(files):
        (folder / "images" / f"{number}{suffix}").write_bytes(data)
        (folder / "labels" / f"{number}.txt").write_text(labels)
    return str(folder)


def compare_rates(arguments, trial, scratch):
    index, files = open_index(arguments.data), []
    quality = [cv2.IMWRITE_JPEG_QUALITY, arguments.quality]
    for number in range(arguments.files):
        image, labels = collage(index, 6000, 4000, 7 * number)
        jpeg = cv2.imencode(".jpg", image, quality)[1].tobytes()
        files.append((distinct_jpeg(jpeg, number), labels))
    plain = copied_dataset(arguments.data, scratch / "plain", 1024)
    large = write_dataset(scratch / "large", files, ".jpg")
    contenders = {
        "Tiles of 6000x4000": {**trial, "data": large, "keys": ["dataset.tile_size", 640]},
        "Ordinary photographs": {**trial, **plain},
    }
    for own in contenders.values():
        run_trial({**own, "epochs": 0}, scratch)
    rounds = [[run_trial(t, scratch) for t in contenders.values()] for _ in range(arguments.trials)]
    print(f"A large file has {np.mean([len(data) for data, _ in files]) / 1e6:.1f} MB.\n")
    print_table(dict(zip(contenders, zip(*rounds))))


def tile_huge_images(arguments, trial, scratch):
    image, labels = collage(open_index(arguments.data), HUGE_SIDE, HUGE_SIDE)
    print("| Format | File, MB | Tiles/s | First batch, s | Peak MB, with the imports |")
    print("|---" * 5 + "|")
    for suffix in (".jpg", ".png", ".tif"):
        data = cv2.imencode(suffix, image)[1]
        folder = write_dataset(scratch / suffix[1:], [(data, labels)], suffix)
        figures = run_trial({**trial, "data": folder, "keys": ["dataset.tile_size", 640]}, scratch)
        rate, wait = figures["images_per_second"], figures["first_batch_seconds"]
        peak = figures["peak_resident_mb"]
        print(f"| {suffix} | {len(data) / 1e6:.0f} | {rate:.0f} | {wait:.1f} | {peak:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", help="a dataset of real photographs, which is left unchanged")
    add("--device", default="cpu")
    add("--files", type=int, default=32, help="how many images of 6000x4000 to make")
    add("--quality", type=int, default=95, help="of their JPEGs")
    add("--trials", type=int, default=5)
    add("--huge", action="store_true", help=f"tile one image of {HUGE_SIDE} px on a side instead")
    arguments = parser.parse_args()
    trial = {"contender": "yolo_data", "mode": "train", "cache": "false", "batch_size": 16}
    trial.update(device=arguments.device, workers=None, epochs=1, seconds=3)
    with tempfile.TemporaryDirectory() as folder:
        (tile_huge_images if arguments.huge else compare_rates)(arguments, trial, Path(folder))
    print(f"\n{hardware(arguments.device)}")


if __name__ == "__main__":
    main()
