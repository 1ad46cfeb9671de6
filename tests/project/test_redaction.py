"""No password or signature reaches a message, a report, a traceback, a state or a cache."""

import ast
import json
import logging
import traceback
import warnings
from pathlib import Path

import pytest

from tests.helpers import ROOT, ROW, config, texture, write, write_pair
from tests.storage.stores import web  # noqa: F401
from yolo_data import DataError, DataWarning, Loader, from_records, load_config, open_index
from yolo_data.cli import main
from yolo_data.errors import warn
from yolo_data.index.notes import Kind, Note, excerpt
from yolo_data.redaction import redacted, redacted_values
from yolo_data.support.log import logger
from yolo_data.support.wording import printable, quoted

SECRET = "hunter2"
HOST = "127.0.0.1:9"  # Nothing connects to it.
URLS = [
    f"http://me:{SECRET}@{HOST}/gone.jpg",
    f"https://{SECRET}@{HOST}/gone.jpg",
    f"http://me:{SECRET}/{SECRET}?{SECRET}@{HOST}/gone.jpg",
    f"https://{HOST}/gone.jpg?X-Amz-Credential={SECRET}/s3&X-Amz-Signature={SECRET}%3D",
    f"https://{HOST}/gone.jpg?{SECRET}",
    f"https://{HOST}/gone.jpg#access_token={SECRET}",
    f"https://{HOST}/my photos/gone.jpg?sig={SECRET}",
    f"s3://key:{SECRET}@bucket/gone.jpg?token={SECRET}",
    f"http://me@example.com:{SECRET}@{HOST}/gone.jpg",
    f"https://{HOST}/my photos/gone.jpg?a=1&X-Amz-Signature={SECRET}&name=b.jpg",
    f"https://{HOST}/gone.jpg?rscd=inline; name=b&sig={SECRET}",
]


def whole_traceback(error):
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("url", URLS)
def test_every_way_to_the_user_drops_credentials(url, caplog):
    for path in (url, f"/data/{Path(url)}"):
        with pytest.warns(DataWarning) as caught, caplog.at_level(logging.INFO):
            warn(f"Cannot read {path}.")
            logger.warning("Still waiting for %s.", path)
        note = Note(Kind.MISSING_IMAGE, path, 3, path)
        texts = [str(DataError(f"({path})")), str(caught[0].message), caplog.text, printable(path)]
        texts += [str(note), repr(note), note.location, quoted([path]), quoted(Path(path))]
        for text in texts:
            assert SECRET not in text and "gone.jpg" in text, text


def test_a_url_is_redacted_before_it_is_cut_short():
    url = f"https://me:{SECRET * 40}@{HOST}/a.jpg?sig={SECRET * 40}"
    assert excerpt(url) == quoted(url).strip("'") == f"https://{HOST}/a.jpg"


@pytest.mark.parametrize(
    "text",
    [
        "/data/icon@2x.png:3 and /data/what?.jpg and /data/#1=a.jpg",
        "/data/photo.php?id=3.jpg: a label file /data/photo.php?id=3.txt:7.",
        "http://host:8000/a@2x.jpg, http://host/a#1.jpg and s3://bucket/what?.jpg",
        "hf://datasets/me/set@main/a.jpg and abfs://container@account/a.jpg",
        "Did you mean 'http://host/a'? Or grpc://[::1]:8815?",
    ],
)
def test_other_text_is_left_as_it_is(text):
    assert redacted(text) == text


def test_the_sentence_around_a_url_stays():
    assert redacted("No 'http://a:b@host/x?k=v', nor (/x?k=v).") == "No 'http://host/x', nor (/x)."


def write_listing(folder, form, written):
    """Write a dataset of the images a.png and b.png, whose own file names some `written` paths."""
    for name in "ab":
        write(folder / "images" / f"{name}.png", texture(40, 30, ord(name)))
    if form == "list":
        for name in "ab":
            write(folder / "labels" / f"{name}.txt", ROW)
        return write(folder / "list.txt", "\n".join(written))
    images = [{"id": number, "file_name": path} for number, path in enumerate(written)]
    box = {"category_id": 1, "bbox": [5, 5, 20, 20]}
    annotations = [{"id": each["id"], "image_id": each["id"], **box} for each in images]
    annotations.append({"id": 99, "image_id": URLS[3], **box})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}
    return write(folder / "instances.json", json.dumps(content))


@pytest.mark.parametrize("form", ["list", "coco"])
def test_urls_in_a_datasets_files_reach_no_report_state_or_cache(form, tmp_path, cache, capsys):
    signed = f"https://me:{SECRET}@{HOST}/images/b.png?sig={SECRET}"
    gone = [url.replace("gone", f"gone{number}") for number, url in enumerate(URLS)]
    data = write_listing(tmp_path / "data", form, ["images/a.png", signed, *gone])
    page = tmp_path / "page.html"
    assert main(["check", str(data), "--html", str(page)]) == 1
    assert main(["check", str(data), "--json"]) == 1
    with Loader(data, config(32), device="cpu") as loader:
        index, state = loader.index, loader.state_dict()
    assert [Path(path).name for path in index.paths()] == ["a.png", "b.png"]
    missing = [note for note in index.notes if note.kind is Kind.MISSING_IMAGE]
    assert len(missing) == len(gone)
    shown = f"{capsys.readouterr()}{page.read_text()}{state}{list(map(tuple, index.notes))}"
    assert "gone0.jpg" in shown and SECRET not in shown

    # Only a dataset that lacks no whole folder gets a label cache.
    open_index(write_listing(tmp_path / "whole", form, ["images/a.png", signed]))
    assert b"b.png" in stored_bytes(cache) and SECRET.encode() not in stored_bytes(cache)


@pytest.mark.parametrize(
    ("written", "found"),
    [
        ([f"http://{HOST}/files/?key={SECRET}&d=images/b.png"], ["b.png"]),
        ([f"http://{HOST}/images/c.png?size=1"], ["c.png?size=1"]),
        ([f"http://{HOST}/images/b.png?id=1", f"http://{HOST}/images/b.png?id=2"], []),
    ],
)
def test_a_query_may_name_the_file(written, found, tmp_path):
    data = write_listing(tmp_path, "coco", ["images/a.png", *written])
    write(tmp_path / "images" / "c.png?size=1", (tmp_path / "images" / "b.png").read_bytes())
    assert [Path(path).name for path in open_index(data).paths()] == ["a.png", *found]


@pytest.mark.parametrize("url", URLS)
def test_a_url_in_place_of_any_path_is_refused_without_its_credentials(url, tmp_path):
    write_pair(tmp_path / "images" / "a.png", tmp_path / "labels" / "a.txt")
    url = url.replace(".jpg", ".txt")
    manifest = write(tmp_path / "other" / "data.yaml", json.dumps({"train": url, "names": ["a"]}))
    for call in (
        lambda: open_index(manifest),
        lambda: open_index(Path(url)),
        lambda: open_index(tmp_path, cfg={"dataset.train.file": url}),
        lambda: load_config(url),
        lambda: load_config(write(tmp_path / "cfg.yaml", json.dumps({"base": url}))),
        lambda: load_config(None, ["model.image_size", url]),
    ):
        with pytest.raises(DataError) as caught:
            call()
        assert SECRET not in whole_traceback(caught.value)


def test_a_printed_config_hides_a_signed_url_and_still_holds_it():
    cfg = load_config(None, ["dataset.test.image", URLS[3]])
    for text in (str(cfg), repr(cfg), str(cfg.dataset.test), str(redacted_values(cfg))):
        assert "gone.jpg" in text and SECRET not in text
    assert cfg.dataset.test.image == URLS[3] and URLS[3] in cfg.dump()


def test_a_chained_error_keeps_its_traceback_without_the_credentials():
    def fetch():
        try:
            raise ConnectionResetError(f"Max retries exceeded with url: /a.jpg?sig={SECRET}")
        except OSError as error:
            raise LookupError(f"No object at {URLS[0]}") from error

    class RefusalError(Exception):
        def __str__(self):
            return URLS[0]

    def refuse():
        raise RefusalError

    with pytest.raises(DataError) as caught:
        from_records([{"image": refuse, "boxes": [], "classes": []}], ["a"])
    text = whole_traceback(caught.value)
    assert "in refuse" in text and "Refusal" in text and SECRET not in text

    with pytest.raises(DataError) as caught:
        try:
            fetch()
        except LookupError:
            raise DataError("A message that forgets to hide its context.")  # noqa: B904
    text = whole_traceback(caught.value)
    assert "in fetch" in text and "Max retries" in text and SECRET not in text


def test_no_data_error_is_raised_from_an_error_as_it_is():
    """Python sets such a cause after the error is made, so it needs `redacted_cause`."""
    places = [
        f"{file}:{node.lineno}"
        for file in (ROOT / "yolo_data").rglob("*.py")
        if ") from " in (source := file.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Raise) and isinstance(node.cause, ast.Name)
        if "id='DataError'" in ast.dump(node)
    ]
    assert not places


def test_signed_records_are_fetched_and_never_shown(web, tmp_path):  # noqa: F811
    write(tmp_path / "a.png", texture(40, 30))
    labels = {"boxes": [[5, 5, 30, 25]], "classes": [0], "size": (40, 30)}
    urls = [f"{web.url}/{name}.png?sig={SECRET}" for name in ["gone", *"a" * 15]]
    index = from_records([{"image": url, **labels} for url in urls], ["a"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Loader(index, config(32), mode="test", device="cpu") as loader:
            list(loader)
    assert f"/a.png?sig={SECRET}" in web.requests
    shown = f"{[str(each.message) for each in caught]}{loader}{index.parts}{index.paths()}"
    assert "gone.png cannot be decoded" in shown and SECRET not in shown
