"""Input past a limit is refused with the cause, and large input below it is read."""

import io
import os
import threading
import time

import pytest
from PIL import Image

from tests.helpers import ROW, write, write_pair
from yolo_data import DataError, open_index
from yolo_data.support import limits
from yolo_data.support.parallel import map_with_progress

LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
ENTITY = "<!DOCTYPE a [<!ENTITY e {}>]><annotation>&e;</annotation>"


def jpeg_claiming(width, height):
    stream = io.BytesIO()
    Image.new("RGB", (16, 16)).save(stream, "JPEG")
    sides = height.to_bytes(2, "big") + width.to_bytes(2, "big")
    return stream.getvalue().replace(b"\x08\0\x10\0\x10\x03", b"\x08" + sides + b"\x03")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jpg", jpeg_claiming(40_000, 40_000), "40000x40000, past"),
        ("a.txt", limits.LABEL_FILE_BYTES + 1, "such a file may have"),
        ("a.txt", "\n" * (limits.LABEL_FILE_LINES + 1), "more than 1000000 lines"),
        ("data.yaml", limits.MANIFEST_BYTES + 1, "such a file may have"),
        ("data.yaml", LAUGHS, "expands to more than"),
        ("data.yaml", "names: &a [*a]", "expands to more than"),
        ("data.yaml", "names: " + "[" * 5000, "nested more than"),
        ("data.yaml", "names: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("data.yaml", "nc: !!int x", "must be a whole number"),
        ("instances_train.json", limits.JSON_BYTES + 1, "such a file may have"),
        ("instances_train.json", "[" * 500_000, "nested too deeply"),
        ("a.json", '{"shapes": ' + "[" * 500_000, "nested too deeply"),
        ("a.json", '{"shapes": []}' + " " * limits.LABEL_FILE_BYTES, "such a file may have"),
        (
            "a.txt",
            "1 1 2 1 2 2 1 2 ship" + "\n" * (limits.LABEL_FILE_LINES + 1),
            "more than 1000000",
        ),
        ("metadata.jsonl", '{"file_name": "a", "bbox": ' + "[" * 500_000, "nested too deeply"),
        ("annotations.xml", "<annotations>" * 500_000, "nested more than"),
        (
            "annotations.xml",
            "<!DOCTYPE a [<!ENTITY e 'x'>]><annotations >",
            "declares XML entities",
        ),
        ("a.xml", "<a>" * 500_000, "nested more than"),
        ("a.xml", ENTITY.format('"text"'), "declares XML entities"),
        ("a.xml", ENTITY.format('SYSTEM "a.jpg"'), "declares XML entities"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_input_past_a_limit_is_refused(tmp_path, name, content, message):
    write(tmp_path / "a.jpg", jpeg_claiming(16, 16))
    if isinstance(content, int):
        os.truncate(write(tmp_path / name, ""), content)
    else:
        write(tmp_path / name, content)
    with pytest.raises(DataError, match=message):
        open_index(tmp_path)


def test_an_aerial_image_and_a_stray_class_are_indexed(tmp_path):
    write_pair(tmp_path / "a.jpg", tmp_path / "a.txt", ROW + "4000000000 .5 .5 .1 .1")
    write(tmp_path / "a.jpg", jpeg_claiming(20_000, 20_000) + bytes(5_000_000))
    index = open_index(tmp_path)
    assert index.image_wh.tolist() == [[20_000, 20_000]] and index.names == ("0",)


def test_a_scan_moves_to_threads_when_the_drive_is_slow():
    def slow(number):
        time.sleep(0.001)
        return number, threading.current_thread()

    numbers, threads = zip(*map_with_progress(slow, range(700), "Scanning", holds_gil=True))
    assert numbers == tuple(range(700)) and len(set(threads)) > 2
