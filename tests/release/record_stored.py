"""Record what a release's users store: exports, shards, states and a caption file.

    cd tests && PYTHONPATH=path/to/checkout/of/the/release python -m release.record_stored

The folder that `stored.STORED` names must not exist yet. Use the oldest supported libraries.
"""

import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import yolo_data
from yolo_data import DataWarning, open_index
from yolo_data.export import export

from . import summaries
from .datasets import write_captions
from .stored import EXPORTS, RUNS, STORED, read_back, summary_of, with_a_state, write_sources


def main():
    assert yolo_data.__version__ == STORED.name
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["YOLO_DATA_CACHE"] = f"{scratch}/cache"
        sources = write_sources(Path(scratch))
        record_exports(sources)
        record_states(sources)
        shutil.copyfile(write_captions(Path(scratch)), STORED / "captions.arrow")


def record_exports(sources):
    names = {}
    for name, (source, format, task, max_side) in EXPORTS.items():
        cfg = {"dataset.task": task}
        splits = {split: open_index(sources[source], split, cfg) for split in ("train", "val")}
        export(splits, STORED / "exports" / name, format, copy=True, max_side=max_side)
        for mode in ("train", "test"):
            names[name], batches = read_back(name, mode)
            summaries.save(STORED / f"batches/{name}-{mode}.npz", summary_of(batches))
    (STORED / "names.json").write_text(json.dumps(names) + "\n")


def record_states(sources):
    states = {}
    for name, run in RUNS.items():
        with run.loader(sources) as loader:
            states[name], batches = with_a_state(loader)
        summaries.save(STORED / f"batches/{name}.npz", summary_of(batches))

    # A state has version 2 if the batch size has changed during its epoch.
    with RUNS["mosaic"].loader(sources, batch_size=1) as loader:
        loader.load_state_dict(states["mosaic"])
        states["version-2"], batches = with_a_state(loader)
    assert states["version-2"]["version"] == 2
    summaries.save(STORED / "batches/version-2.npz", summary_of(batches))
    (STORED / "states.json").write_text(json.dumps(states, indent=1) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", DataWarning)
    main()
