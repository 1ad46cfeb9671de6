"""Record a release's golden files, in a folder that is named after its version.

    cd tests && PYTHONPATH=path/to/checkout/of/the/release python -m release.record

Use the oldest Python and libraries that the release supports, with the `service` extra. Newer
libraries read their pickles, but they cannot read those of newer ones.
"""

import hashlib
import json
import os
import pickle
import shutil
import warnings
from pathlib import Path

import pyarrow

import yolo_data
from yolo_data import DataWarning, load_config, open_index

from . import RECORDED_IN, cache_files, cases, commands, datasets, summaries, surface, wire
from .json_keys import types_by_key

OUT = Path(__file__).parent / yolo_data.__version__
CHECKOUT = Path(yolo_data.__file__).parent.parent
CACHE, SMALL, UNTIDY = (RECORDED_IN / name for name in ("cache", "small", "untidy"))
_PICKLE_PROTOCOL = 4  # The default of Python 3.8.


def main():
    print(f"Recording {CHECKOUT} in {OUT}")
    RECORDED_IN.mkdir()
    try:
        os.environ["YOLO_DATA_CACHE"] = str(CACHE)
        OUT.mkdir(exist_ok=True)
        write_datasets()
        record_batches()
        record_caches()
        record_pickles()
        record_captions()
        record_wire()
        record_surface()
        record_commands()
    finally:
        shutil.rmtree(RECORDED_IN)


def write_datasets():
    datasets.JPEGS.mkdir(exist_ok=True)
    for picture in datasets.LARGE, datasets.PLAIN, datasets.TURNED:
        if not (datasets.JPEGS / picture.name).exists():  # All releases share them.
            datasets.write_image(datasets.JPEGS / picture.name, picture)
    datasets.write_datasets(RECORDED_IN)
    datasets.write_untidy_dataset(UNTIDY)


def record_batches():
    states = {}
    for name, case in cases.CASES.items():
        batches = []
        with case.loader(RECORDED_IN / case.dataset) as loader:
            loader.set_epoch(case.epoch)
            for batch in loader:
                batches.append(batch)
                if len(batches) == len(loader) // 2:
                    states[name] = loader.state_dict()
        save_summary(name, batches)
    save_json("states", states)
    for mode in cases.MODES:
        save_summary(f"dataset-{mode}", cases.seeded_items(cases.map_style_dataset(SMALL, mode)))


def record_caches():
    # Each file is found by the rule in `cache_files`, which proves that the release follows it.
    index = open_index(UNTIDY)
    shutil.copyfile(cache_files.label_cache_path(CACHE, UNTIDY), OUT / "label-cache.npy")
    paths = [os.path.relpath(index.path(i), UNTIDY) for i in range(len(index))]
    save_json("index", {path: index.boxes(i).tolist() for i, path in enumerate(paths)})

    for name in cases.DISK_CACHE_CASES:
        case = cases.CASES[name]
        case.batches(SMALL, {"dataset.test.cache_data": "disk"})
        file = cache_files.disk_cache_path(CACHE, SMALL, case.config())
        shutil.copyfile(file, OUT / f"{name}.pixels")

    archive = Path(shutil.make_archive(str(SMALL), "zip", RECORDED_IN, SMALL.name))
    open_index(archive)
    folder = cache_files.unpacked_path(CACHE, archive)
    files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    assert files
    save_json("unpacked-archive", sorted(files))


def record_pickles():
    for mode in cases.MODES:
        keys = {"model.image_size": 16, "dataset.max_bbox_per_scale": 12}
        batch = cases.Case(keys, {"mode": mode}).batches(SMALL)[-1]  # In test mode it has fillers.
        (OUT / f"batch-{mode}.pickle").write_bytes(pickle.dumps(batch, _PICKLE_PROTOCOL))
        save_summary(f"pickled-{mode}", [batch])
        methods = ("mask", "classes", "corners", "to_original")
        answers = {method: getattr(batch, method)().numpy() for method in methods}
        summaries.save(OUT / f"batches/methods-{mode}.npz", answers)


def record_captions():
    shutil.copyfile(datasets.write_captions(RECORDED_IN), OUT / "captions.arrow")


def record_wire():
    orders = {
        "train": {"mode": "train", "batch_size": 2, "seed": 3, "rank": 1, "world_size": 2},
        "test": {"mode": "test", "batch_size": None, "seed": 0, "rank": 0, "world_size": 1},
    }
    ranges = {  # The first runs on into the next epoch.
        "train": {"epoch": 1, "step": 2, "stop": None, "count": 2},
        "test": {"epoch": 0, "step": 0, "stop": 2, "count": 2},
    }
    with wire.served(RECORDED_IN) as client:
        messages = {"actions": client.actions()}
        for mode, order in orders.items():
            description = client.act("describe", wire.encoded(**order))
            digest = hashlib.sha256(description.encode()).hexdigest()
            ticket = wire.encoded(**order, **ranges[mode], client=mode, digest=digest)
            table, remarks = client.get(ticket)
            with pyarrow.ipc.new_stream(str(OUT / f"wire-{mode}.arrows"), table.schema) as stream:
                stream.write_table(table)
            messages[mode] = {
                "order": wire.encoded(**order),
                "description": description,
                "ticket": ticket,
                "remarks": remarks,
            }
        for action in "health", "statistics":
            messages[action] = types_by_key(json.loads(client.act(action)))
        request = wire.encoded(client="train")
        messages["release"] = {"request": request, "reply": client.act("release", request)}
    save_json("wire", messages)


def record_surface():
    names = {
        f"{module}.{name}": surface.describe(thing)
        for module in surface.MODULES
        for name, thing in surface.public_objects(module).items()
    }
    save_json("names", names)

    (RECORDED_IN / "empty.yaml").write_text("{}")
    defaults, recipes = surface.flat_config(load_config(RECORDED_IN / "empty.yaml")), {}
    for file in sorted((CHECKOUT / "configs").glob("*-*.yaml")):  # Not `class_name.yaml`.
        keys = surface.flat_config(load_config(file))
        recipes[file.name] = {key: value for key, value in keys.items() if value != defaults[key]}
    save_json("configs", {"defaults": defaults, "recipes": recipes})


def record_commands():
    options = {"yolo-data": commands.options_of()}
    for command in commands.choices_in(options["yolo-data"][""]):
        options[f"yolo-data {command}"] = commands.options_of(command)
    save_json("commands", options)
    reports = {name: types_by_key(commands.report(name, UNTIDY)) for name in commands.REPORTS}
    save_json("reports", reports)


def save_summary(name, batches):
    summaries.save(OUT / f"batches/{name}.npz", summaries.summarise(batches))


def save_json(name, content):
    (OUT / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("error", DataWarning)  # The tests would fail on it.
    main()
