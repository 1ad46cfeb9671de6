"""Time the reading of datasets: beside Ultralytics and the release, at scale, and past limits.

Every run is a new process with no label cache. The files are in the page cache.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from common import RELEASE, copied_dataset, distinct_jpeg, hardware, linked, released_source, spread

from yolo_data import DataError, open_index
from yolo_data.support import limits

TRIALS, RELEASE_TRIALS = 3, 5
MEMORY_CAP = 500_000_000  # Beyond the imports, for input past a limit.


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def read_once(reader, data, splits):
    """Read a dataset in this process, and print what that took."""
    if reader == "ultralytics":
        from ultralytics.data import YOLODataset

        Path(data, "labels.cache").unlink(missing_ok=True)
    if reader == "capped":
        resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + MEMORY_CAP,) * 2)
    cfg, start = [{"dataset.task": reader}] * (reader == "segment"), time.perf_counter()
    try:
        if reader == "ultralytics":
            names = {"names": dict(enumerate(map(str, range(80)))), "channels": 3}
            outcome = len(YOLODataset(img_path=f"{data}/images", data=names, augment=False))
        else:
            outcome = sum(len(open_index(data, split, *cfg).box_rows) for split in splits)
    except DataError as error:
        outcome = str(error).replace(str(data), "")
    print(json.dumps([time.perf_counter() - start, status_bytes("VmHWM") / 1e9, outcome]))


def timed(reader, data, splits=("train",), source=None, cache=None):
    with tempfile.TemporaryDirectory() as empty:
        cache = cache or empty
        environment = {**os.environ, "YOLO_DATA_CACHE": cache, "YOLO_CONFIG_DIR": cache}
        environment.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false")
        environment.update({"PYTHONPATH": source} if source else {})
        command = [sys.executable, __file__, str(data), "--reader", reader, "--splits", *splits]
        output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def scans(data, scratch):
    rounds = [(timed("yolo_data", data)[0], timed("ultralytics", data)[0]) for _ in range(TRIALS)]
    ours, peer = map(statistics.median, zip(*rounds))
    ratios = ", ".join(f"{b / a:.2f}" for a, b in rounds)
    print(f"A scan of 10,000 files: {ours:.2f} s; Ultralytics {peer:.2f} s; ratios {ratios}")
    tenfold = linked(data, scratch / "tenfold", 100_000)
    seconds = statistics.median(timed("yolo_data", tenfold)[0] for _ in range(TRIALS))
    print(f"A scan of 100,000 files: {seconds:.2f} s")


def split_copies(data, scratch):
    """Lay the dataset out in each released format, with a fifth of it as val."""
    index, folders = open_index(data), {name: scratch / name for name in ("yolo", "coco", "voc")}
    documents = {split: {"images": [], "annotations": []} for split in ("train", "val")}
    for number in range(len(index)):
        split, name = "train" if number % 5 else "val", f"{number:07}"
        for folder in folders.values():
            for kind in ("images", "labels"):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
        images = [folder / f"images/{split}/{name}.jpg" for folder in folders.values()]
        images[0].write_bytes(distinct_jpeg(Path(index.path(number)).read_bytes(), number))
        for image in images[1:]:
            os.link(images[0], image)
        os.link(data / f"labels/{name}.txt", folders["yolo"] / f"labels/{split}/{name}.txt")
        documents[split]["images"].append({"id": number, "file_name": f"{name}.jpg"})
        objects = ""
        for class_id, cx, cy, w, h in index.boxes(number) * [
            1,
            *index.image_wh[number].tolist() * 2,
        ]:
            x, y = cx - w / 2, cy - h / 2
            annotation = {"image_id": number, "category_id": int(class_id), "bbox": [x, y, w, h]}
            outline = [round(value, 2) for value in (x, y, x + w, y, x + w, y + h) * 8]
            documents[split]["annotations"].append({**annotation, "segmentation": [outline]})
            corners = zip(("xmin", "ymin", "xmax", "ymax"), (x, y, x + w, y + h))
            box = "".join(f"<{tag}>{value:.0f}</{tag}>" for tag, value in corners)
            objects += f"<object><name>{class_id:.0f}</name><bndbox>{box}</bndbox></object>"
        (folders["voc"] / f"labels/{split}/{name}.xml").write_text(
            f"<annotation>{objects}</annotation>"
        )
    categories = [{"id": number, "name": name} for number, name in enumerate(index.names)]
    for split, document in documents.items():
        text = json.dumps({**document, "categories": categories})
        (folders["coco"] / f"instances_{split}.json").write_text(text)
    manifest = f"train: images/train\nval: images/val\nnames: {list(index.names)}"
    (folders["yolo"] / "data.yaml").write_text(manifest)
    return folders


def beside_release(data, scratch):
    release, folders = released_source(scratch), split_copies(data, scratch)
    cases = [("yolo without splits or names", data, ["train"])]
    cases += [(name, folder, ["train"]) for name, folder in folders.items()]
    cases += [(name, folder, ["train", "val"]) for name, folder in folders.items()]
    cases += [("yolo", folders["yolo"], ["val"])]
    for name, folder, splits in cases if release else ():
        rounds = [
            [timed("yolo_data", folder, splits, source)[0] for source in (None, release)]
            for _ in range(RELEASE_TRIALS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds))
        ratios = spread([a / b for a, b in rounds], ".2f")
        print(f"{name}, {' and '.join(splits)}: {ours:.2f} s, {RELEASE} {theirs:.2f} s; {ratios}")


def large_json(data, scratch):
    """Generate annotations of the number and the bulk of train2017's."""
    folder, rng = linked(data, scratch / "coco", 118_000, ["images"]), random.Random(0)
    images = [{"id": n, "file_name": f.name} for n, f in enumerate((folder / "images").iterdir())]
    outlines = [[round(rng.uniform(0, 600), 2) for _ in range(48)] for _ in range(100)]
    annotations = [
        {
            "segmentation": [rng.choice(outlines)],
            "area": rng.uniform(0, 9999),
            "iscrowd": 0,
            "image_id": rng.randrange(len(images)),
            "bbox": [round(rng.uniform(2, 100), 2) for _ in range(4)],
            "category_id": rng.randrange(80),
            "id": number,
        }
        for number in range(860_000)
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(80)]
    file = folder / "instances_train.json"
    file.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    seconds, memory, boxes = map(
        statistics.median, zip(*(timed("yolo_data", file) for _ in range(TRIALS)))
    )
    megabytes = file.stat().st_size / 1e6
    print(f"A COCO file of {megabytes:.0f} MB and {boxes} boxes: {seconds:.1f} s, {memory:.2f} GB")
    caches = [str(scratch / f"cache{number}") for number in range(TRIALS)]
    for state in ("with no cache", "from its cache"):
        seconds, memory, _ = zip(*(timed("segment", file, cache=cache) for cache in caches))
        print(f"  For segment, {state}: {spread(seconds, '.1f')} s, {max(memory):.2f} GB")


def past_limits(data, scratch):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 9}">' for n in range(12))
    bitmap = b"BM" + struct.pack("<I4xIIiiHH24x", 0, 54, 40, 40_000, 40_000, 1, 24)
    cases = [
        ("a.jpg", bitmap),
        ("a.txt", limits.LABEL_FILE_BYTES + 1),
        ("a.txt", b"x\n" * (limits.LABEL_FILE_LINES + 1)),
        ("train.txt", limits.LIST_BYTES + 1),
        ("data.yaml", limits.YAML_BYTES + 1),
        ("data.yaml", f"a0: &a0 [x]\n{aliases}".encode()),
        ("data.yaml", b"a: " + b"[" * 900_000),
        ("instances_train.json", limits.JSON_BYTES + 1),
        ("instances_train.json", b"[" * 10_000_000),
        ("a.xml", b"<a>" * 10_000_000),
        ("a.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><a>&e12;</a>'.encode()),
    ]
    targets = []
    for number, (name, content) in enumerate(cases):
        targets.append(scratch / f"limit{number}")
        targets[-1].mkdir()
        shutil.copy(next((data / "images").iterdir()), targets[-1] / "a.jpg")
        with open(targets[-1] / name, "wb") as file:
            file.truncate(content) if isinstance(content, int) else file.write(content)
    targets.append(scratch / "zeros.zip")
    with zipfile.ZipFile(targets[-1], "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("zeros", bytes(limits.ARCHIVE_BYTES + 1))
    for target in targets:
        seconds, _, outcome = timed("capped", target)
        print(f"{seconds:.2f} s: {outcome}")


def main():
    parts = {part.__name__: part for part in (scans, beside_release, large_json, past_limits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset of real photographs, with at most 80 classes")
    parser.add_argument("--only", nargs="+", choices=list(parts))
    parser.add_argument("--reader", help=argparse.SUPPRESS)
    parser.add_argument("--splits", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.reader:
        read_once(arguments.reader, arguments.data, arguments.splits)
        return
    print(hardware("cpu", "ultralytics"))
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        copied_dataset(arguments.data, data, 10_000)
        for name in arguments.only or parts:
            scratch = Path(folder, name)  # Parts name their files without knowing of each other.
            scratch.mkdir()
            parts[name](data, scratch)


if __name__ == "__main__":
    main()
