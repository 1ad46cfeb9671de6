"""A named pipe, a device or a socket in place of a file is named at once, and never waited for."""

import os
import socket
import threading
from contextlib import contextmanager

import pytest

from tests.helpers import config, one_epoch, write, write_dataset
from tests.reading import writers as formats
from tests.reading.container_writers import write_shards
from yolo_data import DataError, DataWarning, load_config, open_index
from yolo_data.export import export
from yolo_data.service.access import Token

KINDS = ["a named pipe", "a device", "a socket"]


def replace_with(kind, path, monkeypatch):
    path.unlink()
    if kind == "a named pipe":
        os.mkfifo(path)
    elif kind == "a device":
        path.symlink_to("/dev/zero")
    else:
        with monkeypatch.context() as patch, socket.socket(socket.AF_UNIX) as listener:
            patch.chdir(path.parent)  # A socket's path must be short.
            listener.bind(path.name)


def said(action):
    """Return the error or the notes. A thread runs it, so that a fault cannot hang the tests."""
    words = []

    def run():
        try:
            words.append(" ".join(map(str, action().notes)))
        except DataError as error:
            words.append(str(error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(60)
    assert words, "It hangs, or raises another error."
    return words[0]


def packed(folder):
    export(open_index(write_dataset(folder.with_name("loose"), 2)), folder, "shards")


def shards(folder):
    write_shards(open_index(write_dataset(folder.with_name("loose"), 2)), folder)


def with_names(folder):
    write(write_dataset(folder, 2) / "classes.txt", "ant\nbee")


@pytest.mark.parametrize(
    "writer",
    [formats.ultralytics, formats.autosplit, formats.coco, formats.voc, with_names, shards, packed],
)
def test_any_file_of_a_dataset_is_named(tmp_path, writer, monkeypatch):
    data = tmp_path / "data"
    writer(data)
    samples = {(file.parent, file.suffix): file for file in sorted(data.rglob("*.*"))}
    for number, file in enumerate(filter(os.path.isfile, samples.values())):
        content, kind = file.read_bytes(), KINDS[number % 3]
        replace_with(kind, file, monkeypatch)
        texts = [said(lambda split=split: open_index(data, split)) for split in ("train", "val")]
        assert any(file.name in text for text in texts), (file, texts)
        file.unlink()
        write(file, content)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["data.yaml", "a.txt", "a.json", "a.zip", "a.parquet"])
def test_one_that_is_named_as_the_dataset_or_the_config_is_refused(
    tmp_path, kind, name, monkeypatch
):
    replace_with(kind, file := write(tmp_path / name, ""), monkeypatch)
    assert f"is {kind}" in said(lambda: open_index(file))
    assert f"is {kind}" in said(lambda: load_config(file))


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_that_is_replaced_after_the_scan_counts_as_damaged(tmp_path, kind, monkeypatch):
    index = open_index(write_dataset(tmp_path / "data", 24))
    replace_with(kind, tmp_path / "data/images/0003.png", monkeypatch)
    with pytest.warns(DataWarning, match=f"0003.png.*is {kind}"):
        one_epoch(index, config(32), mode="test")


def test_a_config_or_a_token_may_come_from_a_pipe_of_the_shell():
    @contextmanager
    def piped(text):
        reader, writer = os.pipe()
        os.write(writer, text.encode())
        os.close(writer)
        yield f"/dev/fd/{reader}"
        os.close(reader)

    with piped("base: training-640\nmodel: {image_size: 96}") as path:
        assert load_config(path).model.image_size == 96
    with piped("word\n") as path:
        assert Token.find(path).secret == "word"
