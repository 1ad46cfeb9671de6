"""Time the reading of datasets: beside Ultralytics, at scale, and past limits.

Every run is a new process with no label cache. The files are in the page cache.
"""

from __future__ import annotations

import json
import os
import random
import resource
import shutil
import struct
import tempfile
import zipfile
from functools import partial

import psutil
from harness.contenders import peak_resident_mb
from harness.inputs import copied_dataset, linked
from harness.options import Parser
from harness.tables import spread
from harness.timing import in_new_process, in_turns, ratios, timed

from yolo_data import DataError, open_index
from yolo_data.support import limits

MEMORY_CAP = 500_000_000  # Beyond the imports, for input past a limit.


def our_scan(data, cache, task="detect"):
    """Return the seconds that it takes, and the peak GB of this process."""
    os.environ["YOLO_DATA_CACHE"] = str(cache)
    timing = timed(lambda: open_index(data, "train", {"dataset.task": task}, verbose=False))
    return timing.seconds, peak_resident_mb() / 1000


def peer_scan(copy):
    from ultralytics.data import YOLODataset

    (copy.folder / "labels.cache").unlink(missing_ok=True)
    names = {"names": dict(enumerate(map(str, range(copy.classes)))), "channels": 3}
    images = str(copy.folder / "images")
    return timed(lambda: YOLODataset(img_path=images, data=names, augment=False)).seconds


def first_scan_seconds(data):
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(our_scan, data, cache)[0]


def scans(copy, options):
    runs = {
        "ours": partial(first_scan_seconds, copy.folder),
        "peer": partial(in_new_process, peer_scan, copy),
    }
    ours, peer = in_turns(runs, options.trials).values()
    print(f"A scan of {copy.files:,} files: {spread(ours, '.2f')} s")
    print(f"  Ultralytics: {spread(peer, '.2f')} s, ratio {spread(ratios(peer, ours), '.1f')}")
    tenfold = linked(copy, options.scratch / "tenfold", 10 * copy.files)
    seconds = [first_scan_seconds(tenfold.folder) for _ in range(options.trials)]
    print(f"A scan of {tenfold.files:,} files: {spread(seconds, '.2f')} s")


def large_json(copy, options):
    """Generate annotations of the bulk of train2017's, and as many for each image."""
    folder = linked(copy, options.scratch / "coco", options.coco_images, ["images"]).folder
    rng = random.Random(0)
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
        for number in range(round(7.29 * len(images)))
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(80)]
    file = folder / "instances_train.json"
    file.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    print(f"A COCO file of {file.stat().st_size / 1e6:.0f} MB and {len(annotations):,} polygons:")
    caches = [options.scratch / f"cache{number}" for number in range(options.trials)]
    for task, state in [("detect", "no"), ("segment", "no"), ("segment", "a")]:
        seconds, memory = zip(*(in_new_process(our_scan, file, cache, task) for cache in caches))
        print(f"  For {task}, with {state} cache: {spread(seconds, '.1f')} s, {max(memory):.2f} GB")


def refusals(targets):
    """Print how long each takes to refuse, with little memory to spare."""

    def refuse(target):
        try:
            open_index(target, verbose=False)
        except DataError as error:
            print(str(error).replace(str(target), ""))
        else:
            raise AssertionError(f"{target} was not refused.")

    cap = psutil.Process().memory_info().vms + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for target in targets:
        print(f"  That took {timed(partial(refuse, target)).seconds:.2f} s.", flush=True)


def past_limits(copy, options):
    scratch = options.scratch
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 9}">' for n in range(12))
    bitmap = b"BM" + struct.pack("<I4xIIiiHH24x", 0, 54, 40, 40_000, 40_000, 1, 24)
    cases = [
        ("a.jpg", bitmap),
        ("a.txt", limits.LABEL_FILE_BYTES + 1),
        ("a.txt", b"x\n" * (limits.LABEL_FILE_LINES + 1)),
        ("train.txt", limits.LIST_BYTES + 1),
        ("data.yaml", limits.MANIFEST_BYTES + 1),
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
        shutil.copy(copy.images[0], targets[-1] / "a.jpg")
        with open(targets[-1] / name, "wb") as file:
            file.truncate(content) if isinstance(content, int) else file.write(content)
    targets.append(scratch / "zeros.zip")
    with zipfile.ZipFile(targets[-1], "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("zeros", bytes(limits.ARCHIVE_BYTES + 1))
    in_new_process(refusals, targets)


def main():
    parts = {part.__name__: part for part in (scans, large_json, past_limits)}
    parser = Parser(__doc__, parts, files=10_000, trials=3)
    parser.option("coco_images", 118_000, "in the large COCO file", tiny=32)
    with parser.running("ultralytics") as options:
        copy = copied_dataset(options.data, options.scratch / "data", options.files)
        for name in options.only:
            parts[name](copy, options)


if __name__ == "__main__":
    main()
