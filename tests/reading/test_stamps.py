"""The stamps by which the label cache tells that files have changed."""

import os

import pytest

from tests.helpers import ROW, write
from yolo_data.reading import stamps
from yolo_data.storage import files


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs Linux")
def test_the_compiled_stamps_are_those_of_python(tmp_path, monkeypatch):
    paths = [str(write(tmp_path / f"{'é' * (n % 40)}{n}", ROW * n)) for n in range(200)]
    paths[::50] = [str(tmp_path), "/no/such", os.fsdecode(b"/\xff"), paths[1] + "/below"]
    os.utime(paths[2], ns=(1, 4_000_000_000_999_999_999))
    monkeypatch.setattr(stamps, "_LEAST_COMPILED_BYTES", 0)
    monkeypatch.setattr(stamps, "_CHUNK_BYTES", 4096)
    found = stamps.Stamps(stamps.pack_paths(paths), files.Storage())
    assert found.values.tolist() == [list(files.Storage().stamp_of(path)) for path in paths]
    assert found.files.are_unchanged(files.Storage())
