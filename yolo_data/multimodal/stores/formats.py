"""Decoding what stores hold: JSON files, and arrays in `.npz` or msgpack."""

from __future__ import annotations

import io
import os
import zipfile
from typing import IO, Any, Collection

import numpy as np

from yolo_data.errors import DataError
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import StrPath
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits
from yolo_data.support.imports import import_extra


def read_json(path: StrPath, kind: type = dict) -> Any:
    text = Storage().read_text(os.path.expanduser(path), limits.JSON_BYTES)
    content = parse_json(text, path, dict)
    if not isinstance(content, kind):
        raise DataError(f"{path} should hold a JSON {'object' if kind is dict else 'list'}.")
    return content


def read_counts(path: StrPath) -> dict[str, int]:
    """Read a JSON object that gives each name a number of regions or tokens."""
    counts: dict[str, int] = read_json(path)
    for name, count in counts.items():
        if type(count) is not int or count < 0:
            raise DataError(f"{path}: {name!r} has the count {count!r}, not a whole number from 0.")
    return counts


def npz_arrays(
    source: bytes | IO[bytes], wanted: Collection[str] | None, name: str
) -> dict[str, np.ndarray]:
    """Decode the `wanted` members, or all of them, and leave out scalars."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                key, suffix = os.path.splitext(member)
                if suffix == ".npy" and (wanted is None or key in wanted):
                    content = io.BytesIO(archive.read(member))
                    arrays[key] = np.lib.format.read_array(content, allow_pickle=False)
    except Exception as error:  # zipfile, zlib and numpy each have errors of their own.
        raise DataError(f"{name} is not an .npz of plain arrays: {error}.") from None
    return {key: array for key, array in arrays.items() if array.ndim}


def msgpack_map(content: bytes, name: str) -> dict[Any, Any]:
    msgpack = import_extra("msgpack", "multimodal")
    try:
        record = msgpack.unpackb(content, raw=False, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException):
        record = None
    if not isinstance(record, dict):
        raise DataError(f"{name} is not a msgpack map.")
    return record


def msgpack_arrays(
    content: bytes, wanted: Collection[str] | None, name: str
) -> dict[str, np.ndarray]:
    """Decode the `wanted` arrays in msgpack-numpy's layout. That library would unpickle objects."""
    arrays = {}
    for key, member in msgpack_map(content, name).items():
        if not isinstance(member, dict) or not member.get(b"nd"):
            continue
        if member.get(b"kind"):
            raise DataError(f"{name}: {key} has the kind {member[b'kind']!r}, not plain numbers.")
        try:
            array = np.frombuffer(member[b"data"], member[b"type"]).reshape(member[b"shape"])
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"{name}: {key} is not a valid array: {error}.") from None
        if array.ndim and (wanted is None or key in wanted):
            arrays[key] = array
    return arrays
