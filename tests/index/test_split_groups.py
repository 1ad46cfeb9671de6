"""Splits that keep groups together, stratified splits, and choosing images by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import ROW, config, texture, write
from yolo_data import DataError, Loader, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.export import export
from yolo_data.index.groups import connected_components
from yolo_data.index.notes import Kind

VIDEOS, FRAMES, PHOTOS = 8, 4, 24


def write_images(folder, names):
    for number, name in enumerate(names):
        write(folder / f"images/{name}.png", texture(64, 48, number))
        write(folder / f"labels/{name}.txt", ROW)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Videos whose frames look unrelated, and photographs of which six have a mirrored copy."""
    frames = [f"v{video}_frame{frame}" for video in range(VIDEOS) for frame in range(FRAMES)]
    photos = [f"IMG_{number:04}" for number in range(PHOTOS)]
    folder = write_images(tmp_path_factory.mktemp("data"), photos + frames)
    for number in range(6):
        write(folder / f"images/mirror{number}.jpg", texture(64, 48, number)[:, ::-1])
        write(folder / f"labels/mirror{number}.txt", "")
    return folder


@pytest.fixture
def index(folder):
    return open_index(folder)


def stems(index):
    return [Path(path).stem for path in index.paths()]


def source_of(stem):
    return f"IMG_{int(stem[6:]):04}" if "mirror" in stem else stem.partition("_frame")[0]


def shared_sources(train, val):
    return set(map(source_of, stems(train))) & set(map(source_of, stems(val)))


@pytest.mark.parametrize("seed", range(5))
def test_relatives_stay_together_and_other_images_keep_their_side(index, seed):
    train, val = index.split(0.4, seed)
    old_train, old_val = index.split(0.4, seed, groups="files")
    assert shared_sources(old_train, old_val) and not shared_sources(train, val)
    assert sorted(stems(train) + stems(val)) == sorted(stems(index))
    photos = {f"IMG_{number:04}" for number in range(PHOTOS)}  # Each is its group's first path.
    assert photos & set(stems(val)) == photos & set(stems(old_val))
    assert val.origin != old_val.origin  # Pixel caches are named after it.


def test_the_order_of_an_index_and_its_tiles_change_no_side(index):
    expected = set(stems(index.split(0.4)[1]))
    for other in (index.select(images=range(len(index))[::-1]), index.tiles(32), mix([index] * 2)):
        assert set(stems(other.split(0.4)[1])) == expected


def test_relatives_stay_together_in_shards(index, tmp_path):
    assert not shared_sources(*open_index(export(index, tmp_path / "out", "shards")).split(0.4))


@pytest.mark.parametrize("seed", range(20))
def test_chains_of_pairs_are_followed(seed):
    pairs = np.random.default_rng(seed).integers(0, 60, (3 * seed, 2))
    expected = list(range(60))
    for _ in range(60):
        for first, second in pairs.tolist():
            expected[first] = expected[second] = min(expected[first], expected[second])
    assert connected_components(60, pairs).tolist() == expected


def test_the_users_keys_make_the_groups(index):
    keys = [number % 7 for number in range(len(index))]
    key_of = dict(zip(index.paths(), keys))
    for groups in (keys, torch.tensor(keys), list(torch.tensor(keys)), key_of.get):
        train, val = ({key_of[p] for p in side.paths()} for side in index.split(0.4, 0, groups))
        assert train and val and not train & val
    tiles = index.tiles(32)
    train, val = ({key_of[p] for p in side.paths()} for side in tiles.split(0.4, 0, key_of.get))
    assert not train & val
    for missing in (None, float("nan")):
        val = index.split(0.4, groups=[missing] * len(index))[1]
        assert stems(val) == stems(index.split(0.4, groups="files")[1])


def test_few_folders_fill_both_sides_and_most_images_train(tmp_path):
    names = [f"{name}/{n}" for name, count in zip("abc", (12, 2, 3)) for n in range(count)]
    index = open_index(write_images(tmp_path, names))
    for seed in range(20):
        sides = index.split(0.2, seed, "folders")
        train, val = ({Path(path).parent.name for path in side.paths()} for side in sides)
        assert "a" in train and val and not train & val
    train, val = index.select(images=range(14)).split(0.45, groups="folders")
    assert [note.kind for note in (*train.notes, *val.notes)] == [Kind.UNEVEN_SPLIT]


def test_one_video_is_refused_with_the_way_to_split_it(tmp_path):
    index = open_index(write_images(tmp_path, [f"frame_{n}" for n in range(12)]))
    with pytest.raises(DataError, match=r"one group.*dataset\.val_groups"):
        index.split(0.5)
    assert all(index.split(0.5, groups="files"))


def test_an_earlier_state_is_refused_with_the_key_that_resumes_it(folder):
    keys = {"dataset.val_fraction": 0.4}
    by_files = config(32, {**keys, "dataset.val_groups": "files"})
    with Loader(folder, by_files, device="cpu") as loader:
        state = loader.state_dict()
        del state["reader"]
        assert "val_groups" not in state["run"]  # So it is as an earlier release wrote it.
        loader.load_state_dict(state)
    with Loader(folder, config(32, keys), device="cpu") as loader:
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(DataError, match=r"set dataset\.val_groups to files.*split\(\)"):
            loader.load_state_dict(state)
    with pytest.raises(DataError, match="was split with auto"):
        open_index(open_index(folder, "train", keys), "train", by_files)
    with pytest.raises(DataError, match=r"no effect without dataset\.val_fraction"):
        open_index(folder, "train", {"dataset.val_groups": "folders"})


def labelled(classes_by_image):
    """Return an index of distinct images, each with one box of each of some classes."""
    records = [
        {
            "image": texture(12, 12, number),
            "boxes": [[1, 1, 9, 9]] * len(classes),
            "classes": list(classes),
        }
        for number, classes in enumerate(classes_by_image)
    ]
    count = max(max(classes, default=0) for classes in classes_by_image) + 1
    return from_records(records, [f"c{number}" for number in range(count)], verbose=False)


def class_counts(index):
    return np.bincount(index.box_rows[:, 0].astype(int), minlength=len(index.names))


@pytest.mark.parametrize("seed", range(6))
def test_a_stratified_split_gives_each_class_its_share(seed):
    rng = np.random.default_rng(seed)
    chances = 0.4 / np.arange(1, 25) ** 1.2
    index = labelled([np.flatnonzero(rng.random(24) < chances).tolist() for _ in range(300)])
    keys = rng.integers(0, 250, 300)
    key_of = dict(zip(index.paths(), keys))
    train, val = index.split(0.2, seed, keys, stratify=True)
    assert not set(map(key_of.get, train.paths())) & set(map(key_of.get, val.paths()))
    for class_id, (total, in_val) in enumerate(zip(class_counts(index), class_counts(val))):
        holders = set(keys[index.box_images()[index.box_rows[:, 0] == class_id]])
        if len(holders) > 1:
            assert 0 < in_val < total and abs(in_val - 0.2 * total) <= 2 + 0.04 * total
    assert 50 <= len(val) <= 70


@pytest.mark.parametrize("seed", range(10))
def test_classes_that_form_a_ring_are_all_on_both_sides(seed):
    order = np.random.default_rng(seed).permutation(10).tolist()
    index = labelled([[order[n - 1], order[n]] for n in range(10)])
    assert all(class_counts(side).all() for side in index.split(0.3, seed, "files", True))


def test_a_side_notes_the_classes_that_it_lacks():
    index = labelled([[0, 1], [1, 2], [2, 0], [3]])  # One of the first three must lack a side.
    notes = [note for side in index.split(0.3, 0, "files", True) for note in side.notes]
    details = " ".join(note.detail for note in notes if note.kind is Kind.LACKING_CLASS)
    assert "c3" in details and sum(f"c{n}" in details for n in range(3)) == 1
    val = labelled([[n] for n in range(20)]).split(0.3, groups="files")[1]
    assert [note.kind for note in val.notes] == [Kind.LACKING_CLASS]
    open_index(val, "val", {"dataset.strict": True})


def test_images_are_chosen_by_name_or_path(index, folder, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    names = ["v1_frame0.png", "images/IMG_0003.png", "mirror2", folder / "images/IMG_0001.png"]
    names += ["./link/images/IMG_0009.png"]
    expected = ["v1_frame0", "IMG_0003", "mirror2", "IMG_0001", "IMG_0009"]
    for images in (names, iter(names), np.array(list(map(str, names)))):
        assert stems(index.select(images=images)) == expected
    assert stems(index.select(images={"IMG_0002", "IMG_0001"})) == ["IMG_0001", "IMG_0002"]
    assert stems(index.tiles(48).select(images=["mirror2.jpg"])) == ["mirror2"] * 2


def test_a_name_that_fits_two_images_is_refused(index, folder, tmp_path):
    both = mix([index, open_index(shutil.copytree(folder, tmp_path / "other"))])
    with pytest.raises(DataError, match="fits 2 images"):
        both.select(images=["IMG_0001.png"])
    assert len(both.select(images=["other/images/IMG_0001.png"])) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.split(0.2, groups="video"), "groups must be"),
        (lambda index: index.split(0.2, groups={"a.jpg": 1}), "groups must be"),
        (lambda index: index.split(0.2, groups=[1, 2]), "has 2 keys"),
        (lambda index: index.split(0.2, groups=lambda path: {}), "key must be"),
        (lambda index: index.split(0.2, stratify=[0, 1]), "True or False"),
        (lambda index: index.select(images=["0001.png"]), "lacks 1 image"),
        (lambda index: index.select(images=["mirror2", "mirror2.jpg"]), "more than once"),
        (lambda index: index.select(images="mirror2.jpg"), "list of file names"),
        (lambda index: index.select(images=["mirror2"], empty=False), "has a box"),
    ],
)
def test_bad_arguments_are_refused(index, call, message):
    with pytest.raises(DataError, match=message):
        call(index)


def test_empty_images_are_left_out_after_the_classes_are_chosen():
    index = labelled([[0], [], [0, 1], [1]])
    assert index.select(["c1"], empty=False).paths() == index.paths()[2:]
    val = labelled([[0], []] * 10).split(0.5)[1].select(empty=False)
    with pytest.raises(DataError, match="validation data"):
        Loader(val)


def test_the_commands_leave_out_empty_images(folder, tmp_path, capsys):
    main(["check", str(folder), "--no-empty", "--json"])
    count = json.loads(capsys.readouterr().out)["splits"]["train"]["images"]
    assert count == VIDEOS * FRAMES + PHOTOS
    assert main(["export", str(folder), "--no-empty", "--out", str(tmp_path / "out")]) == 0
    assert len(open_index(tmp_path / "out")) == count
