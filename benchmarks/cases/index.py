"""Opening a dataset in each common format, and choosing from it."""

from __future__ import annotations

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
from harness.inputs import linked

from cases.bench import Bench
from yolo_data import mix, open_index
from yolo_data.export import export

TIMES_THE_FILES = 40
_HEADER_BYTES = 1024


def as_yolo(copy, folder: Path) -> Path:
    return linked(copy, folder, copy.files).folder


def as_coco(copy, folder: Path) -> Path:
    return export({"train": open_index(copy.folder, verbose=False)}, folder, "coco")


def as_voc(copy, folder: Path) -> Path:
    index = open_index(copy.folder, verbose=False)
    linked(copy, folder, copy.files, ["images"])
    (folder / "labels").mkdir()
    for number, wh in enumerate(index.image_wh):
        objects = ""
        for name, cx, cy, w, h in (index.boxes(number) * [1, *wh, *wh]).tolist():
            corners = {
                "xmin": cx - w / 2,
                "ymin": cy - h / 2,
                "xmax": cx + w / 2,
                "ymax": cy + h / 2,
            }
            box = "".join(f"<{tag}>{value:.0f}</{tag}>" for tag, value in corners.items())
            objects += f"<object><name>class {name:.0f}</name><bndbox>{box}</bndbox></object>"
        (folder / f"labels/{number:07}.xml").write_text(f"<annotation>{objects}</annotation>")
    return folder


def files_in(folder: Path) -> list[str]:
    return [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]


def read_plainly(folder: Path) -> None:
    """Parse each label file, and read each image's header."""
    parsers = {".txt": bytes.split, ".json": json.loads, ".xml": ElementTree.fromstring}
    for path in files_in(folder):
        parse = parsers.get(os.path.splitext(path)[1])
        with open(path, "rb", buffering=0) as file:
            if parse:
                parse(file.read())
            else:
                file.read(_HEADER_BYTES)


def many_images(bench: Bench):
    return bench.dataset("small", TIMES_THE_FILES * bench.options.files)


def first_open(name: str, write, bench: Bench):
    def scan():
        empty = tempfile.mkdtemp(dir=bench.options.scratch)
        with mock.patch.dict(os.environ, YOLO_DATA_CACHE=empty):
            open_index(folder, verbose=False)

    copy = many_images(bench)
    folder = write(copy, bench.options.scratch / f"index-{name}")
    work = f"The first open of {copy.files:,} {name} images"
    comparison = bench.per_call(work, scan, "Reading the files", partial(read_plainly, folder))
    return comparison._replace(is_slow=True)


def cached_open(bench: Bench):
    copy = many_images(bench)
    return bench.per_call(
        f"A later open of {copy.files:,} YOLO images",
        partial(open_index, copy.folder, verbose=False),
        "`stat` of each file",
        lambda: list(map(os.stat, files_in(copy.folder))),
    )


def choosing(bench: Bench):
    def chain():
        return mix(index.select(classes=index.names[::-1]).split(0.5, groups="files"), [3, 1])

    def plain():
        order = np.random.default_rng(0).permutation(len(paths))
        return [(paths[number], index.boxes(number)) for number in order.tolist()]

    index = open_index(many_images(bench).folder, verbose=False)
    paths = index.paths()
    work = f"`select`, `split` and `mix`, {len(index):,} images"
    return bench.per_call(work, chain, "Shuffling a list", plain)


CASES = {
    "index/yolo": partial(first_open, "YOLO", as_yolo),
    "index/coco": partial(first_open, "COCO", as_coco),
    "index/voc": partial(first_open, "VOC", as_voc),
    "index/cached": cached_open,
    "index/choosing": choosing,
}
