"""Generated data for each pipeline, in the formats that real data comes in."""

from __future__ import annotations

import base64
import itertools
import json
import pickle
import zlib
from pathlib import Path
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.layout.padding import length_mask, pad_rows
from yolo_data.multimodal.captions.arrow_files import write_caption_arrow
from yolo_data.storage.cache_folder import written_once
from yolo_data.support.imports import import_extra
from yolo_data.synthetic import synthetic_dataset

_VERSION = 1  # Part of each folder's name. Raise it when the data changes.
_WORDS = ("a", "the", "is", "two", "red", "dog", "kite", "man", "on", "yes", "no", "what", "there")


class Size(NamedTuple):
    images: int = 96
    feature_width: int = 2048
    classes: int = 1601


SIZE = Size()


class WordTokenizer:
    """Stands in for BERT's, so that synthetic data needs no download. A word's id is its hash."""

    cls_token_id, sep_token_id, mask_token_id = 101, 102, 103

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return [1000 + zlib.crc32(word.encode()) % 29000 for word in text.split()]

    def __call__(self, texts: Sequence[str], max_length: int, **options: Any) -> dict[str, Any]:
        rows = [
            [self.cls_token_id, *self.encode(text)[: max_length - 2], self.sep_token_id]
            for text in texts
        ]
        padded = pad_rows(np.concatenate(rows), np.array(list(map(len, rows))), max_length)
        return {
            "input_ids": torch.from_numpy(padded.rows),
            "attention_mask": torch.from_numpy(length_mask(padded.lengths, max_length)).long(),
        }


def generated(write: Callable[[Path, Size], None]) -> Path:
    """Return the folder that `write` fills, in the cache. The first call writes it."""
    name = "-".join([write.__name__.partition("_")[2], *map(str, SIZE)])
    return written_once(f"synthetic/{name}.v{_VERSION}", lambda folder: write(folder, SIZE))


def write_dialogs(folder: Path, size: Size) -> None:
    """Write `dialogs.json` and the database `features`."""
    rng = np.random.default_rng(0)

    def one_round() -> dict[str, Any]:
        options, truth = rng.choice(500, 100, replace=False).tolist(), int(rng.integers(100))
        entry = {"question": int(rng.integers(500)), "answer": options[truth], "gt_index": truth}
        return {**entry, "answer_options": options}

    def record(image_id: int) -> tuple[str, bytes]:
        arrays = _regions(rng, 36, size)
        buffers = {
            "features": arrays["features"],
            "boxes": arrays["norm_bb"][:, :4] * (640, 480, 640, 480),
            "cls_prob": arrays["soft_labels"],
        }
        entry = {key: base64.b64encode(rows.astype("<f4").data) for key, rows in buffers.items()}
        facts = {"image_id": image_id, "image_w": 640, "image_h": 480, "num_boxes": 36}
        return str(image_id), pickle.dumps({**facts, **entry}, 4)

    ids = range(size.images)
    data = {
        "questions": [_sentence(rng, 3, 10) for _ in range(500)],
        "answers": [_sentence(rng, 1, 8) for _ in range(500)],
        "dialogs": [
            {
                "image_id": image_id,
                "caption": _sentence(rng, 8, 16),
                "dialog": [one_round() for _ in range(10)],
            }
            for image_id in ids
        ],
    }
    _write_json(folder / "dialogs.json", {"version": "1.0", "data": data})
    keys = pickle.dumps([str(image_id).encode() for image_id in ids], 4)
    _write_database(folder / "features", map(record, ids), {"keys": keys})


def write_regions(folder: Path, size: Size) -> None:
    """Write UNITER's uncompressed `features`, and `texts` with five for each image."""
    msgpack, lz4 = import_extra("msgpack", "multimodal"), import_extra("lz4.frame", "multimodal")
    rng = np.random.default_rng(0)
    counts = {f"{number:06}.npz": int(rng.integers(10, 101)) for number in range(size.images)}

    def record(name: str) -> tuple[str, bytes]:
        members = {
            key: {
                b"nd": True,
                b"type": "<f2",
                b"shape": array.shape,
                b"data": array.astype("<f2").tobytes(),
            }
            for key, array in _regions(rng, counts[name], size).items()
        }
        return name, msgpack.packb(members)

    features, keys = folder / "features", {"__keys__": json.dumps(list(counts)).encode()}
    _write_database(features / "feat_th0.2_max100_min10", map(record, counts), keys)
    _write_json(features / "nbb_th0.2_max100_min10.json", counts)

    image_of = {str(number): name for number, name in enumerate(5 * list(counts))}
    ids = {text: WordTokenizer().encode(_sentence(rng, 5, 30)) for text in image_of}
    texts = (
        (text, lz4.compress(msgpack.packb({"input_ids": ids[text], "img_fname": name})))
        for text, name in image_of.items()
    )
    _write_database(folder / "texts", texts, {})
    _write_json(folder / "texts/id2len.json", {text: len(tokens) for text, tokens in ids.items()})
    _write_json(folder / "texts/txt2img.json", image_of)
    meta = {"CLS": 101, "SEP": 102, "MASK": 103, "v_range": [1000, 30000]}
    _write_json(folder / "texts/meta.json", meta)


def write_captions(folder: Path, size: Size) -> None:
    """Write `captions.arrow`, with the detector's synthetic images."""
    import_extra("pyarrow", "multimodal")
    rng, images = np.random.default_rng(0), synthetic_dataset(size.images) / "images"
    names = sorted(file.name for file in images.iterdir())
    document = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": number, "caption": _sentence(rng, 8, 16)}
            for number in range(len(names))
            for _ in range(rng.integers(3, 6))
        ],
    }
    _write_json(folder / "captions.json", document)
    write_caption_arrow(folder / "captions.json", images, folder / "captions.arrow")


def _sentence(rng: np.random.Generator, shortest: int, longest: int) -> str:
    return " ".join(rng.choice(_WORDS, rng.integers(shortest, longest + 1)))


def _regions(rng: np.random.Generator, count: int, size: Size) -> dict[str, np.ndarray]:
    corners = np.sort(rng.random((count, 2, 2)), axis=1).reshape(count, 4)
    scores = rng.random((count, size.classes), np.float32) ** 8
    return {
        "features": np.maximum(rng.standard_normal((count, size.feature_width), np.float32), 0),
        "norm_bb": np.hstack([corners, corners[:, 2:] - corners[:, :2]]),
        "conf": np.linspace(0.9, 0.3, count),
        "soft_labels": scores / scores.sum(axis=1, keepdims=True),
    }


def _write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content))


def _write_database(
    folder: Path, records: Iterable[tuple[str, bytes]], index: dict[str, bytes]
) -> None:
    lmdb = import_extra("lmdb", "multimodal")
    folder.mkdir(parents=True)
    try:
        with lmdb.open(str(folder), map_size=2**20, lock=False, sync=False) as environment:
            for key, value in itertools.chain(records, index.items()):
                while not _try_put(lmdb, environment, key, value):
                    environment.set_mapsize(2 * environment.info()["map_size"])
    except lmdb.Error as error:
        raise OSError(None, str(error)) from error


def _try_put(lmdb: Any, environment: Any, key: str, value: bytes) -> bool:
    """Return False if the map is full. It starts small, since `ulimit -v` counts all of it."""
    try:
        with environment.begin(write=True) as transaction:
            transaction.put(key.encode(), value)
    except lmdb.MapFullError:
        return False
    return True
