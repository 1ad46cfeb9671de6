"""Files of a JSON header and `.npy` arrays laid end to end, which processes can map and share.

One file can be replaced atomically, where a folder of them cannot. The header is the first array,
and the last holds a checksum of each of the others. Each starts at a multiple of 64 bytes.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import zlib
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import psutil

from yolo_data.storage.cache_folder import make_private_folder
from yolo_data.storage.paths import parents
from yolo_data.support.atomic import written_atomically

_ALIGNMENT = 64
_LEAST_MAPPED_BYTES = 2**24
# On these, another host may replace the file, and a process that had mapped it would be killed.
_SHARED_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "9p")


def header_of(file: Path) -> Any:
    """Read only the header. For a damaged file, numpy's or json's error passes through."""
    return json.loads(np.load(file, allow_pickle=False).tobytes())


def load(file: Path) -> tuple[Any, list[np.ndarray]]:
    """Return the header and the arrays. For a damaged file, numpy may raise any error."""
    with open(file, "rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        if size >= _LEAST_MAPPED_BYTES and _is_on_local_drive(file):
            # Private, so that the arrays count as writable and no loop is compiled a second time.
            content: Any = mmap.mmap(stream.fileno(), size, access=mmap.ACCESS_COPY)
        else:
            content = np.fromfile(stream, np.uint8)
        arrays, start = [], 0
        while start < size:
            stream.seek(start)
            np.lib.format.read_magic(stream)
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            array = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
            arrays.append(array.reshape(shape))
            start = stream.tell() + array.nbytes
            start += -start % _ALIGNMENT
    header, *contents, checksums = arrays
    if checksums.tolist() != _checksums([header, *contents]):
        raise ValueError("wrong checksum")
    return json.loads(header.tobytes()), contents


def save(file: Path, header: Any, arrays: Sequence[np.ndarray]) -> None:
    parts = [np.frombuffer(json.dumps(header).encode(), np.uint8)]
    parts += map(np.ascontiguousarray, arrays)
    make_private_folder(file.parent)
    with written_atomically(file) as draft, open(draft, "wb") as stream:
        for array in (*parts, np.array(_checksums(parts))):
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            np.save(stream, array, allow_pickle=False)


def _checksums(parts: Sequence[np.ndarray]) -> list[int]:
    return [
        zlib.crc32(part.ravel().data, zlib.crc32(repr((part.shape, part.dtype.str)).encode()))
        for part in parts
    ]


def _is_on_local_drive(file: Path) -> bool:
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    folders = parents(os.path.realpath(file))
    kind = next((kinds[folder] for folder in folders if folder in kinds), "")
    return not kind.startswith(_SHARED_FILE_SYSTEMS)
