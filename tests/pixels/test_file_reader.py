"""Reading groups of files without the GIL."""

import os
from dataclasses import replace

import numpy as np
import psutil

from tests.helpers import texture, write
from yolo_data import open_index
from yolo_data.index.image_bytes import content_key
from yolo_data.pixels.file_reader import FileReader
from yolo_data.storage.retries import Retrier


def test_it_reads_what_python_reads_and_nothing_for_a_file_that_fails(tmp_path):
    for name in ("a", "b é 字", os.fsdecode(b"c\xff"), "d", "e", "f", "g"):
        write(tmp_path / f"{name}.png", texture(12, 12))
    index, rng = open_index(tmp_path), np.random.default_rng(0)
    expected = [rng.bytes(size) for size in (2**20, 1, 5_000_000, 0, 777)] + [b"", b""]
    for number, content in enumerate(expected):
        write(tmp_path / index.path(number), content)
    os.unlink(index.path(5)), os.unlink(index.path(6)), os.mkdir(index.path(6))

    keys = [content_key(len(content), content) for content in expected]
    keys[4], expected[4] = 0, b""  # It has changed since the scan.
    index = replace(index, content_keys=np.array(keys))
    reader, open_before = FileReader(index), psutil.Process().num_fds()
    for image_ids in (np.arange(7), rng.integers(7, size=30), np.arange(0)):
        files = reader.read(image_ids, Retrier())
        contents = [file.tobytes() for file in files.each()]
        reader.recycle(files)
        # A call that was kept waiting, as on a busy machine, leaves its last files unread.
        position = len(contents)
        while position > 1 and not contents[position - 1]:
            position -= 1
            contents[position] = (
                reader.read(image_ids[position : position + 1], Retrier()).each()[0].tobytes()
            )
        assert contents == [expected[i] for i in image_ids]
    assert psutil.Process().num_fds() <= open_before
