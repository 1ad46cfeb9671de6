"""The multimodal pipelines on their synthetic data, in one process.

Their floor decodes a record for each sample, and writes the bytes of the padded batch once.
"""

from __future__ import annotations

import base64
import pickle
from functools import partial
from itertools import cycle
from unittest import mock

import lmdb
import msgpack
import numpy as np
import torch
from harness.contenders import config
from PIL import Image

from cases.bench import Bench, Comparison
from yolo_data import multimodal
from yolo_data.multimodal import synthetic
from yolo_data.synthetic import synthetic_dataset


def stored_records(folder) -> list[bytes]:
    """Return those of the images, which are all but the short list of their keys."""
    (file,) = folder.rglob("data.mdb")
    with lmdb.open(str(file.parent), readonly=True, lock=False) as store, store.begin() as reading:
        return [value for key, value in reading.cursor() if b"keys" not in key]


def dialog_decoder():
    def decode():
        record = pickle.loads(next(records))
        return [base64.b64decode(record[name]) for name in ("features", "boxes", "cls_prob")]

    records = cycle(stored_records(synthetic.generated(synthetic.write_dialogs) / "features"))
    return decode


def regions_decoder(names):
    def decode():
        record = msgpack.unpackb(next(records))
        for name in names:
            torch.from_numpy(np.frombuffer(record[name][b"data"], np.float16).copy()).float()

    records = cycle(stored_records(synthetic.generated(synthetic.write_regions) / "features"))
    return decode


def captions_decoder():
    def decode():
        with Image.open(next(paths)) as image:
            return image.resize((224, 224), Image.Resampling.BILINEAR)

    paths = cycle((synthetic_dataset(synthetic.SIZE.images) / "images").iterdir())
    return decode


def pipeline(name: str, make_decoder, bench: Bench, mode="train", batch_size=32):
    def for_ever():
        while True:
            yield from loader

    def plain():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As the pipelines work.
        for _ in range(batch_size):
            decode()
        torch.set_num_threads(threads)
        return [np.ones_like(array) for array in arrays]

    size = synthetic.Size(images=max(bench.options.files // 4, 2))
    bench.stack.enter_context(mock.patch.object(synthetic, "SIZE", size))
    decode = make_decoder()  # First, since a process may open a database only once at a time.
    cfg = config({"model.mode": mode}, f"multimodal-{name}")
    dataset, collate = multimodal.open_pipeline(cfg)
    loader = multimodal.BatchLoader(
        dataset, collate, batch_size=batch_size, shuffle=mode == "train"
    )
    batches = for_ever()
    bench.stack.callback(batches.close)
    arrays = [value.numpy() for value in next(batches).values() if torch.is_tensor(value)]
    return Comparison(
        f"`{name}`, {mode} mode, at batch {batch_size}",
        bench.calls(partial(next, batches), batch_size),
        "Decoding, and filling a batch",
        bench.calls(plain, batch_size),
        "samples/s",
    )


_FEATURES = partial(regions_decoder, ["features"])
_WITH_LABELS = partial(regions_decoder, ["features", "soft_labels"])
CASES = {
    "multimodal/visdial": partial(pipeline, "visdial", dialog_decoder, batch_size=16),
    "multimodal/visdial-test": partial(
        pipeline, "visdial", dialog_decoder, mode="test", batch_size=4
    ),
    "multimodal/mrfr": partial(pipeline, "mrfr", _FEATURES),
    "multimodal/mrfr-image": partial(pipeline, "mrfr-image", _FEATURES, batch_size=4),
    "multimodal/mrc": partial(pipeline, "mrc", _WITH_LABELS),
    "multimodal/mrc-image": partial(pipeline, "mrc-image", _WITH_LABELS, batch_size=4),
    "multimodal/collate": partial(pipeline, "collate", _WITH_LABELS),
    "multimodal/captions": partial(pipeline, "captions", captions_decoder),
    "multimodal/captions-test": partial(
        pipeline, "captions", captions_decoder, mode="test", batch_size=4
    ),
}
