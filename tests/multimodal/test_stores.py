"""The stores of features and texts, and the pickles that some of them hold."""

import base64
import codecs
import collections
import datetime
import io
import json
import multiprocessing
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from tests.helpers import write
from tests.multimodal import helpers
from tests.multimodal.helpers import assert_equal, detections, dialog_record
from yolo_data import DataError
from yolo_data import multimodal as mm

PLAIN = [
    {"a": [1, 2.5, None, "é", b"\xff", b"", (True,)], "b": {1}, "c": frozenset([2])},
    [bytearray(b"x"), 1j, collections.OrderedDict(a=1), np.float32(2), np.str_("s")],
    [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.array(["text"]), np.zeros(2, "i4,f4")],
]


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles_load_one_after_another(tmp_path, protocol):
    content = b"".join(pickle.dumps(record, protocol) for record in PLAIN)
    assert_equal(mm.load_pickle_lines(write(tmp_path / "a.pkl", content)), PLAIN)
    assert_equal(mm.load_pickle_lines(io.BytesIO(content), trusted=True), PLAIN)
    assert mm.load_pickle_lines(io.BytesIO()) == []


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_arrays_from_either_major_version_of_numpy_load(core):
    content = pickle.dumps(PLAIN, 2).replace(b"numpy._core", b"numpy.core")
    assert_equal(mm.load_pickle_lines(io.BytesIO(content.replace(b"numpy.core", core))), [PLAIN])


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_a_pickle_runs_code_only_when_it_is_trusted(tmp_path):
    file = write(tmp_path / "a.pkl", pickle.dumps(Calls(os.mkdir, (str(tmp_path / "made"),))))
    with pytest.raises(pickle.UnpicklingError, match=r"a\.pkl: record 1 .*mkdir.*trusted=True"):
        mm.load_pickle_lines(file)
    assert not (tmp_path / "made").exists()
    assert mm.load_pickle_lines(file, trusted=True) == [None] and (tmp_path / "made").is_dir()


@pytest.mark.parametrize(
    "value",
    [
        torch.ones(1),
        np.array([None]),
        np.zeros(1, "i4,O"),
        Calls(np.ndarray, ((1,), "O")),
        Calls(np.dtype, ("V8",), (3, "|", None, None, None, 8, 1, 63)),
        Calls(complex, (1,), {"state": 1}),
        Calls(codecs.encode, ("text", "rot13")),
        len,
    ],
)
def test_anything_but_plain_data_is_refused(value):
    with pytest.raises(pickle.UnpicklingError, match="trusted=True"):
        mm.load_pickle_lines(io.BytesIO(pickle.dumps(value)))


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_file_that_is_cut_anywhere_inside_a_record_is_refused(protocol, trusted):
    record = pickle.dumps(PLAIN[0], protocol)
    for size in range(1, len(record)):
        with pytest.raises(pickle.UnpicklingError, match="record 2"):
            mm.load_pickle_lines(io.BytesIO(record + record[:size]), trusted=trusted)


def test_a_path_may_start_at_home_and_missing_code_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "a.pkl", b"cyolo_data.absent\nThing\n.")
    with pytest.raises(pickle.UnpicklingError, match=r"not installed .*yolo_data\.absent"):
        mm.load_pickle_lines("~/a.pkl", trusted=True)


@pytest.fixture(params=["npz", "all", "all_compressed"])
def open_store(request, tmp_path):
    def opened(images, **arguments):
        if request.param == "npz":
            return mm.DetectFeatNpz(helpers.write_npz_folder(tmp_path, images), **arguments)
        helpers.write_detections(tmp_path, images, request.param)
        return mm.DetectFeatLmdb(tmp_path, **arguments, compress=request.param != "all")

    return opened


def test_counts_are_raised_and_capped_and_the_first_rows_are_used(open_store, tmp_path):
    sizes = {"a.npz": (9, 0), "b.npz": (9, 4), "c.npz": (9, 9), "d.npz": (2, 1)}
    images = {name: detections(rows, confident=count) for name, (rows, count) in sizes.items()}
    images["b.npz"]["conf"] = np.array([0.5, 0.1, 1, 0.5, 1, 0.1, 1, 1, 0.5], np.float16)
    with_flag = {
        name: {**arrays, "allow_pickle": np.array(True)} for name, arrays in images.items()
    }
    store = open_store(with_flag, conf_th=0.5, min_bb=3, max_bb=6, overflow="truncate")
    files = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    assert_equal(store.name2nbb, {"a.npz": 3, "b.npz": 4, "c.npz": 6, "d.npz": 2})
    for each in (store, pickle.loads(pickle.dumps(store))):
        expected = {key: array[:4].astype(np.float32) for key, array in images["b.npz"].items()}
        assert_equal(each.get_dump("b.npz"), expected)
        assert_equal(
            each["b.npz"], tuple(torch.tensor(expected[k]) for k in ("features", "norm_bb"))
        )
    assert files == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}


def test_a_bad_or_missing_image_is_named(open_store, tmp_path):
    images = {f"{name}.npz": detections(3) for name in "abcde"}
    images["b.npz"] = detections(3, width=5)
    images["c.npz"]["norm_bb"] = np.ones((3, 4))
    images["d.npz"]["norm_bb"] = np.ones((2, 6))
    del images["e.npz"]["features"]
    store = open_store(images)
    for name, message in {
        "b.npz": "features has width 5, and a.npz has 4",
        "c.npz": "norm_bb has width 4",
        "d.npz": "each of 3 regions",
        "e.npz": "has no 'features'",
    }.items():
        with pytest.raises(DataError, match=f"'{name}'.*{message}"):
            store[name]
    with pytest.raises(KeyError, match=f"'z.npz' in {tmp_path}"):
        store.get_dump("z.npz")


def test_an_npz_that_is_gone_damaged_or_holds_objects_is_named(tmp_path):
    images = {name: detections(3) for name in ("a.npz", "b.npz", "c.npz", "d.npz")}
    images["d.npz"]["features"] = np.array([None] * 3)
    write(tmp_path / "._a.npz", "what macOS adds to an archive")
    store = mm.DetectFeatNpz(helpers.write_npz_folder(tmp_path, images))
    (tmp_path / "b.npz").unlink()
    write(tmp_path / "c.npz", pickle.dumps(images["c.npz"]))
    with pytest.raises(KeyError, match=r"b\.npz.*No such file"):
        store["b.npz"]
    for name in ("c.npz", "d.npz"):
        with pytest.raises(DataError, match=f"{name}.* not an .npz of plain arrays"):
            store[name]
    with pytest.raises(DataError, match=r"no \.npz files"):
        mm.DetectFeatNpz(tmp_path / "nowhere")


def test_msgpack_that_asks_for_unpickling_is_refused(tmp_path):
    records = {"a": helpers.msgpack_bytes(detections(3), kind=b"O"), "__keys__": b'["a", "b"]'}
    helpers.write_lmdb(tmp_path / "feat_numbb36", {**records, "b": b"\xc1"})
    store = mm.DetectFeatLmdb(tmp_path, conf_th=-1, compress=False)
    with pytest.raises(DataError, match=r"'a'.*the kind b'O'"):
        store["a"]
    with pytest.raises(DataError, match=r"'b'.*not a msgpack map"):
        store["b"]


def test_the_arguments_choose_the_database(tmp_path):
    helpers.write_detections(tmp_path, {"a": detections(9)}, "feat_numbb2_compressed")
    helpers.write_detections(tmp_path, {"a": detections(9)}, "feat_th0.2_max100_min10_compressed")
    write(tmp_path / "nbb_th0.2_max100_min10.json", json.dumps({"a": 7, "gone": 3}))
    fixed, counted = mm.DetectFeatLmdb(tmp_path, -1, num_bb=2), mm.DetectFeatLmdb(tmp_path)
    assert (fixed.name2nbb, len(fixed["a"][0]), len(counted["a"][0])) == ({"a": 2}, 2, 7)
    with pytest.raises(KeyError, match=r"'gone' is not in .*min10_compressed"):
        counted["gone"]
    with pytest.raises(DataError, match=r"min10 does not exist.*feat_numbb2_compressed"):
        mm.DetectFeatLmdb(tmp_path, compress=False)


@pytest.mark.parametrize("kept", [0.5, 0.97])
def test_a_database_whose_download_broke_off_is_named(tmp_path, kept):
    helpers.write_detections(tmp_path, {str(n): detections(100, 2048) for n in range(9)}, "all")
    file = tmp_path / "all/data.mdb"
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(DataError, match=r"all/data\.mdb is cut short"):
        mm.DetectFeatLmdb(tmp_path, compress=False)


def test_a_database_that_ends_before_its_free_pages_is_read(tmp_path):
    helpers.write_detections(tmp_path, {"a": detections(12)}, "all")
    with pytest.importorskip("lmdb").open(str(tmp_path / "all"), lock=False) as environment:
        for size in (2**16, 1, 1, 1, 2**20):  # Pages that are freed first serve the last commit.
            with environment.begin(write=True) as transaction:
                transaction.put(b"spare", bytes(size)), transaction.delete(b"spare")
        assert environment.info()["last_pgno"] * environment.stat()["psize"] > 2**20
    assert (tmp_path / "all/data.mdb").stat().st_size < 2**20
    assert mm.DetectFeatLmdb(tmp_path, compress=False).name2nbb == {"a": 12}


@pytest.mark.parametrize("count", [-3, None, "12", 1.5])
def test_a_count_that_is_no_whole_number_is_named(tmp_path, count):
    helpers.write_detections(tmp_path, {"a": detections(9)}, "feat_th0.2_max100_min10_compressed")
    texts = helpers.write_texts(tmp_path / "texts", {})
    for store, file in (
        (mm.DetectFeatLmdb, tmp_path / "nbb_th0.2_max100_min10.json"),
        (mm.TxtTokLmdb, texts / "id2len.json"),
    ):
        write(file, json.dumps({"a": count}))
        with pytest.raises(DataError, match=f"{file.name}: 'a' has the count {count!r}"):
            store(file.parent)


def test_texts_are_filtered_by_length_and_joined(tmp_path):
    texts = {
        key: {"input_ids": [7] * size, "img_fname": "a"} for key, size in zip("zéa", (2, 3, 1))
    }
    store = mm.TxtTokLmdb(helpers.write_texts(tmp_path / "texts", texts), 2, overflow="truncate")
    assert list(store.id2len.items()) == [("z", 2), ("a", 1)] and store["é"] == texts["é"]
    assert len(mm.TxtTokLmdb(tmp_path / "texts", -1).id2len) == 3
    assert [store.cls_, store.sep, store.mask, store.v_range] == list(helpers.META.values())
    assert_equal(store.combine_inputs([5], [], [6]), torch.tensor([101, 5, 102, 102, 6, 102]))
    with pytest.raises(KeyError, match=f"'q' is not in {tmp_path}"):
        store["q"]


def test_bad_texts_are_named(tmp_path):
    pair = {"t": {"input_ids": [7], "img_fname": ["a", "b"]}}
    with pytest.raises(DataError, match=r"'t'.*NLVR2"):
        mm.TxtTokLmdb(helpers.write_texts(tmp_path / "texts", pair))
    write(tmp_path / "texts/txt2img.json", "{}")
    helpers.write_lmdb(tmp_path / "texts", {"raw": b"plain bytes, not a frame"})
    for key, message in (("t", "NLVR2"), ("raw", "LZ4")):
        with pytest.raises(DataError, match=f"'{key}'.*{message}"):
            mm.TxtTokLmdb(tmp_path / "texts")[key]
    with pytest.raises(DataError, match="no LMDB database"):
        mm.TxtTokLmdb(tmp_path)


@pytest.mark.parametrize("subdir", [True, False])
def test_dialog_features_gain_a_row_for_the_whole_image(tmp_path, subdir):
    record = dialog_record()
    store = mm.VisDialFeatures(helpers.write_dialog_features(tmp_path / "db", {7: record}, subdir))
    features, count, boxes, classes = store[7]
    stored = {
        key: np.frombuffer(base64.b64decode(record[key]), np.float32).reshape(3, -1)
        for key in ("features", "cls_prob")
    }
    assert count == 4 and features.dtype == boxes.dtype == classes.dtype == np.float32
    np.testing.assert_allclose(features, [stored["features"].mean(0), *stored["features"]])
    np.testing.assert_allclose(boxes, [[0, 0, 1, 1, 1]] + [[0.1, 0.2, 0.6, 0.8, 0.3]] * 3)
    np.testing.assert_array_equal(classes, [[1, 0, 0, 0, 0], *stored["cls_prob"]])


def test_bad_dialog_features_are_named_and_trust_is_passed_on(tmp_path):
    records = {
        1: dialog_record(),
        2: dialog_record(width=6),
        3: dialog_record(count=0),
        4: {**dialog_record(), "num_boxes": 5},
        5: {"num_boxes": 3},
        6: {**dialog_record(), "made": datetime.date(2020, 1, 1)},
    }
    path = helpers.write_dialog_features(tmp_path / "db", records)
    store = mm.VisDialFeatures(path)
    for key, message in {
        2: "width 6",
        3: "0 regions",
        4: "5 float32 rows",
        5: "no 'image_w'",
    }.items():
        with pytest.raises(DataError, match=f"'{key}' in .*{message}"):
            store[key]
    with pytest.raises(KeyError, match="'9' is not in"):
        store[9]
    with pytest.raises(pickle.UnpicklingError, match=r"'6' in .*datetime\.date"):
        store[6]
    assert mm.VisDialFeatures(path, trusted=True)[6][1] == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_store_that_is_open_serves_a_forked_worker_and_goes_on(tmp_path):
    store = mm.VisDialFeatures(helpers.write_dialog_features(tmp_path / "db", {7: dialog_record()}))
    expected = store[7]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_equal(store[7], expected), daemon=True
    )
    child.start(), child.join(120)
    assert child.exitcode == 0
    assert_equal(store[7], expected)


def test_reading_a_whole_store_holds_only_a_record_at_a_time(open_store):
    record = detections(20, width=4096)
    store = open_store({f"{number}.npz": record for number in range(40)})
    tracemalloc.start()
    try:
        rows = sum(len(item[0]) for item in mm.OnlyImgMrcDataset(0.1, store))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows == 800 and peak < 12 * record["features"].nbytes


def test_features_stay_on_the_host_whatever_torchs_default_device(open_store):
    store = open_store({"a.npz": detections(12)})
    expected = store["a.npz"], store.get_dump("a.npz")
    with torch.device("meta"):
        actual = store["a.npz"], store.get_dump("a.npz")
    assert_equal(actual, expected)
