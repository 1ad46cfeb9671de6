"""Servers feed one epoch only if they hold the same image files."""

import json
import os
import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from PIL import Image

from tests.helpers import config, texture, write, write_dataset
from tests.service.serving import assert_same_batches, local_batches, remote, serving
from yolo_data import DataError, Loader, from_records, open_index
from yolo_data.export import export
from yolo_data.service import served_data
from yolo_data.service.access import Credentials, Endpoint, Token, host_and_port
from yolo_data.service.connection import Connection
from yolo_data.service.protocol import SampleOptions, Ticket, UnavailableError
from yolo_data.storage.files import Storage

pytest.importorskip("pyarrow.flight")
digest_of = partial(served_data.digest_of_files, storage_timeout=60)
CFG = config(32)


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", 8, (60, 80), ".bmp")


def copy_of(data, name="copy"):
    """Copy it as to another host: into another folder, and with other times."""
    copy = shutil.copytree(data, data.parent / "elsewhere" / name)
    for file in copy.rglob("*"):
        os.utime(file, (1e9, 1e9))
    return copy


def repaint(file, rows=slice(None)):
    pixels = np.array(Image.open(file))
    pixels[rows] = 255 - pixels[rows]
    write(file, pixels)


def test_true_copies_feed_one_epoch_and_other_pixels_are_refused(data):
    other = copy_of(data, "other")
    repaint(other / "images" / "0005.bmp")
    with serving(data, CFG) as first, serving(copy_of(data), CFG) as second:
        with remote([first, second]) as loader, Loader(data, CFG, device="cpu") as local:
            assert loader.state_dict() == local.state_dict()  # So a saved state still loads.
            assert_same_batches(loader, local_batches(data, CFG))
        with serving(other, CFG) as third, pytest.raises(DataError, match="image files differ"):
            remote([first, third])


def test_a_ticket_is_refused_by_a_server_that_restarts_with_other_files(data):
    token, options = Token.new(), SampleOptions("train", 4, 0, 0, 1)
    with serving(data, CFG, endpoint=Endpoint(port=0, token=token)) as address:
        connection = Connection(address, Credentials(token), 60)
        connection.describe(options)
    repaint(data / "images" / "0000.bmp")
    steps = {"epoch": 0, "step": 0, "stop": 1, "count": 1}
    ticket = Ticket(**vars(options), client="test", digest=connection.digest, **steps)
    endpoint = Endpoint(port=host_and_port(address)[1], token=token)
    with serving(data, CFG, endpoint=endpoint), closing(connection):
        assert json.loads(connection.act("health"))["files"].keys() == {"train", "test"}
        with pytest.raises(UnavailableError, match="not the one described"):  # noqa: SIM117
            with connection.reply_to(ticket) as chunks:
                list(chunks)


def test_the_digest_sees_past_the_start_of_a_file(data):
    other = copy_of(data)
    repaint(other / "images" / "0003.bmp", slice(20, 22))
    indexes = open_index(data), open_index(other)
    assert (indexes[0].content_keys == indexes[1].content_keys).all()
    assert digest_of(indexes[0]) != digest_of(indexes[1])


def test_the_digest_covers_every_file_and_reads_only_a_few(data, monkeypatch):
    other = copy_of(data)
    repaint(other / "images" / "0007.bmp")
    indexes, read, paths = (open_index(data), open_index(other)), Storage.read, []
    monkeypatch.setattr(served_data, "_PROBED_IMAGES", 2)
    monkeypatch.setattr(
        Storage, "read", lambda self, path, *span: paths.append(path) or read(self, path, *span)
    )
    assert digest_of(indexes[0]) != digest_of(indexes[1])
    assert sorted(map(os.path.basename, paths)) == ["0000.bmp"] * 2 + ["0004.bmp"] * 2


def test_shards_and_tiles_have_the_digest_of_their_files(data, tmp_path):
    index = open_index(data)
    export({"train": index}, tmp_path / "shards", "shards")
    assert digest_of(open_index(tmp_path / "shards")) == digest_of(index)
    assert digest_of(index.tiles(32)) == digest_of(index)


def test_records_that_were_never_read_are_told_apart():
    def index_of(seed):
        image = partial(texture, 40, 30, seed)
        record = {"image": image, "size": (40, 30), "boxes": [[5, 5, 20, 20]], "classes": [0]}
        return from_records([record], ["a"])

    assert digest_of(index_of(0)) == digest_of(index_of(0)) != digest_of(index_of(1))
