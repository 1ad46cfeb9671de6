"""Items and stores that the tests make. The stores are written without the package's code."""

import base64
import io
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import write
from yolo_data import multimodal as mm

# Each collate, with whether its items have text and soft labels.
COLLATES = {
    "mrfr": (mm.mrfr_collate, True, False),
    "mrc": (mm.mrc_collate, True, True),
    "mrfr-image": (mm.mrfr_only_img_collate, False, False),
    "mrc-image": (mm.mrc_only_img_collate, False, True),
}
META = {"CLS": 101, "SEP": 102, "MASK": 103, "v_range": [106, 28996]}


def seeded(seed=0):
    return np.random.default_rng(seed)


def assert_equal(actual, expected, where="result"):
    """Compare types, keys, dtypes, shapes and values, at any depth."""
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), where
        for number, pair in enumerate(zip(actual, expected)):
            assert_equal(*pair, f"{where}[{number}]")
    elif isinstance(expected, (torch.Tensor, np.ndarray)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert (actual == expected).all(), where
    else:
        assert actual == expected, where


def assert_rate(hits, trials, rate):
    """Allow 4.5 standard deviations. The seeds are fixed, so a pass is repeatable."""
    assert abs(hits - trials * rate) <= 4.5 * (trials * rate * (1 - rate)) ** 0.5


def region_item(rng, has_text, has_labels, tokens=(2, 9), regions=(1, 9), widths=(4, 3), rate=0.4):
    t, n = int(rng.integers(*tokens)) * has_text, int(rng.integers(*regions))
    mask = rng.random(n) < rate
    mask[rng.integers(n)] = True
    arrays = [rng.random((n, width), np.float32) + 1 for width in (widths[0], 7, widths[1])]
    parts = [*arrays[: 2 + has_labels], np.ones(t + n, np.int64), mask]
    if has_text:
        parts = [rng.integers(1, 50, t), *parts, np.concatenate([np.zeros(t, bool), mask])]
    return tuple(map(torch.from_numpy, parts))


def detections(count, width=4, seed=0, confident=None):
    rng = seeded(seed)
    shapes = {"features": width, "norm_bb": 6, "soft_labels": 3}
    arrays = {key: rng.uniform(0.1, 1, (count, size)) for key, size in shapes.items()}
    arrays["conf"] = np.where(
        np.arange(count) < (count if confident is None else confident), 0.9, 0.1
    )
    return {key: array.astype(np.float16) for key, array in arrays.items()}


def write_lmdb(path, records, subdir=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"map_size": 2**33, "subdir": subdir, "lock": False, "sync": False}
    with pytest.importorskip("lmdb").open(str(path), **options) as environment:
        for key, value in records.items():
            with environment.begin(write=True) as transaction:
                transaction.put(key.encode(), value)
    return path


def npz_bytes(arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def msgpack_bytes(arrays, kind=b""):
    members = {
        key: {
            b"nd": True,
            b"type": a.dtype.str,
            b"kind": kind,
            b"shape": a.shape,
            b"data": a.tobytes(),
        }
        for key, a in arrays.items()
    }
    return pytest.importorskip("msgpack").packb(members)


def write_detections(folder, images, name="all_compressed"):
    encode = npz_bytes if name.endswith("_compressed") else msgpack_bytes
    records = {key: encode(arrays) for key, arrays in images.items()}
    write_lmdb(folder / name, {**records, "__keys__": json.dumps(list(images)).encode()})
    return folder


def write_npz_folder(folder, images):
    for name, arrays in images.items():
        write(folder / name, npz_bytes(arrays))
    return folder


def write_texts(folder, texts, meta=META):
    lz4, msgpack = pytest.importorskip("lz4.frame"), pytest.importorskip("msgpack")
    write_lmdb(folder, {key: lz4.compress(msgpack.packb(text)) for key, text in texts.items()})
    write(folder / "id2len.json", json.dumps({k: len(v["input_ids"]) for k, v in texts.items()}))
    write(folder / "txt2img.json", json.dumps({k: v["img_fname"] for k, v in texts.items()}))
    write(folder / "meta.json", json.dumps(meta))
    return folder


def dialog_record(count=3, width=4, seed=0):
    rng = seeded(seed)
    arrays = {
        "features": rng.uniform(1, 2, (count, width)),
        "boxes": np.tile([20, 10, 120, 40], (count, 1)),
        "cls_prob": rng.uniform(size=(count, 5)),
    }
    buffers = {key: base64.b64encode(a.astype("<f4").tobytes()) for key, a in arrays.items()}
    return {"image_w": 200, "image_h": "50", "num_boxes": str(count), **buffers}


def write_dialog_features(path, records, subdir=True):
    values = {str(key): pickle.dumps(record) for key, record in records.items()}
    keys = pickle.dumps([key.encode() for key in values])
    return write_lmdb(path, {**values, "keys": keys}, subdir)


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        file, kind, **options
    )
    return file.getvalue()


def word_lengths(captions, padding, truncation, max_length, return_tensors):
    """A tokenizer that gives each word its length as its id."""
    assert (padding, truncation, return_tensors) == ("max_length", True, "pt")
    rows = [[len(word) for word in caption.split()][:max_length] for caption in captions]
    ids = torch.tensor([row + [0] * (max_length - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "token_type_ids": ids * 0}


def caption_mapper(images, image_format="RGB", side=None, **arguments):
    table = pytest.importorskip("pyarrow").table({"image": images})
    resize = mm.build_transform_gen({"INPUT": {"IMAGE_SIZE": side}}, True) if side else []
    settings = {"tokenizer": word_lengths, "max_token_num": 4, "arrows": [table], **arguments}
    return mm.VLPreDatasetMapper(tfm_gens=resize, image_format=image_format, **settings)
