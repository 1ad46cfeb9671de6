"""`Index.near_copies`, its cache, and the leaks that `yolo-data check` finds."""

import io
import itertools
import os

import cv2
import fsspec
import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROW, checked, write
from tests.reading.container_writers import row, write_table, write_tar
from yolo_data import DataError, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.index.copies import matching, near
from yolo_data.index.copies.matching import (
    MIRROR_SIGNS,
    SIDE,
    hashes_of,
    matching_pairs,
    random_bytes,
)
from yolo_data.index.copies.near import thumbnail_of
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.support.fingerprint import fingerprint_of


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_DATA_CACHE", str(tmp_path / "cache"))


def scene(seed, width=160, height=120):
    """Return an RGB picture with shapes of every size, as a photograph has."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(
            rng.normal(0, strength, (side, side, 3)), (width, height), None, 0, 0, cv2.INTER_CUBIC
        )
        for side, strength in ((3, 30), (6, 28), (12, 20), (24, 12))
    ]
    return (128 + sum(layers)).clip(0, 255).astype(np.uint8)


def encoded(pixels, kind="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def index_of(images, **keys):
    records = [{"image": image, "boxes": [], "classes": [], **keys} for image in images]
    return from_records(records, ["thing"], verbose=False)


def write_images(folder, images):
    for name, image in images.items():
        write(folder / "images" / name, image)
        write((folder / "labels" / name).with_suffix(".txt"), ROW)
    return folder


def turned_by_exif(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(np.rot90(pixels), exif=exif)


CHANGES = {
    "saved again": lambda pixels: encoded(pixels, quality=30),
    "shrunk": lambda pixels: cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_AREA),
    "enlarged": lambda pixels: encoded(cv2.resize(pixels, (650, 487))),
    "mirrored": lambda pixels: pixels[:, ::-1],
    "upside down": lambda pixels: pixels[::-1],
    "both mirrors": lambda pixels: pixels[::-1, ::-1],
    "cropped": lambda pixels: pixels[6:-2, 3:-8],
    "recoloured": lambda pixels: ((pixels / 255) ** 1.4 * (255, 200, 160)).astype(np.uint8),
    "all at once": lambda pixels: encoded(pixels[5:, -7::-1] // 2 + 40, quality=50),
    "letterboxed": lambda pixels: encoded(np.pad(pixels, ((20, 20), (0, 0), (0, 0)))),
    "turned by EXIF": turned_by_exif,
    "12 bits": lambda pixels: bytes(cv2.imencode(".png", np.uint16(pixels[..., ::-1]) * 16)[1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_copy_is_found_and_nothing_else(change):
    scenes = [scene(seed) for seed in range(20)]
    pairs = index_of([*scenes, *map(CHANGES[change], scenes)]).near_copies()
    assert pairs.dtype == np.int64
    assert pairs.tolist() == [[number, number + 20] for number in range(20)]


def with_square(pixels, x, y, side):
    pixels = pixels.copy()
    pixels[y : y + side, x : x + side] = 255
    return pixels


def noise(seed):
    return np.random.default_rng(seed).integers(0, 4, (120, 160, 3), np.uint8)


LOOK_ALIKES = {
    "flat": lambda n: np.full((120, 160, 3), n // 2 * 40, np.uint8),
    "dark noise": noise,
    "one gradient": lambda n: np.arange(160, dtype=np.uint8)[:, None] + noise(n),
    "one plain shape": lambda n: with_square(noise(n), 60 + 2 * n, 40 + n, 20),
    "a fixed camera": lambda n: with_square(scene(0), 10 + 15 * n, 12 * n + 5, 20),
    "the same bars": lambda n: np.pad(scene(n, height=40), ((60, 60), (0, 0), (0, 0))),
    "the same half": lambda n: np.vstack([scene(99)[:60], scene(n)[60:]]),
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_pictures_that_only_look_alike_are_no_copies(kind):
    assert index_of(map(LOOK_ALIKES[kind], range(8))).near_copies().shape == (0, 2)


def test_a_simple_picture_has_its_copies():
    picture = with_square(noise(0), 30, 40, 20)
    assert index_of([picture, encoded(picture[:, ::-1])]).near_copies().tolist() == [[0, 1]]


def test_pairs_with_another_index_are_positions_in_each():
    flat = np.zeros((40, 40, 3), np.uint8)
    first = index_of([flat, scene(1), scene(2), scene(2), scene(3)])
    second = index_of([scene(3)[:, ::-1], flat, scene(4), scene(4), encoded(scene(1))])
    assert first.near_copies(second).tolist() == [[1, 4], [4, 0]]
    assert second.near_copies(first).tolist() == [[0, 4], [4, 1]]
    assert first.near_copies(index_of([flat])).shape == (0, 2)
    assert mix([first, second]).near_copies().tolist() == [[1, 9], [2, 3], [4, 5], [7, 8]]
    with pytest.raises(DataError, match="other must be an Index"):
        first.near_copies("val")


@pytest.mark.parametrize("source", ["files", "tar", "parquet", "url", "functions"])
def test_every_source_gives_the_same_pairs(tmp_path, source):
    jpegs = [encoded(pixels) for pixels in (scene(0), scene(1), scene(2), scene(0)[3:, ::-1])]
    images = {f"{number}.jpg": jpeg for number, jpeg in enumerate(jpegs)}
    members = {**images, **{name.replace("jpg", "txt"): ROW.encode() for name in images}}
    if source == "files":
        index = open_index(write_images(tmp_path / "data", images))
    elif source == "tar":
        index = open_index(write_tar(tmp_path / "data/a.tar", dict(sorted(members.items()))))
    elif source == "parquet":
        rows = [row(image=jpeg) for jpeg in jpegs]
        index = open_index(write_table(tmp_path / "data/a.parquet", rows, ["ant"]))
    elif source == "url":
        url = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").pipe({f"{url}/{name}": data for name, data in members.items()})
        index = open_index(url)
    else:
        index = index_of([lambda jpeg=jpeg: jpeg for jpeg in jpegs])
    for _ in ("decoded", "cached"):
        assert index.near_copies().tolist() == [[0, 3]]


def test_deep_images_match_whatever_their_range_and_gaps():
    pytest.importorskip("tifffile")
    pytest.importorskip("imagecodecs")
    bands = [np.dstack([scene(seed), scene(seed + 10)]).astype(np.float32) for seed in range(2)]
    gappy = bands[0] / 1000 - 5
    gappy[::17, ::13] = np.nan
    index = index_of([*bands, gappy, np.full_like(gappy, np.nan)])
    assert index.near_copies().tolist() == [[0, 2]]


def test_tiles_are_compared_as_pictures_of_their_own():
    left, middle = scene(0, 96, 96), scene(1, 96, 96)
    index = index_of([np.hstack([left, middle, left[:, ::-1]]), middle])
    assert index.near_copies().shape == (0, 2)
    assert index.tiles(96, overlap=0).near_copies().tolist() == [[0, 2], [1, 3]]


def test_a_damaged_or_missing_image_has_no_copies(tmp_path):
    jpeg = encoded(scene(0))
    images = {"a.jpg": jpeg, "b.jpg": jpeg, "c.jpg": jpeg[:-900] + jpeg[-2:], "d.jpg": jpeg}
    index = open_index(write_images(tmp_path / "data", images))
    (tmp_path / "data/images/d.jpg").rename(tmp_path / "away")
    assert index.near_copies().tolist() == [[0, 1]]
    (tmp_path / "away").rename(tmp_path / "data/images/d.jpg")  # Its absence was not cached.
    assert index.near_copies().tolist() == [[0, 1], [0, 3], [1, 3]]


@pytest.fixture
def decoded(monkeypatch):
    """The reduction of each image that has been decoded."""
    reductions, decode = [], near.decode_image

    def spy(content, channels, file_wh, reduction):
        reductions.append(reduction)
        return decode(content, channels, file_wh, reduction)

    monkeypatch.setattr(near, "decode_image", spy)
    return reductions


def test_a_jpeg_is_decoded_at_an_eighth_of_its_size(decoded):
    index_of([encoded(scene(0, 640, 480))]).near_copies()
    assert decoded == [8]


def test_only_new_and_changed_images_are_decoded_again(tmp_path, decoded, capsys):
    first, second = scene(0), scene(1)
    second[-12:] = first[-12:]  # A bitmap starts with these rows, so only its times will change.
    data = write_images(tmp_path / "data", {"a.bmp": first, "b.bmp": second, "c.bmp": scene(2)})
    files = sorted(data.rglob("*"))
    open_index(data).select(images=[2]).near_copies()
    open_index(data).select(images=[1, 0]).near_copies()
    assert not len(open_index(data).near_copies()) and len(decoded) == 3
    write(data / "images/b.bmp", first)
    assert open_index(data).near_copies().tolist() == [[0, 1]] and len(decoded) == 4
    assert sorted(data.rglob("*")) == files

    (file,) = cache_folder().glob(near.PATTERN)
    file.write_bytes(file.read_bytes()[:-500])
    assert open_index(data).near_copies().tolist() == [[0, 1]] and len(decoded) == 7
    main(["cache", "clear", str(data)])
    assert "copies" in capsys.readouterr().out and not file.exists()


def test_a_record_that_was_never_read_is_never_cached():
    pictures = [scene(0), scene(1)]
    index = index_of([lambda: pictures[0], lambda: pictures[1]], size=(160, 120))
    assert not len(index.near_copies())
    pictures[1] = pictures[0]
    assert index.near_copies().tolist() == [[0, 1]]


def test_pairs_are_cached_by_their_thumbnails(monkeypatch):
    monkeypatch.setattr(near, "_LEAST_FOR_KEPT_PAIRS", 0)
    index = index_of([scene(0), scene(1), scene(0)])
    assert index.near_copies().tolist() == [[0, 2]]
    assert index.select(images=[0, 2, 1]).near_copies().tolist() == [[0, 1]]
    assert index.select(images=[0]).near_copies(index.select(images=[2, 1])).tolist() == [[0, 0]]
    monkeypatch.setattr(near, "matching_pairs", None)
    assert index.near_copies().tolist() == [[0, 2]]


def test_a_cache_folder_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_DATA_CACHE", str(write(tmp_path / "a file", "")))
    assert index_of([scene(0), scene(0)]).near_copies().tolist() == [[0, 1]]


def test_a_thumbnail_holds_the_mean_of_the_pixels_that_it_covers():
    grey = scene(0, 45, 70)[..., :1]
    means = grey.repeat(SIDE, 0).repeat(SIDE, 1).reshape(SIDE, 70, SIDE, 45).mean(axis=(1, 3))
    expected = 255 * (means - means.min()) / np.ptp(means)
    np.testing.assert_allclose(thumbnail_of(grey), expected, atol=0.501)


def test_hashes_are_the_same_on_every_machine():
    """Users' splits rest on these. If they must change, raise the version of the cache too."""
    pixels = random_bytes("test", 8 * 50 * 70 * 3).reshape(8, 50, 70, 3)
    small = np.array([thumbnail_of(picture) for picture in pixels])
    hashes = hashes_of(small)
    orders = [matching._order(hashes.words.repeat(2, axis=0), number) for number in range(4)]
    assert fingerprint_of(small, *hashes, *orders) == "eab3c855515ee82d"


def test_different_bits_match_a_count_for_each_mirror(monkeypatch):
    monkeypatch.delattr(np, "bitwise_count", raising=False)
    first, second = random_bytes("test", 2 * 50 * 32).view(np.uint64).reshape(2, 50, 4)
    second = np.vstack([second[:-1], first[-1:]])
    expected = []
    for words in (first ^ second).tolist():
        counts = np.array([bin(word).count("1") for word in words])
        expected.append(np.where(MIRROR_SIGNS > 0, counts, 64 - counts).sum(axis=1).min())
    assert matching._different_bits(first, second).tolist() == expected


def test_the_comparisons_grow_as_the_images_do(monkeypatch):
    compared, count_bits = [], matching._different_bits

    def spy(first, second):
        compared.append(len(first))
        return count_bits(first, second)

    monkeypatch.setattr(matching, "_different_bits", spy)
    small = np.random.default_rng(0).integers(0, 256, (3000, SIDE, SIDE), np.uint8)
    small[2000:2010] = small[:10, :, ::-1]
    assert matching_pairs(small).tolist() == [[n, n + 2000] for n in range(10)]
    assert sum(compared) < 200 * len(small)


def test_clusters_of_copies_are_joined_without_listing_every_pair():
    picture = scene(0)
    small = np.repeat([thumbnail_of(picture), thumbnail_of(picture[4:, 4:])], 150, axis=0)
    pairs = matching_pairs(small)
    assert len(pairs) < 17 * len(small)
    reached = np.arange(len(small)) == 0
    for _ in small:
        reached[pairs[reached[pairs].any(axis=1)]] = True
    assert reached.all()
    assert set(matching_pairs(small, 1)[:, 1]) == set(range(1, 300))
    assert matching_pairs(small[:12]).tolist() == list(
        map(list, itertools.combinations(range(12), 2))
    )


def test_bccd_has_two_fields_of_view_twice():
    data = os.path.join(os.environ.get("YOLO_DATA_SAMPLES", ""), "bccd-full", "JPEGImages")
    if not os.path.isdir(data):
        pytest.skip("It needs bccd-full in YOLO_DATA_SAMPLES.")
    names = sorted(os.listdir(data))
    pairs = index_of(os.path.join(data, name) for name in names).near_copies()
    numbers = [[int(names[position][-9:-4]) for position in pair] for pair in pairs]
    assert numbers == [[37, 38], [386, 391]]


def write_splits(folder, **splits):
    for split, images in splits.items():
        write_images(folder / split, images)
    entries = "".join(f"{split}: {split}/images\n" for split in splits)
    write(folder / "data.yaml", entries + "names: [thing]")
    return folder


def test_check_fails_on_a_leak_and_shows_its_pairs(tmp_path, capsys):
    train = {"a.jpg": scene(0), "b.jpg": scene(1), "beach_frame01.jpg": scene(2)}
    val = {"same.jpg": scene(0), "mirror.jpg": scene(1)[:, ::-1], "beach_frame02.jpg": scene(3)}
    data, page = write_splits(tmp_path / "data", train=train, val=val), tmp_path / "page.html"
    report = checked(capsys, data, "--html", page)

    def pair(in_train, in_val):
        return {"train": f"{data}/train/images/{in_train}", "val": f"{data}/val/images/{in_val}"}

    assert report["shared_images"] == [pair("a.jpg", "same.jpg")]
    assert report["near_copies"] == [pair("b.jpg", "mirror.jpg")]
    assert report["relatives"] == [pair("beach_frame01.jpg", "beach_frame02.jpg")]
    assert len(report["errors"]) == 3
    html = page.read_text()
    assert html.count('class="pair"') == 2 and "train: b.jpg" in html and "val: mirror.jpg" in html
    main(["check", str(data)])
    assert "{val} ~ {train}".format(**pair("b.jpg", "mirror.jpg")) in capsys.readouterr().out


def test_a_check_that_ignores_near_copies_decodes_nothing(tmp_path, capsys, decoded):
    data = write_splits(tmp_path / "data", train={"a.jpg": scene(0)}, val={"b.png": scene(0)})
    assert checked(capsys, data, "--ignore", "near_copies")["ok"] and not decoded


@pytest.mark.parametrize(("seed", "other"), [(0, "train"), (1, "val")])
def test_a_leak_from_val_into_test_fails_only_a_strict_check(tmp_path, capsys, seed, other):
    splits = {"train": {"a.jpg": scene(0)}, "val": {"b.jpg": scene(1)}}
    data = write_splits(tmp_path / "data", **splits, test={"c.png": scene(seed)})
    report = checked(capsys, data)
    assert [list(pair) for pair in report["near_copies"]] == [[other, "test"]]
    assert report["ok"] == (other == "val") and not checked(capsys, data, "--strict")["ok"]
