"""The release's rules for naming and stamping cache files.

A cache belongs to absolute paths and file times, which a stored file cannot bring along. These
functions give it those of a new dataset, as if the release had written it there.
"""

import hashlib
import json
import os
import struct
import zlib
from fractions import Fraction

import numpy as np

from . import RECORDED_IN
from .datasets import NAMES, SMALL

_RULES = f"LabelRules(names={NAMES!r}, class_count=100000, pose_length=None)"
_LABEL_CACHE_ARRAYS = 8  # A header, two of paths, two of images, two of boxes, and checksums.
_HEADER_BYTES = 4096
_STAMP = struct.Struct("<qqq")  # Size, modification time and change time.
_RECORD_BYTES = _STAMP.size + 8  # The pixels' checksum follows the stamp.


def label_cache_path(cache, data):
    """Name the label cache of the split `train`."""
    source = (
        f"YoloSource(places=({str(data / 'images/train')!a},), root={str(data)!a}, "
        f"is_whole=False, rules={_RULES}, notes=())"
    )
    return cache / "index" / f"{_digest(source.encode())[:24]}.v1.npy"


def install_label_cache(stored, cache, data):
    with open(stored, "rb") as stream:
        header, _, _, *images_and_boxes, _ = (np.load(stream) for _ in range(_LABEL_CACHE_ARRAYS))
    old, new = (json.dumps(str(folder))[1:-1] for folder in (RECORDED_IN / "untidy", data))
    header = json.loads(header.tobytes().decode().replace(old, new))

    images = _image_paths(data, "train")
    labels = sorted(map(str, (data / "labels/train").iterdir()))
    image_lines, label_lines = "\n".join(images), "\n".join(labels)
    facts = f"(({_RULES}, [], {image_lines!a}), {label_lines!a}, {_stamps(labels)!a})"
    header.update(label_key=_digest(facts.encode()), image_key=_stamps(images))

    paths = [os.fsencode(path) for path in images]
    arrays = [
        np.frombuffer(json.dumps(header).encode(), np.uint8),
        np.frombuffer(b"".join(paths), np.uint8),
        np.cumsum([0, *map(len, paths)], dtype=np.int64),
        *images_and_boxes,
    ]
    checksums = [zlib.crc32(repr(array.shape).encode() + array.tobytes()) for array in arrays]
    file = label_cache_path(cache, data)
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as stream:
        for array in (*arrays, np.array(checksums)):
            np.save(stream, array)


def disk_cache_path(cache, data, cfg):
    """Name the disk cache of the split `val`."""
    model, pictures = cfg.model, SMALL["val"]
    width, height = model.image_width or model.image_size, model.image_height or model.image_size
    size = width if width == height else f"{width}x{height}"
    owner = ascii((str(data / "images/val"), size, model.input_channels)).encode()

    layout = b"".join(map(os.fsencode, _image_paths(data, "val")))
    for picture in pictures:
        scale = min(Fraction(width, picture.width), Fraction(height, picture.height), 1)
        layout += struct.pack("<qq", round(picture.width * scale), round(picture.height * scale))
    layout += bytes(picture.orientation for picture in pictures)
    return cache / "pixels" / f"{_digest(owner)[:16]}-{_digest(layout)[:16]}.v1.pixels"


def install_disk_cache(stored, cache, data, cfg):
    content = bytearray(stored.read_bytes())
    header = {**json.loads(content[:_HEADER_BYTES]), "origin": str(data / "images/val")}
    content[:_HEADER_BYTES] = json.dumps(header).encode().ljust(_HEADER_BYTES)
    for number, stat in enumerate(map(os.stat, _image_paths(data, "val"))):
        offset = _HEADER_BYTES + number * _RECORD_BYTES
        _STAMP.pack_into(content, offset, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    file = disk_cache_path(cache, data, cfg)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def unpacked_path(cache, archive):
    """Name the folder that holds the members of an archive, which is a Path or a URL."""
    if isinstance(archive, str):
        identity = (archive,)
    else:
        identity = (str(archive), archive.stat().st_size, archive.stat().st_mtime_ns)
    return cache / "archives" / f"{_digest(ascii(identity).encode())[:24]}.v1"


def _image_paths(data, split):
    return [str(data / "images" / split / picture.name) for picture in SMALL[split]]


def _stamps(paths):
    stats = map(os.stat, paths)
    return _digest(b"".join(struct.pack("ddd", s.st_size, s.st_mtime, s.st_ctime) for s in stats))


def _digest(content):
    return hashlib.sha256(content).hexdigest()
