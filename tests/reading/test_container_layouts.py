"""Shards and Parquet files are found, split and compared by the rules of loose files."""

import io
import warnings

import pytest
from PIL import Image

from tests.helpers import ROW, config, texture, write
from tests.reading.container_writers import write_table, write_tar
from tests.storage.stores import (
    minio,  # noqa: F401
    s3,  # noqa: F401
    web,  # noqa: F401
)
from yolo_data import DataError, Loader, open_index
from yolo_data.export import export
from yolo_data.index.notes import Kind
from yolo_data.reading.discovery.view import DatasetView
from yolo_data.reading.discovery.written_paths import expanded, first_named
from yolo_data.storage.files import Storage


def png(seed):
    content = io.BytesIO()
    Image.fromarray(texture(24, 16, seed)).save(content, "png")
    return content.getvalue()


def put(place, seed, kind="tar"):
    """Write one image, called after its seed, as a loose file or into a container."""
    if kind == "loose":
        write(place.parent / f"k{seed}.png", png(seed))
        write(place.parent / f"k{seed}.txt", ROW)
    elif kind == "tar":
        write_tar(place.with_suffix(".tar"), {f"k{seed}.png": png(seed), f"k{seed}.txt": ROW})
    else:
        image = {"bytes": png(seed), "path": f"k{seed}.png"}
        row = {"image": image, "objects": {"bbox": [[4, 2, 9, 9]], "category": [0]}}
        write_table(place.with_suffix(".parquet"), [row])


def seeds_in(data, split="train"):
    try:
        return [int(path.rpartition("/k")[2][:-4]) for path in open_index(data, split).paths()]
    except DataError:
        return None


@pytest.mark.parametrize("kind", ["tar", "parquet"])
@pytest.mark.parametrize("name", ["train-{:04}", "{:06}", "part_{}", "more/s{:02}"])
def test_every_file_of_a_folder_that_a_manifest_names_is_read(tmp_path, kind, name):
    numbers = [0, 9, 10, 999, 1000, 2017]
    for number in numbers:
        put(tmp_path / "train" / name.format(number), number, kind)
    manifest = write(tmp_path / "data.yaml", "train: train\nnames: [pear]")
    assert seeds_in(tmp_path) == seeds_in(manifest) == numbers and not open_index(tmp_path).notes


@pytest.mark.parametrize("kind", ["tar", "parquet"])
@pytest.mark.parametrize(
    "folders",
    [
        ("train_station", "crash_test"),
        ("train_station", "harbour"),
        ("train", "valid", "train_station"),
        ("train", "crash_test"),
        ("Orchard-train", "Orchard-val"),
        ("DET-train", "DET-test"),
        ("train/crash_test", "train/a/b/c/d/e", "val"),
        ("train2014", "train2017", "val2017"),
    ],
)
def test_folders_make_the_splits_that_they_make_for_loose_files(tmp_path, kind, folders):
    for form in ("loose", kind):
        for seed, folder in enumerate(folders):
            put(tmp_path / form / folder / "000000", seed, form)
    for split in ("train", "val", "test"):
        assert seeds_in(tmp_path / kind, split) == seeds_in(tmp_path / "loose", split), split


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        (("train_station-00", "crash_test-00"), [1, 0], None),
        (("coco-train-00", "coco-val-00"), [0], [1]),
        (("train0001", "train1000", "val0001"), [0, 1], [2]),
        (("training/a-train-0", "training/a-val-0"), [0], [1]),
        (("train/train-0", "val/train-0", "test/train-0"), [0], [1]),
        (("pets-train/train-0", "pets-val/train-0"), [0], [1]),
        (("training/train-0", "training/val-0", "testing/test-0"), [0], [1]),
        (("coco-val-0", "coco-val-1"), [0, 1], [0, 1]),
    ],
)
def test_the_names_of_shards_make_splits_as_those_of_folders_do(tmp_path, names, train, val):
    for seed, name in enumerate(names):
        put(tmp_path / "data" / name, seed)
    assert (seeds_in(tmp_path / "data"), seeds_in(tmp_path / "data", "val")) == (train, val)


@pytest.mark.parametrize("kind", ["tar", "parquet"])
@pytest.mark.parametrize("unused", ["train/s-0010", "extra/night", "spare"])
def test_a_container_that_no_split_uses_is_noted(tmp_path, kind, unused):
    put(tmp_path / "train/s-0000", 0, kind), put(tmp_path / unused, 1, kind)
    manifest = write(tmp_path / "data.yaml", f"train: train/s-0000.{kind}\nnames: [pear]")
    for data in (tmp_path, manifest):
        notes = [(note.kind, note.path) for note in open_index(data).notes]
        assert notes == [(Kind.UNUSED_LABELS, f"{tmp_path}/{unused}.{kind}")]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{08..10}", ["08", "09", "10"]),
        ("{8..10}", ["8", "9", "10"]),
        ("{2..0}", ["2", "1", "0"]),
        ("{a,b}-{0..1}", ["a-0", "a-1", "b-0", "b-1"]),
        ("{name}", ["{name}"]),
    ],
)
def test_braces_are_expanded_as_a_shell_does(pattern, names):
    view = DatasetView(Storage())
    assert expanded(view, f"/x/{pattern}.tar") == [f"/x/{name}.tar" for name in names]
    assert first_named(view, f"/x/{pattern}.tar") == f"/x/{names[0]}.tar"


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_pattern_names_shards_in_a_manifest_or_as_the_dataset(tmp_path, kind):
    for number in range(12):
        put(tmp_path / f"s/part-{number:04}", number, kind)
    lines = [f"train: s/part-{{0000..0009}}.{kind}", f"val: /gone/s/part-{{0010..0011}}.{kind}"]
    write(tmp_path / "data.yaml", "\n".join([*lines, "names: [pear]"]))
    assert (seeds_in(tmp_path), seeds_in(tmp_path, "val")) == ([*range(10)], [10, 11])
    assert seeds_in(tmp_path / f"s/part-{{0009..0011}}.{kind}") == [9, 10, 11]
    with pytest.raises(DataError, match=f"part-0012.{kind}, which does not exist"):
        open_index(tmp_path / f"s/part-{{0010..0012}}.{kind}")
    with pytest.raises(DataError, match="more than 100000 files"):
        open_index(tmp_path / f"s/part-{{0000..99999999999}}-{{0..99999999999}}.{kind}")


@pytest.mark.parametrize("store", ["web", "s3"])
def test_a_pattern_may_be_a_url(tmp_path, request, store):
    for number in range(3):
        put(tmp_path / f"part-{number:04}", number)
    server = request.getfixturevalue(store)
    url = server.url if store == "web" else server.upload(tmp_path)
    for _ in ("scanned", "cached"):
        assert seeds_in(f"{url}/part-{{0001..0002}}.tar") == [1, 2]


def test_a_pattern_for_val_is_val_and_has_the_classes_of_train(tmp_path):
    for split, name in (("train", "ant"), ("val", "bee")):
        label = f'{{"bbox": [[4, 2, 9, 9]], "category": ["{name}"]}}'
        for number in range(2):
            write_tar(tmp_path / f"{split}-{number}.tar", {"a.png": png(0), "a.json": label})
    assert open_index(tmp_path / "val-{0..1}.tar", "val").names == ("ant", "bee")
    with pytest.raises(DataError, match="no 'val' split"):
        open_index(tmp_path / "train-{0..1}.tar", "val")


def sharing_warnings(data, mode, keys=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Loader(data, config(32, keys), mode=mode, device="cpu").close()
    return [str(each.message) for each in caught if "Train and val" in str(each.message)]


@pytest.mark.filterwarnings("ignore:Train and val")
@pytest.mark.parametrize("kind", ["tar", "parquet", "packed"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_images_that_train_and_val_share_are_found(tmp_path, kind, is_shared):
    data = tmp_path / "data"
    for seed in range(8):
        put(data / f"train-{seed:04}", seed, "tar" if kind == "packed" else kind)
    put(data / "val-0000", 1 if is_shared else 9, "tar" if kind == "packed" else kind)
    if kind == "packed":
        splits = {split: open_index(data, split) for split in ("train", "val")}
        data = export(splits, tmp_path / "packed", "shards")
    for mode in ("val", "train"):
        for given in (data, open_index(data, mode)):
            found = sharing_warnings(given, mode)
            assert len(found) == is_shared and all("share 1 image" in text for text in found)
        assert not sharing_warnings(data, mode, {"dataset.val_fraction": 0.5})
