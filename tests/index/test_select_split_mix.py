"""`select`, `split` and `mix`, and everything that takes their results."""

import json
import pickle
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, texture, write, write_dataset
from tests.reading import writers as formats
from yolo_data import DataError, Dataset, DataWarning, Index, Loader, mix, open_index
from yolo_data.cli import main
from yolo_data.index.notes import Kind
from yolo_data.index.parts import Part
from yolo_data.index.random_numbers import random_by_path

NAMES = {"a": ["cat", "dog", "car"], "b": ["car", "bus", "cat", "é"]}


def write_named(folder, names, count, seed):
    rng = np.random.default_rng(seed)
    for number in range(count):
        write(
            folder / f"images/{number:03}.png", texture(24 + number % 5, 20, 1000 * seed + number)
        )
        boxes = rng.uniform(0.3, 0.5, (rng.integers(0, 4), 4)).round(3)
        rows = (f"{rng.integers(len(names))} {' '.join(map(str, box))}\n" for box in boxes)
        write(folder / f"labels/{number:03}.txt", "".join(rows))
    write(folder / "classes.txt", "\n".join(names))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    return [write_named(root / "a", NAMES["a"], 40, 1), write_named(root / "b", NAMES["b"], 20, 2)]


@pytest.fixture
def a(folders):
    return open_index(folders[0])


@pytest.fixture
def b(folders):
    return open_index(folders[1])


def spelt_out(index):
    """Return each image's path, size and boxes, with class names in place of numbers."""
    return [
        (
            index.path(i),
            index.image_wh[i].tolist(),
            [(index.names[int(c)], *box) for c, *box in index.boxes(i).tolist()],
        )
        for i in range(len(index))
    ]


def renamed(images, new_names):
    return [
        (path, size, [(new_names[name], *box) for name, *box in boxes if name in new_names])
        for path, size, boxes in images
    ]


@pytest.mark.parametrize("seed", range(40))
def test_class_names_survive_any_chain(a, b, seed):
    rng, index = random.Random(seed), a
    images, names = spelt_out(a), list(a.names)  # The oracle, in plain lists.
    for _ in range(8):
        step = rng.choice(["list", "mapping", "images", "fraction", "split", "mix", "mix"])
        if step == "list":
            names = rng.sample(names, rng.randint(1, len(names)))
            index, images = index.select(names), renamed(images, dict(zip(names, names)))
        elif step == "mapping":
            olds = rng.sample(names, rng.randint(1, len(names)))
            mapping = {old: rng.choice(["cat", "car", "new", old]) for old in olds}
            names = list(dict.fromkeys(mapping.values()))
            index, images = index.select(mapping), renamed(images, mapping)
        elif step == "images":
            positions = rng.sample(range(len(images)), rng.randint(1, len(images)))
            index, images = index.select(images=positions), [images[i] for i in positions]
        elif step == "mix":
            pair = [
                (index, images, names),
                *((o, spelt_out(o), o.names) for o in [rng.choice([a, b])]),
            ]
            indexes, lists, name_lists = zip(*rng.sample(pair, 2))
            index, images = mix(indexes, rng.choice([None, [3, 1]])), lists[0] + lists[1]
            names = list(dict.fromkeys([*name_lists[0], *name_lists[1]]))
        elif len(set(index.paths())) >= 20:
            sides = (
                index.split(0.5, seed) if step == "split" else [index.select(None, 0.6, None, seed)]
            )
            index, remaining = rng.choice(sides), iter(images)
            assert all(image in remaining for image in spelt_out(index))  # In their order.
            images = spelt_out(index)
        assert isinstance(index, Index) and list(index.names) == names
        assert spelt_out(index) == images


def test_a_fraction_is_exact_nested_and_seeded(a):
    small, large = (set(a.select(fraction=share).paths()) for share in (0.25, 0.5))
    assert (len(small), len(large)) == (10, 20) and small < large
    assert set(a.select(fraction=0.25, seed=1).paths()) != small
    assert len(a.select(fraction=1e-9)) == 1
    assert all(len(side) > 2 for side in a.select(fraction=0.5).split(0.5))


def test_a_side_or_a_fraction_can_be_drawn_from_again_with_the_same_seed(a, b):
    assert all(len(side) > 4 for side in a.split(0.5)[0].split(0.5))
    both = mix([a.select(fraction=0.5), b]).select(fraction=0.5)
    assert 7 <= sum("/b/" in path for path in both.paths()) <= 13


def test_a_mask_selects_images(a):
    mask = torch.arange(len(a)) % 3 == 0
    assert spelt_out(a.select(images=mask)) == spelt_out(a)[::3]


def names_of(index):
    return {path.rpartition("/")[2] for path in index.paths()}


def test_an_images_side_is_the_same_in_every_release(a):
    assert names_of(a.split(0.2)[1]) == {f"{n:03}.png" for n in (11, 14, 19, 20, 24, 26, 27, 33)}


def test_paths_that_differ_in_any_one_place_get_independent_draws():
    names = [f"{'x' * (n % 19)}{n}{'y' * (n % 23)}.jpg" for n in range(20_000)]
    numbers = []
    for root in ("/a", "/a much longer/root"):
        paths = [f"{root}/{name}".encode() for name in names]
        index = SimpleNamespace(
            path_bytes=np.frombuffer(b"".join(paths), np.uint8),
            path_offsets=np.cumsum([0, *map(len, paths)]),
            spans=np.zeros((len(paths), 3), int),
            part_ids=np.zeros(len(paths), int),
            parts=[Part(root, "", (), ())],
        )
        numbers.append(random_by_path(index, 0, 0))
    assert np.array_equal(*numbers) and len(set(numbers[0])) == len(names)
    assert np.abs(np.histogram(numbers[0], 10, (0, 1))[0] - 2000).max() < 150
    assert abs(np.corrcoef(numbers[0][1:], numbers[0][:-1])[0, 1]) < 0.03


def test_a_side_stays_as_a_dataset_moves_and_grows_and_copies_follow_their_first_name(a, tmp_path):
    train, val = map(names_of, a.split(0.3))
    assert not train & val and len(train | val) == len(a)
    moved = shutil.copytree(a.parts[0].root, tmp_path / "moved")
    for number in range(12):
        write(moved / f"images/new {number}.png", texture(20, 20, number))
        shutil.copy(moved / "images" / min(val), moved / f"images/z {number}.png")
    new_train, new_val = map(names_of, open_index(moved).split(0.3))
    assert train < new_train and val | {f"z {number}.png" for number in range(12)} <= new_val


def test_files_that_differ_only_past_their_start_are_not_copies(tmp_path):
    for number in range(20):
        pixels = np.zeros((60, 60, 3), np.uint8)
        pixels[0, 0] = number  # A bitmap stores its top row last.
        write(tmp_path / f"{number}.bmp", pixels)
    index = open_index(tmp_path)
    assert len(set(index.content_keys.tolist())) == 1 and all(map(len, index.split(0.5)))


def leaders_by_dataset(index, **arguments):
    indices = one_epoch(index, config(32), batch_size=len(index), **arguments).indices
    return Counter(index.path(i).split("/")[-3] for i in indices.tolist())


def test_weights_are_shares_of_an_epoch_and_survive_the_other_calls(a, b):
    assert sorted(one_epoch(mix([a, b]), config(32)).indices.tolist()) == list(range(60))
    both = mix([a, b], weights=[1, 3])
    for index in (both, both.select(["cat"], 0.4), both.split(0.3)[0], mix([both])):
        assert leaders_by_dataset(index)["b"] == pytest.approx(0.75 * len(index), abs=1)
    assert leaders_by_dataset(mix([both, a]))["b"] == pytest.approx(45, abs=1)
    assert leaders_by_dataset(both, image_weights=[3] * 40 + [1] * 20)["b"] == pytest.approx(
        30, abs=1
    )
    assert leaders_by_dataset(both, mode="test") == {"a": 40, "b": 20}
    with pytest.raises(DataError, match="Dataset cannot follow the weights"):
        Dataset(both, config(), "train")


def test_names_that_cannot_be_joined_are_told_of(a, b, tmp_path):
    nameless, named = write_dataset(tmp_path / "nameless", 2), a.parts[0].root
    for joining in (lambda: mix([a, open_index(nameless)]), lambda: open_index([named, nameless])):
        with pytest.raises(DataError, match=r"have no names.*dataset\.classes"):
            joining()
    both = open_index([named, nameless], cfg={"dataset.classes": {"0": "car", "car": "car"}})
    assert both.names == ("car",) and len(both.boxes(-2))
    (note,) = mix([a, b.select({"car": "Car"})]).notes
    assert (note.kind, note.detail) == (Kind.SIMILAR_NAMES, "car, Car")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.select(["cta"]), "no class 'cta'. Did you mean 'cat'"),
        (lambda index: index.select("cat"), "list of class names"),
        (lambda index: index.select([0, 1]), "list of class names"),
        (lambda index: index.select([]), "list of class names"),
        (lambda index: index.select(["cat", "cat"]), "twice"),
        (lambda index: index.select(fraction=10), "at most 1"),
        (lambda index: index.select(fraction=0.5, seed=-1), "seed"),
        (lambda index: index.select(images=[40]), "outside an index of 40"),
        (lambda index: index.select(images=[1, -39]), "more than once"),
        (lambda index: index.select(images=[True]), "mask has 1 values"),
        (lambda index: index.select(images=[0.5]), "positions or a mask"),
        (lambda index: index.select(images=[]), "no image"),
        (lambda index: index.split(1), "below 1"),
        (lambda index: index.split(1e-9), "none of the 40 images falls in val"),
        (lambda index: mix(index), "list of indexes"),
        (lambda index: mix([index, index], [1]), "2 numbers"),
        (lambda index: mix([index], [0]), "not all 0"),
        (lambda index: Loader([index]), "data must be"),
    ],
)
def test_bad_arguments_are_refused(a, call, message):
    with pytest.raises(DataError, match=message):
        call(a)


KEYS = {"dataset.classes": {"bus": "car", "car": "car"}, "dataset.fraction": 0.8}
KEYS["dataset.val_fraction"] = 0.3


def test_the_keys_do_what_the_calls_do_and_only_once(folders, a, b):
    cfg = config(32, KEYS)
    sides = mix([a, b]).select(KEYS["dataset.classes"], 0.8).split(0.3)
    for split, side in zip(("train", "val"), sides):
        opened = open_index(folders, split, cfg)
        for data in (folders, opened, mix([a, b])):
            with Loader(data, cfg, mode=split, device="cpu") as loader:
                assert spelt_out(loader.index) == spelt_out(side)


def test_a_key_that_was_applied_to_only_a_part_of_a_mix_is_refused(folders, b):
    cfg = {"dataset.classes": {"cat": "pet"}}
    with pytest.raises(DataError, match="applied to some datasets"):
        Loader(mix([open_index(folders[0], "train", cfg), b]), cfg)


def test_all_splits_of_several_datasets_have_the_same_classes(tmp_path, folders):
    write_named(tmp_path / "a/train", ["bus", "é"], 2, 3), formats.ultralytics(tmp_path / "b")
    write_named(tmp_path / "c/test", ["cow"], 2, 4)
    paths = [tmp_path / name for name in "abc"] + [folders[1]]
    with pytest.warns(DataWarning, match="left out"):
        train, val, test = (open_index(paths, split) for split in ("train", "val", "test"))
    assert train.names == val.names == test.names and train.names[:2] == ("bus", "é")
    assert (len(train), len(val), len(test)) == (25, 2, 2)  # One without splits is only train.


def test_commands_take_several_datasets_and_the_keys(folders, a, b, capsys):
    words = ["--data", folders[0], "--data", folders[1], "dataset.classes", "[cat, bus]"]
    assert main(["check", *map(str, words), "dataset.val_fraction", "0.3", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["splits"]
    for split, side in zip(("train", "val"), mix([a, b]).select(["cat", "bus"]).split(0.3)):
        assert (report[split]["images"], report[split]["boxes"]) == (len(side), len(side.box_rows))


@pytest.fixture
def chosen(a, b):
    return mix([b, a], [1, 2]).select(["cat", "car"]).split(0.3)[0]


@pytest.mark.parametrize("kind", ["ram", "disk"])
def test_each_subset_has_the_right_pixels_from_a_cache(a, kind, cache):
    for _ in ("filling", "filled"):
        for side in (*a.split(0.5), a.select(images=[3, 1]), a.select(images=[1, 3])):
            cached = config(32, {"dataset.test.cache_data": kind})
            assert_same(
                one_epoch(side, cached, mode="test"), one_epoch(side, config(32), mode="test")
            )
    assert len(list(cache.glob("pixels/*"))) == 4 * (kind == "disk")
    assert main(["cache", "clear", a.parts[0].root]) == 0 and not list(cache.glob("pixels/*"))


def test_a_run_resumes_on_the_same_choice_and_on_no_other(chosen, a, b):
    with Loader(chosen, config(32), device="cpu") as loader:
        batches = iter(loader)
        next(batches)
        state, remaining = loader.state_dict(), joined(batches)
    with Loader(pickle.loads(pickle.dumps(chosen)), config(32), device="cpu") as loader:
        loader.load_state_dict(state)
        assert_same(joined(loader), remaining)
    for other in (
        mix([b, a], [2, 1]).select(["cat", "car"]),
        mix([b, a], [1, 2]).select(["car", "cat"]),
    ):
        with Loader(other.split(0.3)[0], config(32)) as loader, pytest.raises(DataError):
            loader.load_state_dict(state)


def test_a_released_state_resumes_with_a_warning_where_the_index_has_changed(a):
    with Loader(a, config(32), device="cpu") as loader:
        state = {**loader.state_dict(), "epoch": 2, "step": 7}
    del state["reader"]
    for count, position in ((36, (2, 7)), (20, (3, 0))):
        with Loader(a.select(images=range(count)), config(32), device="cpu") as loader:
            with pytest.warns(DataWarning, match="earlier release"):
                loader.load_state_dict(state)
            assert (loader.epoch, loader.state_dict()["step"]) == position
    with Loader(a, config(32), seed=1) as loader, pytest.raises(DataError, match="seed"):
        loader.load_state_dict(state)


def test_the_ipu_loader_takes_an_index(chosen, poptorch):
    from yolo_data.ipu import IpuLoader

    with IpuLoader(chosen, config(32)) as loader:
        ours = joined([batch._replace(images=batch.images.clone()) for batch in loader])
        assert_same(ours, one_epoch(chosen, config(32), batch_size=loader.batch_size))


def test_a_server_takes_an_index_or_the_keys(chosen, folders):
    pytest.importorskip("pyarrow.flight")
    from tests.service.serving import serving
    from yolo_data.service import RemoteLoader

    for data, cfg, mode in ((chosen, config(32), "train"), (folders, config(32, KEYS), "val")):
        with serving(data, cfg) as address, RemoteLoader(
            address, mode=mode, device="cpu"
        ) as loader:
            assert_same(joined(loader), one_epoch(data, cfg, mode=mode))


def test_the_evaluator_scores_a_mix_of_formats_in_the_chosen_classes(tmp_path, b):
    pytest.importorskip("pycocotools")
    from tests.detect.helpers import evaluated, results_of

    formats.coco(tmp_path)
    coco = open_index(tmp_path, "train")
    merged = {"é": "small", "big cat": "cat", "<script>": "small"}
    for index in (
        coco.select(merged, images=[2, 0]),
        mix([b, coco]).select(["big cat", "é", "bus"]),
    ):
        evaluator = evaluated(index)
        assert len(evaluator._truth.objects.images) == len(index.box_rows)
        assert evaluator.coco_scores().map == pytest.approx(1)
    records = results_of(evaluated(coco.select(["é"], images=[2])), tmp_path / "results.json")
    assert {(record["image_id"], record["category_id"]) for record in records} == {(68, 31)}
