"""Record a release's golden files, in a folder that is named after its version.

    cd tests && PYTHONPATH=path/to/checkout/of/the/release python -m release.record

Use the oldest Python and libraries that the release supports, with the `multimodal` extra.
"""

import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import yolo_data
from yolo_data import DataWarning, load_config, open_index

from . import cases, commands, datasets, summaries, surface
from .json_keys import types_by_key

OUT = Path(__file__).parent / yolo_data.__version__
CHECKOUT = Path(yolo_data.__file__).parent.parent
RECORDED_IN = Path(tempfile.gettempdir(), "yolo-data-release")
CACHE, SMALL, UNTIDY = (RECORDED_IN / name for name in ("cache", "small", "untidy"))


def main():
    print(f"Recording {CHECKOUT} in {OUT}")
    RECORDED_IN.mkdir()
    try:
        os.environ["YOLO_DATA_CACHE"] = str(CACHE)
        OUT.mkdir(exist_ok=True)
        write_datasets()
        record_batches()
        record_index()
        record_methods()
        record_captions()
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


def record_index():
    index = open_index(UNTIDY)
    paths = [os.path.relpath(index.path(i), UNTIDY) for i in range(len(index))]
    save_json("index", {path: index.boxes(i).tolist() for i, path in enumerate(paths)})


def record_methods():
    for mode in cases.MODES:
        batch = cases.last_small_batch(SMALL, mode)
        answers = {method: getattr(batch, method)().numpy() for method in cases.METHODS[mode]}
        summaries.save(OUT / f"batches/methods-{mode}.npz", answers)


def record_captions():
    shutil.copyfile(datasets.write_captions(RECORDED_IN), OUT / "captions.arrow")


def record_surface():
    save_json("documented_names", surface.documented_names(CHECKOUT))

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
