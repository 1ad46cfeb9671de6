"""`yolo-data check`: its findings, its JSON and its page."""

import base64
import io
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from tests.helpers import checked, config, one_epoch, write, write_dataset
from tests.reading import writers as formats
from yolo_data.cli import main

pytestmark = pytest.mark.usefixtures("short_simulation")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats.ultralytics(tmp_path / "data")
    return tmp_path / "data"


def append(file, text):
    write(file, file.read_text() + text)


def test_a_clean_dataset_passes_with_its_counts(data, capsys):
    report = checked(capsys, data, "--deep", "--strict")
    train = report["splits"]["train"]
    assert report["ok"] and not train["notes"] and not report["shared_images"]
    assert train["classes"] == [{"name": n, "boxes": c} for n, c in zip(formats.NAMES, (2, 2, 3))]
    assert (train["images"], train["boxes"], train["boxes_per_image"]["median"]) == (3, 7, 3)
    items = formats.SPLITS["train"]
    sizes = [
        np.sqrt((x1 - x0) * (y1 - y0)) * 640 / max(item.width, item.height)
        for item in items
        for _, x0, y0, x1, y1 in item.boxes
    ]
    assert train["box_size_px"]["median"] == pytest.approx(np.median(sizes), abs=1)


def test_every_note_has_its_file_line_reason_and_remedy(data, capsys):
    file = data / "labels/train/t 0.v1.txt"
    append(file, "0 10 20 5 5\n\x1b[2Jjunk\n")
    notes = checked(capsys, data)["splits"]["train"]["notes"]
    assert [(n["kind"], n["file"], n["line"]) for n in notes] == [
        ("pixel_values", str(file), 4),
        ("not_numbers", str(file), 5),
    ]
    assert main(["check", str(data)]) == 1
    text = capsys.readouterr().out
    assert f"{file}:4: 0 10 20 5 5" in text and "\x1b" not in text
    assert all(note["reason"] in text and note["remedy"] in text for note in notes)


def test_a_note_that_loses_nothing_fails_only_a_strict_check(data, capsys):
    (data / "labels/train/t 1.v1.txt").unlink()
    assert checked(capsys, data)["ok"]
    assert not checked(capsys, data, "--strict")["ok"]
    assert not checked(capsys, data, "dataset.strict", "true")["ok"]


def test_only_a_deep_check_finds_an_image_that_is_cut_short(data, capsys):
    image = data / "images/val/v 3.v1.jpg"
    write(image, image.read_bytes()[:-300])
    assert checked(capsys, data)["ok"]
    (note,) = checked(capsys, data, "--deep")["splits"]["val"]["notes"]
    assert (note["kind"], note["file"]) == ("undecodable_image", str(image))


def test_an_image_in_both_splits_is_found_by_its_bytes(data, capsys):
    original = data / "images/train/t 2.v1.jpg"
    copy = write(data / "images/val/copy.jpg", original.read_bytes())
    write(data / "images/val/similar.jpg", original.read_bytes()[:-3] + b"\1\xff\xd9")
    report = checked(capsys, data)
    assert (
        report["shared_images"] == [{"train": str(original), "val": str(copy)}] and not report["ok"]
    )


def test_a_dataset_with_nothing_usable_still_gets_a_report(data, capsys):
    for image in (data / "images/train").iterdir():
        write(image, "")
    report = checked(capsys, data, "--deep", "--html", "page.html")
    assert len(report["splits"]["train"]["notes"]) == 3 and not report["ok"]


def test_a_split_that_is_not_found_is_a_warning_beside_the_other(data, capsys):
    shutil.rmtree(data / "images/val")
    report = checked(capsys, data)
    assert list(report["splits"]) == ["train"] and "was not found" in report["warnings"][0]


@pytest.mark.parametrize("degrees", [0, 20])
def test_the_boxes_said_to_be_always_dropped_are(tmp_path, capsys, degrees):
    data, sides = (
        write_dataset(tmp_path, 1, sides=(64, 65)),
        [(0.5, 0.5), (1.2, 20), (1.6, 20), (3, 30)],
    )
    rows = "".join(f"{n} .5 .5 {w / 64} {h / 64}\n" for n, (w, h) in enumerate(sides))
    write(data / "labels/0000.txt", rows)
    keys = ["model.image_size", 64, "dataset.mosaic", False]
    keys += ["dataset.train.degrees", degrees, "dataset.train.max_box_aspect", 15]
    said = checked(capsys, data, *keys)["splits"]["train"]["filtered_boxes"]
    batch = one_epoch(data, config(keys=dict(zip(keys[::2], keys[1::2]))), batch_size=500)
    assert {int(box["class"]) for box in said} == set(range(4)) - set(
        batch.classes().unique().tolist()
    )
    assert len(said) == (1 if degrees else 2)


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_names_stay_text_and_thumbnails_show(data, tmp_path):
    name = '"><img src=x onerror=alert(1)>'
    shutil.copy(data / "images/train/t 0.v1.jpg", data / f"images/val/{name}.jpg")
    append(data / "labels/train/t 0.v1.txt", "</td><script>document.write(1)</script>\n")
    assert main(["check", str(data), "--html", "page.html"]) == 1
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile"]
    browser += ["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1200,3000"]
    browser += ["--screenshot=page.png", "--dump-dom", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(browser, capture_output=True, text=True, timeout=120).stdout)
    assert {"<script>", f"{name}.jpg", "</td><script>document.write(1)</script>"} <= set(page.texts)
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    # Three images with a problem, and the ten boxes of the gallery.
    assert len(sources) == 3 + 10 and all(
        source.startswith("data:image/jpeg") for source in sources
    )
    shot = np.array(Image.open("page.png").convert("RGB")).astype(int)
    is_green = shot[..., 1] > shot[..., [0, 2]].max(axis=2) + 40  # Only thumbnails have green.
    assert is_green.sum() > 100 and (shot == [0x3D, 0x6F, 0xD1]).all(axis=2).sum() > 1000


def test_the_page_has_every_split_their_class_shares_and_the_faulty_box_marked(data, tmp_path):
    write(data / "images/test/grey.png", np.full((100, 200, 3), 128, np.uint8))
    write(data / "labels/test/grey.txt", "1 .25 .5 .2 .4\n1 .9 .5 .3 .4\n2 .25 .5 .1 .1\n")
    append(data / "data.yaml", "\ntest: images/test")
    assert main(["check", str(data), "--html", "page.html"]) == 0
    page = Page((tmp_path / "page.html").read_text())
    start = page.texts.index("big cat")
    assert page.texts[start + 1 : start + 7] == ["2", "28.6%", "1", "33.3%", "2", "66.7%"]
    source = next(attributes["src"] for tag, attributes in page.tags if tag == "img")
    thumbnail = np.array(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))
    ys, xs = np.nonzero((thumbnail[..., 0] > 200) & (thumbnail[..., 1] < 60))
    corners = (np.array([xs.min(), ys.min(), xs.max(), ys.max()]) - 12) / [232, 116, 232, 116]
    assert corners == pytest.approx([0.75, 0.3, 1.04, 0.7], abs=0.02)


def test_long_lists_are_cut_in_the_terminal_alone(data, capsys):
    append(data / "labels/train/t 0.v1.txt", "".join(f"junk {n}\n" for n in range(25)))
    assert len(checked(capsys, data)["splits"]["train"]["notes"]) == 25
    main(["check", str(data)])
    text = capsys.readouterr().out
    assert text.count("junk") == 10 and "and 15 more" in text


@pytest.mark.slow
@pytest.mark.parametrize("writer", [formats.ultralytics, formats.coco, formats.voc])
def test_no_command_changes_a_dataset(tmp_path, monkeypatch, capsys, writer):
    def snapshot():
        paths = [tmp_path / "data", *(tmp_path / "data").rglob("*")]
        return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}

    writer(tmp_path / "data")
    monkeypatch.chdir(tmp_path / "data")
    before, keys = snapshot(), ["model.image_size", "32", "dataset.train.cache_data", "disk"]
    for command in (
        "run",
        "bench",
        "preview",
        "check --deep --html ../a.html",
        "cache build",
        "cache clear",
    ):
        assert main([*command.split(), ".", *keys]) == 0
    for command in ("preview . --out a.png", "check . --html a.html"):
        assert main(command.split()) == 1 and "inside the dataset" in capsys.readouterr().err
    assert snapshot() == before


def test_the_page_escapes_names_and_loads_nothing(data, tmp_path):
    line = "{{ 7 * 7 }} <b>\x1b"
    append(data / "labels/train/t 0.v1.txt", f"{line}\n")
    shutil.copy(data / "images/train/t 0.v1.jpg", data / 'images/val/" onload="x.jpg')
    assert main(["check", str(data), "--html", "page.html"]) == 1
    markup = (tmp_path / "page.html").read_text()
    page = Page(markup)
    assert "{{ 7 * 7 }} <b>\\x1b" in page.texts and "\x1b" not in markup
    assert not any(tag == "b" or "onload" in attributes for tag, attributes in page.tags)
    assert "default-src 'none'" in markup
