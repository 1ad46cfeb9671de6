"""Damaged tar archives are refused, and never read in part."""

import gzip
import io
import tarfile

import pytest

from tests.helpers import write
from tests.storage.archives import tar_of, unpack
from yolo_data import DataError
from yolo_data.storage.containers import whole_members

MEMBERS = {"PK0001.txt": b"a" * 700, "b" * 120: b"b" * 512, "c": b"c", "empty": b""}


class ForwardOnly(io.BytesIO):
    def seek(self, offset):
        assert offset >= self.tell()
        return super().seek(offset)


def names_in(data):
    with tarfile.open(fileobj=ForwardOnly(data), mode="r:") as tar:
        return [member.name for member in whole_members(tar)]


def replaced(data, start, new):
    return data[:start] + new + data[start + len(new) :]


WHOLE = tar_of(MEMBERS)
THIRD, LAST, END = 3584, 4608, 5120  # Where two headers begin, and then the zeros.
ZIPPED = gzip.compress(WHOLE)
DAMAGED = {
    "a header": replaced(WHOLE, THIRD, b"x"),
    "the last header": replaced(WHOLE, LAST, b"x"),
    "a zeroed header": replaced(WHOLE, THIRD, bytes(512)),
    "a zeroed first header": replaced(WHOLE, 0, bytes(512)),
    "a long run of zeros": WHOLE[:THIRD] + bytes(3_000_000) + WHOLE[THIRD:],
    "joined": WHOLE + WHOLE,
    "a compressed header": gzip.compress(replaced(WHOLE, LAST, b"x")),
    "the checksum": replaced(ZIPPED, len(ZIPPED) - 8, bytes(4)),
    "no checksum": ZIPPED[:-8],
}


def test_a_whole_archive_is_read_forward_only():
    assert names_in(WHOLE) == names_in(WHOLE[: END + 1024]) == list(MEMBERS)
    assert names_in(tar_of({})) == []


def test_a_cut_is_caught_wherever_it_is():
    for end in range(0, END + 1024, 128):
        with pytest.raises(tarfile.ReadError):
            names_in(WHOLE[:end])


@pytest.mark.parametrize("damage", DAMAGED)
def test_damage_is_refused(tmp_path, cache, damage):
    archive = write(tmp_path / "a.tar", DAMAGED[damage].replace(b"PK0", b"KP0"))
    with pytest.raises(DataError, match="not a whole zip or tar"):
        unpack(str(archive), cache)
    with pytest.raises(tarfile.ReadError), tarfile.open(archive) as tar:
        list(whole_members(tar))


def test_a_tar_whose_first_name_starts_like_a_zip_is_unpack(tmp_path, cache):
    folder = cache / unpack(str(write(tmp_path / "a.tar", WHOLE)), cache)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == MEMBERS
