"""Tar shards and Parquet files, the shard-aware order, and exporting shards."""

import io
import json
import pickle
import random
import shutil
import tarfile
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import (
    ROW,
    assert_same,
    config,
    joined,
    one_epoch,
    texture,
    write,
    write_exact_dataset,
)
from tests.reading.container_writers import (
    JPEG,
    row,
    write_parquet,
    write_shards,
    write_table,
    write_tar,
)
from yolo_data import DataError, Dataset, DataWarning, Loader, mix, open_index
from yolo_data.cli import main
from yolo_data.detect import Evaluator
from yolo_data.export import export
from yolo_data.export import shards as shard_writer
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.notes import Kind
from yolo_data.reading.formats.tar_shards import TarShards
from yolo_data.storage.containers import RowGroup

CFG = config(48, block_size=8)
WRITERS = {
    "rows": write_shards,
    "json": lambda index, folder: write_shards(index, folder, as_json=True),
    "snappy": write_parquet,
    "uncompressed": lambda index, folder: write_parquet(index, folder, compression="none"),
    "packed": lambda index, folder: export({"train": index}, folder, "shards"),
}


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 40_000)
    return open_index(write_exact_dataset(tmp_path / "data", 30))


@pytest.mark.parametrize("kind", WRITERS)
def test_every_container_gives_the_batches_of_the_folder(index, tmp_path, kind):
    folder, expected = WRITERS[kind](index, tmp_path / "other"), one_epoch(index, CFG)
    before = sorted(folder.rglob("*"))
    for cache in (False, "ram", "disk", "disk"):
        assert_same(one_epoch(folder, config(48, block_size=8, cache_data=cache)), expected)
    other = open_index(folder)
    assert other.names == index.names and not other.notes and sorted(folder.rglob("*")) == before
    assert other.path(9).startswith(str(folder)) and other.path(9).endswith("/0009.jpg")
    is_whole = any(isinstance(each, RowGroup) for each in other.parts[0].containers)
    assert is_whole == (kind == "snappy")
    chosen = [mix([each.select(images=[20, 3, 11]), index, each]) for each in (other, index)]
    assert_same(*(one_epoch(pickle.loads(pickle.dumps(each)), CFG) for each in chosen))
    assert all(map(torch.equal, *(Dataset(each, CFG, "train")[3] for each in (folder, index))))
    assert main(["check", str(folder), "--deep", "--html", str(tmp_path / "report.html")]) == 0
    assert_same(one_epoch(export(other, tmp_path / "loose"), CFG), expected)


@pytest.mark.gpu
def test_the_gpu_decodes_from_shards(index, tmp_path):
    few = index.select(images=range(4))
    folder = write_shards(few, tmp_path / "shards", 3)
    assert_same(*(one_epoch(each, config(32), "cuda") for each in (folder, few)))


def test_true_boxes_from_shards_score_one(index, tmp_path):
    pytest.importorskip("pycocotools")
    with Loader(
        write_shards(index, tmp_path / "s", split="val"), CFG, mode="test", device="cpu"
    ) as loader:
        evaluator = Evaluator(loader.index, CFG)
        for batch in loader:
            rows = torch.cat(
                [batch.corners(), torch.ones(4, 300, 1), batch.classes()[..., None]], 2
            )
            evaluator.add(batch, (rows, batch.mask().sum(1)))
    assert evaluator.coco_scores().map == pytest.approx(1)


def test_a_shard_keeps_its_order_and_accounts_for_its_members(tmp_path):
    members = {
        "./z.jpg": JPEG,
        "./z.txt": ROW,
        "./z.mask.png": JPEG,
        "._z.jpg": b"litter",
        "a_jpg.rf.1.jpg": JPEG,
        "a_jpg.rf.1.txt": "\ufeff" + ROW + "a header\r\n",
        "b.jpg": JPEG,
        "b.txt": "A caption.",
        "b.json": '[{"bbox": [4, 2, 9, 9], "category_id": 1}]',
        "c.jpg": JPEG,
        "c.json": '{"camera": 4}',
        "d.jpg": b"no",
        "e.txt": ROW,
    }
    write_tar(tmp_path / "shard-10.tar", {"last.jpg": JPEG, "last.txt": ""})
    shard = write_tar(tmp_path / "shard-2.tar", members)
    index = open_index(tmp_path)
    names = [path.rpartition("/")[2] for path in index.paths()]
    assert names == ["z.jpg", "a_jpg.rf.1.jpg", "b.jpg", "c.jpg", "last.jpg"]
    assert np.diff(index.box_offsets).tolist() == [1, 1, 1, 0, 0] and index.names == ("0", "1")
    assert {(note.kind, note.location[len(str(shard)) + 1 :]) for note in index.notes} == {
        (Kind.UNUSED_IMAGE, "z.mask.png"),
        (Kind.NOT_NUMBERS, "a_jpg.rf.1.txt:2"),
        (Kind.NO_LABEL_FILE, "c.jpg"),
        (Kind.UNREADABLE_IMAGE, "d.jpg"),
        (Kind.NO_IMAGE, "e.txt"),
    }


@pytest.mark.parametrize(("first", "second", "names"), [(0, 2, "012"), ("b", "a", "ab")])
def test_splits_agree_on_classes_that_nothing_declares(tmp_path, first, second, names):
    for split, category in (("train", first), ("validation", second)):
        write_table(tmp_path / f"a/{split}-00000-of-00001.parquet", [row(category=category)])
        label = json.dumps(row(category=category)["objects"])
        write_tar(tmp_path / f"b/{split}/00000.tar", {"0.jpg": JPEG, "0.json": label})
    for folder in "ab":
        assert {open_index(tmp_path / folder, split).names for split in ("train", "val")} == {
            (*names,)
        }


def shard_of(path, *documents):
    members = {}
    for key, document in enumerate(documents):
        members.update({f"{key}.jpg": JPEG, f"{key}.json": json.dumps(document)})
    return write_tar(path, members).parent


def classes_in(index):
    return [index.names[int(class_id)] for class_id in index.box_rows[:, 0]]


def test_a_class_has_one_id_in_every_split(tmp_path):
    for split, categories in (("train", ["cow", "ant"]), ("val", ["bee", "ant"])):
        folder = shard_of(
            tmp_path / f"a/{split}-0000.tar", *(row(category=c)["objects"] for c in categories)
        )
        write_table(tmp_path / f"b/{split}-00000-of-00001.parquet", [row()], categories)
    write(folder / "classes.txt", "ant")
    for split in ("train", "val"):
        index = open_index(folder, split)
        assert index.names == ("ant",) and [n.kind for n in index.notes] == [Kind.BAD_CLASS]
    with pytest.raises(DataError, match="different names to the same class ids"):
        open_index(tmp_path / "b")


@pytest.mark.parametrize(
    ("stated", "categories", "ids"),
    [("", [10, 2, "car"], [10, 2, 11]), ("1\n2\nstop", [1, "1", "stop"], [1, 0, 2])],
)
def test_ids_and_names_are_not_taken_for_each_other(tmp_path, stated, categories, ids):
    shard_of(tmp_path / "0000.tar", *(row(category=each)["objects"] for each in categories))
    write(tmp_path / "classes.txt", stated)
    assert open_index(tmp_path).box_rows[:, 0].tolist() == ids


def test_crowds_and_the_categories_of_coco_are_honoured(tmp_path):
    objects = [{"bbox": [4, 2, 9, n], "category_id": n, "iscrowd": n % 2} for n in (2, 3)]
    categories = [{"id": 2, "name": "ant"}, {"id": 3, "name": "bee"}]
    shard_of(tmp_path / "a/0000.tar", {"annotations": objects, "categories": categories})
    lists = {key: [each[key] for each in objects] for key in objects[0]}
    write_table(tmp_path / "b/a.parquet", [{**row(), "objects": lists}], ["x", "y", "ant", "bee"])
    for index in map(open_index, (tmp_path / "a", tmp_path / "b")):
        assert classes_in(index) == ["ant"]
        assert [note.kind for note in index.notes] == [Kind.IGNORED_REGION]


@pytest.mark.parametrize(
    "document",
    [{"annotations": "by a tool"}, {"objects": []}, [], ["outdoor"], {"annotations": [{"a": 1}]}],
)
def test_json_without_boxes_does_not_hide_yolo_rows(tmp_path, document):
    members = {"a.jpg": JPEG, "a.json": json.dumps(document), "a.txt": ROW}
    members.update({"b.jpg": JPEG, "b.json": "[]", "b.txt": "A caption."})
    members.update({"c.jpg": JPEG, "c.json": '{"annotations": [{"box": [1, 1, 5, 5]}]}'})
    index = open_index(write_tar(tmp_path / "0000.tar", members).parent)
    assert np.diff(index.box_offsets).tolist() == [1, 0, 0]
    assert [note.path[-6:] for note in index.notes] == ["c.json"]


@pytest.mark.parametrize("names", [("k.png", "k.jpg"), ("k.mask.png", "k.image.png")])
def test_a_key_has_one_image(tmp_path, names):
    members = {**dict.fromkeys(names, JPEG), "k.txt": ROW}
    index = open_index(shard := write_tar(tmp_path / "0000.tar", members).parent)
    assert index.paths() == [f"{shard}/0000.tar/{names[1]}"] and len(index.box_rows) == 1
    assert [note.kind for note in index.notes] == [Kind.UNUSED_IMAGE]


@pytest.mark.filterwarnings("ignore:.*has no 'val' split")
def test_missing_stale_and_compressed_files_of_a_series_are_reported(tmp_path):
    for name in ("train-00000-of-00003", "train-00002-of-00003", "trainval-00000-of-00001"):
        write_table(tmp_path / f"a/{name}.parquet", [row()])
    index = open_index(tmp_path / "a")
    assert len(index) == 2 and not open_index(index.label_paths[0]).notes
    assert {note.kind for note in index.notes} == {Kind.MISSING_SHARD, Kind.UNUSED_LABELS}
    write_table(tmp_path / "a/train-00000-of-00001.parquet", [row()])
    with pytest.raises(DataError, match="different versions"):
        open_index(tmp_path / "a")
    folder = shard_of(tmp_path / "b/train-0000.tar", row()["objects"])
    write(folder / "train-0000.tar.gz", b"")
    assert not open_index(folder).notes
    write(folder / "train-0001.tar.gz", b"")
    assert [note.kind for note in open_index(folder).notes] == [Kind.COMPRESSED_SHARD]
    with pytest.raises(DataError, match=r"gunzip.*dataset\.skip_unsupported"):
        Loader(folder, CFG, device="cpu")
    assert main(["export", str(folder), "--out", str(tmp_path / "out")]) == 1
    assert len(one_epoch(folder, config(48, {"dataset.skip_unsupported": True})).indices)


@pytest.mark.parametrize(
    ("entry", "count"), [("", 2), ("images/train", 2), ("train", 2), ("[train/0001.tar]", 1)]
)
def test_a_data_yaml_may_lie_beside_shards(tmp_path, entry, count):
    for number in range(2):
        shard_of(tmp_path / f"train/000{number}.tar", row()["objects"])
    manifest = write(tmp_path / "data.yaml", f"train: {entry}\nnames: [ant]")
    for data in (tmp_path, manifest):
        assert classes_in(open_index(data)) == ["ant"] * count


@pytest.mark.parametrize(
    ("image", "tar", "is_loose"),
    [
        ("images/train/a.jpg", "train-0001.tar", True),
        ("a.jpg", "backup_0001.tar", True),
        ("assets/a.jpg", "train-0001.tar", False),
    ],
)
def test_unlabelled_images_win_unless_they_only_illustrate_shards(tmp_path, image, tar, is_loose):
    write(tmp_path / image, JPEG), shard_of(tmp_path / tar, row()["objects"])
    assert (open_index(tmp_path).paths() == [str(tmp_path / image)]) == is_loose


def test_parquet_takes_corners_and_notes_bad_rows(tmp_path):
    rows = [row((4, 2, 24, 12)), row(image=None), row(image=b"text"), row(category=7)]
    rows[1]["image"]["path"] = str(write(tmp_path / "elsewhere/a.jpg", JPEG))
    file = write_table(tmp_path / "data/a.parquet", rows, ["ant"], compression="none")
    index = open_index(file, cfg={"dataset.box_format": "xyxy"})
    np.testing.assert_allclose(index.boxes(0), [[0, 0.35, 0.35, 0.5, 0.5]])
    kinds = {Kind.MISSING_IMAGE, Kind.UNREADABLE_IMAGE, Kind.BAD_CLASS}
    assert len(index) == 2 and {note.kind for note in index.notes} == kinds


def test_released_formats_win_and_other_layouts_say_what_to_do(index, tmp_path):
    data = write_shards(index.select(images=range(5)), tmp_path / "data")
    assert [(note.kind, note.detail) for note in open_index(data).notes] == [
        (Kind.UNUSED_LABELS, "tar shards")
    ]
    assert len(open_index(data, cfg={"dataset.format": "shards"})) == 5
    (
        write(tmp_path / "photos/a.jpg", JPEG),
        write_tar(tmp_path / "photos/backup.tar", {"b.jpg": JPEG}),
    )
    assert open_index(tmp_path / "photos").path(0).endswith("photos/a.jpg")
    write(tmp_path / "zipped/train-000000.tar.gz", b"")
    write_table(tmp_path / "table/train.parquet", [{"objects": row()["objects"]}])
    for name in ("full", "mini"):
        write_table(tmp_path / f"hub/{name}/train-00000-of-00001.parquet", [row()])
    causes = {
        "zipped": "is compressed",
        "table": r"needs a column image\.bytes",
        "hub": "several datasets",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            open_index(tmp_path / name)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_is_cut_short_is_refused(index, tmp_path, kind):
    folder = WRITERS[kind](index, tmp_path / "other")
    file = sorted(folder.rglob("train-0*"))[1]
    whole = file.read_bytes()
    for length in (0, 512, 512 * 9, len(whole) // 2):
        write(file, whole[:length])
        with pytest.raises(DataError, match=file.name):
            open_index(folder)


@pytest.mark.parametrize("kind", WRITERS)
def test_damage_is_refused_or_noted_and_loses_no_image_in_silence(index, tmp_path, kind):
    folder, rng = WRITERS[kind](index.select(images=range(4)), tmp_path / "other"), random.Random(0)
    file = sorted(folder.rglob("train.index*" if kind == "packed" else "train-0*"))[0]
    whole, outcomes = file.read_bytes(), Counter()
    for _ in range(40):
        at = rng.choice(
            [rng.randrange(len(whole)), len(whole) - rng.randrange(1, 1200), rng.randrange(400)]
        )
        scrap = bytes(
            rng.choice([0, 255, rng.randrange(256)]) for _ in range(rng.choice([1, 8, 512]))
        )
        write(file, (whole[:at] + scrap + whole[at + len(scrap) :])[: len(whole)])
        try:
            found = open_index(folder)
            assert len(found) == 4 or found.notes
            outcomes["read"] += 1
        except DataError:
            outcomes["refused"] += 1
    assert outcomes["refused"] > 5


@pytest.mark.parametrize("kind", ["rows", "snappy"])
def test_a_shard_that_is_replaced_gives_no_image_the_wrong_labels(tmp_path, kind):
    def write_them(order):
        images = [cv2.imencode(".bmp", texture(20, 20, seed))[1].tobytes() for seed in order]
        if kind == "snappy":
            return write_table(tmp_path / "a.parquet", [row(image=image) for image in images])
        members = {"a.bmp": images[0], "a.txt": ROW, "b.bmp": images[1], "b.txt": ROW}
        return write_tar(tmp_path / "a.tar", members)

    write_them([0, 1])
    index = open_index(tmp_path)
    write_them([1, 0])
    with pytest.raises(DataError, match=r"its shard has changed.* 2 of 2 images"):
        one_epoch(index, CFG)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_code_runs_from_a_shard_a_table_or_an_index(index, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    trap = Trap(tmp_path / "sprung")
    members = {"a.jpg": JPEG, "a.txt": ROW, "a.pyd": pickle.dumps(trap), "../../b.jpg": JPEG}
    assert len(open_index(write_tar(tmp_path / "a/0.tar", members).parent)) == 2
    table = arrow.Table.from_pylist([row()])
    kind = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": pickle.dumps(trap),
    }
    table = table.append_column(arrow.field("extra", arrow.int64(), metadata=kind), [[1]])
    parquet.write_table(table, tmp_path / "a.parquet")
    try:
        open_index(tmp_path / "a.parquet")
    except (DataError, RuntimeWarning) as error:  # Some versions of pyarrow refuse the type.
        assert "pickle" in str(error).lower()
    packed = export(index, tmp_path / "packed", "shards")
    np.savez(packed / "data.index.npz", member_names=np.array([trap]))
    with pytest.raises(DataError, match="is damaged"):
        open_index(packed)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("spans", 10**9),
        ("spans", -1),
        ("box_counts", 9),
        ("orientations", 9),
        ("image_wh", 0),
        ("box_rows", np.nan),
    ],
)
def test_an_index_with_values_out_of_range_is_refused(index, tmp_path, name, value):
    file = export(index, tmp_path / "packed", "shards") / "data.index.npz"
    arrays = dict(np.load(file))
    arrays[name][-1] = value
    np.savez(file, **arrays)
    with pytest.raises(DataError, match=r"data\.index\.npz is damaged"):
        open_index(file.parent)


def test_exported_shards_open_without_a_scan_and_are_plain_webdataset(index, tmp_path, monkeypatch):
    write(tmp_path / "data/images/train/a.b é.jpg", JPEG)
    index = open_index(tmp_path / "data")
    packed = export(dict(zip(["train", "val"], index.split(0.3))), tmp_path / "packed", "shards")
    with monkeypatch.context() as patch:
        patch.setattr(TarShards, "read_members", None)
        quick = [open_index(packed, split) for split in ("train", "val")]
    members = []
    for shard in packed.glob("*.tar"):
        with tarfile.open(shard) as tar:
            members += tar.getnames()
    assert Counter(name.partition(".")[2] for name in members) == {"jpg": 31, "txt": 31}
    (packed / "shards.json").unlink()
    for stored, scanned in zip(quick, (open_index(packed, split) for split in ("train", "val"))):
        assert (stored.paths(), stored.fingerprint, stored.names) == (
            scanned.paths(),
            scanned.fingerprint,
            index.names,
        )
        assert (stored.spans == scanned.spans).all()
        assert (stored.content_keys == scanned.content_keys).all()


def test_a_pack_notices_added_missing_and_newer_files(index, tmp_path):
    packed = export({"train": index}, tmp_path / "packed", "shards")
    assert len(open_index(packed)) == 30
    added = write_tar(packed / "train-000099.tar", {"a.jpg": JPEG, "a.txt": ROW})
    assert len(open_index(packed)) == 31
    added.unlink(), (packed / "train-000001.tar").unlink()
    with pytest.raises(DataError, match=r"train-000001\.tar is missing"):
        open_index(packed)
    write(packed / "shards.json", '{"yolo_data_shards": 3}')
    with pytest.raises(DataError, match="Upgrade"):
        open_index(packed)


@pytest.mark.filterwarnings("ignore:.*has no 'val' split")
def test_max_side_shrinks_large_images_upright_and_copies_small_ones(tmp_path):
    data, exif = write_exact_dataset(tmp_path / "data", 1), Image.Exif()
    smooth, exif[274] = cv2.resize(texture(60, 40), (900, 600), interpolation=cv2.INTER_CUBIC), 6
    Image.fromarray(smooth).save(data / "images/train/turned.jpg", exif=exif, quality=95)
    write(data / "images/train/wide.png", smooth), write(data / "labels/train/turned.txt", ROW)
    out = tmp_path / "packed"
    assert (
        main(["export", str(data), "--out", str(out), "--format", "shards", "--max-side", "150"])
        == 0
    )
    before, after = open_index(data), open_index(out)
    assert after.image_wh[1:].tolist() == [[100, 150], [150, 100]]
    assert ImageBytes(after).read(0) == ImageBytes(before).read(0)
    assert Image.open(io.BytesIO(ImageBytes(after).read(2))).format == "PNG"
    ours, theirs = (
        one_epoch(
            each, config(150, {"dataset.mosaic": False, "dataset.color": False}, data_aug=False)
        )
        for each in (after, before)
    )
    assert torch.equal(ours.labels, theirs.labels)
    assert (ours.images.float() - theirs.images.float()).abs().mean() < 3
    with pytest.raises(DataError, match="Only the format 'shards'"):
        export(before, tmp_path / "other", "yolo", max_side=100)


@pytest.fixture
def grouped(tmp_path):
    """Parquet in 20 row groups of 6 images."""
    return write_parquet(open_index(write_exact_dataset(tmp_path / "data", 120)), tmp_path / "p", 6)


def test_the_shard_order_reads_a_few_groups_for_each_block(grouped, monkeypatch):
    reads, whole = [], RowGroup.whole
    monkeypatch.setattr(RowGroup, "whole", lambda *args: reads.append(args[0]) or whole(*args))
    with pytest.warns(DataWarning, match="about 5 times.*dataset.train.shuffle"):
        Loader(grouped, config(32, block_size=24), device="cpu").close()
    with Loader(grouped, config(32, block_size=24, shuffle="shards"), device="cpu") as loader:
        orders = [joined(loader).indices.tolist() for _ in range(3)]
    assert len(set(map(tuple, orders))) == 3 and len(reads) <= 6 * 20
    for order in orders:
        groups = np.array(order) // 6
        assert sorted(order) == list(range(120))
        assert [len(set(block)) for block in groups.reshape(-1, 24)] == [4] * 5
        assert (np.diff(groups) != 0).mean() > 0.6  # The groups of a block are mingled.


def test_a_group_that_spans_many_blocks_is_not_read_for_each(index, tmp_path, monkeypatch):
    folder, reads, whole = write_parquet(index, tmp_path / "p", 15), [], RowGroup.whole
    images = ImageBytes(open_index(folder))
    monkeypatch.setattr(RowGroup, "whole", lambda *args: reads.append(args[0]) or whole(*args))
    for block in np.arange(30).reshape(-1, 2):
        for request in images.requests(block):
            images.fetch(request.image_ids)
    assert len(reads) == 2


def test_the_shard_order_resumes_and_is_shared_out_among_ranks(grouped, tmp_path):
    cfg = config(32, block_size=24, shuffle="shards")
    expected = one_epoch(grouped, cfg, seed=3)
    ranks = [
        one_epoch(grouped, cfg, seed=3, rank=r, world_size=2, num_workers=1 + r) for r in (0, 1)
    ]
    assert_same(joined(ranks), expected)
    with Loader(grouped, cfg, device="cpu", seed=3) as loader:
        first = [batch for _, batch in zip(range(11), loader)]
        state = json.loads(json.dumps(loader.state_dict()))
    with Loader(shutil.copytree(grouped, tmp_path / "moved"), cfg, device="cpu", seed=3) as loader:
        loader.load_state_dict(state)
        assert_same(joined([*first, *loader]), expected)
    regrouped = write_parquet(open_index(tmp_path / "data"), tmp_path / "regrouped", 5)
    with Loader(regrouped, cfg, seed=3) as loader, pytest.raises(
        DataError, match="layout of the shards"
    ):
        loader.load_state_dict(state)


def test_the_shard_order_follows_weights_and_never_changes(grouped):
    cfg = config(32, block_size=24, shuffle="shards")
    counts = np.bincount(one_epoch(grouped, cfg, image_weights=[2, 0] * 60).indices, minlength=120)
    assert counts.tolist() == [2, 0] * 60
    assert one_epoch(grouped, cfg).indices[:6].tolist() == [3, 5, 1, 80, 11, 105]
