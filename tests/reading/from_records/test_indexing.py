"""An index of the user's source."""

from functools import partial
from pathlib import Path
from urllib.error import URLError

import cv2
import numpy as np
import pytest
import requests
import torch
from PIL import Image

from tests.helpers import assert_same, config, one_epoch, texture, write, write_exact_dataset
from tests.reading.container_writers import records_of
from tests.storage.stores import failing
from yolo_data import DataError, Dataset, from_records, mix, open_index
from yolo_data.export import export
from yolo_data.index.notes import Kind

CFG = config(48, block_size=8)
RECORD = {"image": texture(40, 20), "boxes": [[4, 2, 24, 12]], "classes": [0]}


def rgb(path):
    return cv2.imread(path)[..., ::-1]


FORMS = {
    "path": str,
    "Path": Path,
    "file URL": lambda path: Path(path).as_uri(),
    "bytes": lambda path: Path(path).read_bytes(),
    "array": rgb,
    "with alpha": lambda path: cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGBA),
    "PIL": lambda path: Image.fromarray(rgb(path).copy()),
    "tensor": lambda path: torch.from_numpy(rgb(path).copy()).permute(2, 0, 1),
    "undecoded": lambda path: {"bytes": Path(path).read_bytes(), "path": "elsewhere.jpg"},
    "function": lambda path: partial(rgb, path),
}


@pytest.fixture
def index(tmp_path):
    return open_index(write_exact_dataset(tmp_path / "data", 14))


@pytest.mark.parametrize("has_size", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_image_gives_the_batches_of_the_folder(index, form, has_size):
    records = records_of(index, FORMS[form])
    if has_size:
        for record, size in zip(records, index.image_wh):
            record["size"] = size
    of_records = from_records(iter(records), index.names)
    assert not of_records.notes and of_records.fingerprint == index.fingerprint
    assert_same(one_epoch(of_records, CFG), one_epoch(index, CFG))


def test_records_work_with_exports_mixes_and_the_dataset_class(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    of_records, expected = from_records(records_of(index, rgb), index.names), one_epoch(index, CFG)
    for format in ("yolo", "shards"):
        assert_same(one_epoch(export(of_records, format, format), CFG), expected)
    assert_same(*(one_epoch(mix([index, each]), CFG) for each in (of_records, index)))
    by_path = from_records(records_of(index, str), index.names)
    assert of_records.split(0.4)[1].part_rows.tolist() == by_path.split(0.4)[1].part_rows.tolist()
    dataset = Dataset(by_path, CFG, "train")
    assert torch.equal(dataset[2][0], Dataset(index, CFG, "train")[2][0])
    assert dataset.labels_path[0].endswith("labels/train/0000.txt")


def test_the_name_of_a_source_never_changes():
    """It is part of the images' paths, which saved states depend on."""
    index = from_records([{**RECORD, "image": "/a/b.jpg", "size": (40, 20)}], ["ant"])
    assert index.origin == "1 record (records-089c8497)"


def test_a_map_style_dataset_is_not_held_in_memory(index):
    class Loading(torch.utils.data.Dataset):
        def __len__(self):
            return len(records)

        def __getitem__(self, i):
            calls.append(i)
            tensors = {
                key: torch.tensor(records[i][key], dtype=float) for key in ("boxes", "classes")
            }
            return {"image": rgb(records[i]["image"]), **tensors}

    records, calls = records_of(index, str), []
    of_records = from_records(Loading(), dict(enumerate(index.names)))
    assert calls == list(range(14))
    assert_same(one_epoch(of_records, CFG), one_epoch(index, CFG))
    assert len(calls) >= 28


def test_with_a_size_nothing_is_read_early_and_exif_still_holds(tmp_path):
    file, exif = tmp_path / "a.jpg", Image.Exif()
    lazy = from_records([{**RECORD, "image": file, "size": (40, 20)}], ["ant"])
    exif[274] = 6
    Image.fromarray(texture(20, 40)).save(file, exif=exif)
    assert_same(
        one_epoch(lazy, CFG), one_epoch(from_records([{**RECORD, "image": file}], ["ant"]), CFG)
    )
    with pytest.raises(DataError, match="Leave out 'size'"):
        one_epoch(lazy, config(cache_data="disk"))
    write(file, texture(41, 20))
    with pytest.raises(DataError, match="it is 41x20, and its record says 40x20"):
        one_epoch(lazy, CFG)


def test_a_stream_may_reuse_and_close_what_it_yields(index):
    def stream():
        record, frame = {}, np.empty(2**20, np.uint8)
        for number, given in enumerate(records_of(index, str)):
            pixels = rgb(given["image"])
            view = frame[: pixels.size].reshape(pixels.shape)
            view[:] = pixels
            with Image.open(given["image"]) as opened:
                record.update(given, image=opened if number % 2 else view)
                yield record

    assert_same(one_epoch(from_records(stream(), index.names), CFG), one_epoch(index, CFG))


def test_a_pil_image_is_turned_as_its_file_is(tmp_path):
    file, exif = tmp_path / "a.png", Image.Exif()
    exif[274] = 6
    Image.fromarray(texture(20, 40)).save(file, exif=exif)
    with Image.open(file) as opened:
        both = [from_records([{**RECORD, "image": image}], ["ant"]) for image in (opened, file)]
        assert_same(*(one_epoch(each, CFG) for each in both))


def test_the_disk_cache_notices_a_changed_array():
    images, cfg = [texture(40, 60), texture(40, 60)], config(48, cache_data="disk")
    images[1][:5] = 0  # A bitmap starts with the last rows.
    for image in images:
        index = from_records([{**RECORD, "image": image}], ["ant"])
        assert_same(one_epoch(index, cfg), one_epoch(index, config(48)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", [ConnectionResetError(), requests.ReadTimeout(), URLError(ConnectionRefusedError())]
)
def test_a_function_is_called_again_after_a_network_error_but_not_after_a_bug(error):
    def image():
        fail()
        return RECORD["image"]

    fail = failing(0.6, error)
    index = from_records([{**RECORD, "image": image}] * 4, ["ant"])
    assert_same(one_epoch(index, CFG), one_epoch(from_records([RECORD] * 4, ["ant"]), CFG))
    assert fail.count
    fail = failing(1, KeyError("password"))
    with pytest.raises(DataError, match=r"^Getting record \d raised KeyError\.$") as caught:
        one_epoch(index, CFG)
    assert isinstance(caught.value.__cause__, KeyError)


def test_bad_boxes_and_images_are_noted(tmp_path):
    boxes = [[9, 9, 4, 4], [0.1, 0.1, 0.5, 0.5], [1, 1, np.nan, 5], [30, 5, 50, 15], [1, 1, 5, 5]]
    records = [
        {**RECORD, "boxes": np.array(boxes), "classes": [0, 0, 0, 0, 1]},
        {**RECORD, "boxes": np.empty((0, 4)), "classes": None, "polygons": [], "keypoints": []},
        {**RECORD, "image": tmp_path / "no/such.jpg"},
        {**RECORD, "image": b"text"},
        {**RECORD, "size": (20, 40)},
    ]
    index = from_records(records, ["ant"])
    assert np.diff(index.box_offsets).tolist() == [1, 0, 1]
    assert [note.kind for note in index.notes] == [
        *(Kind.MISSING_IMAGE, Kind.UNREADABLE_IMAGE, Kind.SWAPPED_CORNERS, Kind.FRACTION_VALUES),
        *(Kind.NOT_NUMBERS, Kind.CLIPPED, Kind.BAD_CLASS, Kind.STATED_SIZE),
    ]
    assert index.notes[-1].location == "record 4"


@pytest.mark.parametrize(
    ("records", "names", "cause"),
    [
        ([], ["a"], "is empty"),
        (RECORD, ["a"], "one mapping for each image"),
        ("a/path", ["a"], "one mapping for each image"),
        ([RECORD], "ant", "names must be a list"),
        ([RECORD, (1, 2)], ["a"], r"record 1 is \(1, 2\)"),
        ([{"image": "a", "bbox": []}], ["a"], "record 0 has image, bbox"),
        ([{**RECORD, "classes": [0, 0]}], ["a"], "one class for each box"),
        ([{**RECORD, "boxes": [[1, 2, 3]]}], ["a"], "four numbers"),
        ([{**RECORD, "classes": ["a"]}], ["a"], "invalid class"),
        ([{**RECORD, "size": 40}], ["a"], r"\(width, height\)"),
        ([{**RECORD, "image": np.zeros((20, 20, 3))}], ["a"], "float64 of shape"),
        ([{**RECORD, "image": np.zeros((3, 20, 20), np.uint8)}], ["a"], r"shape \(3, 20, 20\)"),
        ([{**RECORD, "image": None}], ["a"], "is None"),
    ],
)
def test_a_wrong_form_is_refused_with_its_cause(records, names, cause):
    with pytest.raises(DataError, match=cause):
        from_records(records, names)
