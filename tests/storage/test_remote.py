"""Datasets in object stores and on web servers, and the credentials for them."""

import base64
import json
import pickle
import shutil
import sys
import threading

import fsspec
import pytest
import torch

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
from tests.reading import writers as formats
from tests.reading.container_writers import write_parquet, write_shards
from tests.reading.writers import SPLITS, assert_holds
from tests.storage.stores import SECRET, USER, failing
from yolo_data import DataError, Dataset, Loader, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.export import export
from yolo_data.reading import label_cache
from yolo_data.storage import retries
from yolo_data.storage.stores.drivers import DriverStore

CFG = config(48, block_size=8)


@pytest.fixture
def data(tmp_path):
    return write_exact_dataset(tmp_path / "data", 30)


def assert_opens(url):
    for _ in ("scanned", "cached"):
        for split, items in SPLITS.items():
            index = open_index(url, split)
            assert_holds(index, items)
            assert not index.notes and index.path(0).startswith(url)


@pytest.mark.parametrize("writer", formats.WRITERS)
def test_every_layout_opens_through_any_driver(tmp_path, driver, writer):
    writer(tmp_path)
    assert_opens(f"driver://local{tmp_path}")


@pytest.mark.slow
@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
def test_every_format_opens_on_s3(tmp_path, s3, writer):
    writer(tmp_path)
    assert_opens(s3.upload(tmp_path))


@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
def test_every_format_opens_on_a_web_server(tmp_path, web, writer):
    web.has_ranges = writer is formats.coco
    writer(tmp_path)
    assert_opens(web.url)


@pytest.mark.slow
def test_s3_gives_the_batches_of_a_folder_in_every_container(data, tmp_path, s3):
    index, expected = open_index(data), one_epoch(data, CFG)
    folders = [data, write_shards(index, tmp_path / "a"), write_parquet(index, tmp_path / "b")]
    folders.append(export({"train": index}, tmp_path / "c", "shards"))
    for folder in folders:
        assert_same(one_epoch(s3.upload(folder), CFG), expected)
    shutil.make_archive(str(tmp_path / "d/pets"), "zip", data)
    assert_same(one_epoch(s3.upload(tmp_path / "d") + "/pets.zip", CFG), expected)


def test_s3_images_are_fetched_by_signed_links_or_else_by_the_driver(data, s3, monkeypatch):
    url, expected = s3.upload(data), one_epoch(data, CFG)
    with monkeypatch.context() as patch:
        patch.setattr(DriverStore, "read", None)
        assert_same(one_epoch(url, CFG), expected)
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "sign", None)
    assert_same(one_epoch(url, CFG), expected)


def test_a_run_outlives_the_s3_server_being_killed(data, s3, clock):
    def restart_if_dead():
        with lock:
            if s3.process.poll() is not None:
                s3.start()

    url, expected, lock = s3.upload(data), one_epoch(data, CFG), threading.Lock()
    clock.on_sleep = restart_if_dead
    with Loader(url, CFG, device="cpu") as loader:
        s3.kill()
        assert_same(joined(loader), expected)
    restart_if_dead()  # Other tests share the server.
    assert clock.now


def test_a_change_on_s3_is_noticed(data, s3, monkeypatch):
    url = s3.upload(data)
    open_index(url)
    with monkeypatch.context() as patch:
        patch.setattr(label_cache, "inputs_of", None)
        open_index(url)
    fsspec.filesystem("s3", skip_instance_cache=True).pipe(
        f"{url}/labels/train/0000.txt", ROW.encode()
    )
    assert open_index(url).boxes(0).tolist() == [[0, 0.5, 0.5, 0.25, 0.5]]


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", None])
def test_wrong_credentials_get_one_line_and_can_be_corrected(data, s3, monkeypatch, capsys, name):
    url = s3.upload(data)
    with monkeypatch.context() as patch:
        if name:
            patch.setenv(name, "wrong-and-private")
        else:
            patch.delenv("AWS_ACCESS_KEY_ID"), patch.delenv("AWS_SECRET_ACCESS_KEY")
        assert main(["check", url]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert url in line and "credentials" in line and "private" not in line
    assert len(open_index(url)) == 30
    with pytest.raises(DataError, match="does not exist"):
        open_index(url + "s")


def test_no_credential_is_stored_or_served(data, s3, cache):
    from yolo_data.service.protocol import SampleOptions, encoded
    from yolo_data.service.served_data import ServedData

    url, cfg = s3.upload(data), config(48, cache_data="disk")
    with Loader(url, cfg, device="cpu") as loader:
        joined(loader)
        kept = [json.dumps(loader.state_dict()).encode(), pickle.dumps(loader)]
    kept.append(
        encoded(ServedData(url, cfg, "cpu", 1).describe(SampleOptions("train", 4, 0, 0, 1)))
    )
    kept += [file.read_bytes() for file in cache.rglob("*") if file.is_file()]
    secrets = [text.encode() for text in (USER, SECRET, "X-Amz")]
    assert len(kept) > 5 and not any(secret in content for secret in secrets for content in kept)


@pytest.mark.parametrize(
    "url", ["s3://key:hush/hush@bucket/a", "ftp://me:hush@127.0.0.1:1/a", "az://a/b?sig=hush"]
)
def test_a_url_with_a_secret_is_refused_without_showing_it(url):
    with pytest.raises(DataError, match="in the environment") as caught:
        open_index(url)
    assert "hush" not in str(caught.value)


def test_a_drivers_message_loses_its_secrets(data, driver, monkeypatch):
    def refuse(kind, path):
        raise PermissionError("key hush-hush fails at https://me:quiet@host/a?sig=silent today")

    monkeypatch.setenv("STORE_SECRET", "hush-hush")
    driver.before = refuse
    with pytest.raises(DataError, match=r"key \$STORE_SECRET fails at https://host/a today"):
        open_index(f"driver://local{data}")


class HttpError(Exception):
    code = 503


@pytest.mark.parametrize(
    ("error", "is_lasting"),
    [
        (PermissionError("try later"), True),
        (ValueError("try later"), True),
        (RuntimeError("Forbidden credentials, permission notfound"), False),
        (OSError("Forbidden"), False),
        (HttpError("Forbidden"), False),
    ],
)
def test_a_drivers_error_is_judged_by_its_type_and_status(tmp_path, driver, error, is_lasting):
    driver.before = failing(1, error)
    with pytest.raises(OSError) as caught:
        DriverStore("driver://local").read(f"driver://local{tmp_path}/a", 0, None)
    assert retries.is_lasting(caught.value) == is_lasting


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(DataError, match=r"^The driver for gs:// is missing.*pip install gcsfs$"):
        open_index("gs://bucket/data")
    with pytest.raises(DataError, match=r"no driver for s4://"):
        open_index("s4://bucket/data")


def test_a_web_server_takes_its_login_from_netrc(data, tmp_path, web, monkeypatch):
    web.login = "Basic " + base64.b64encode(b"me:hush").decode()
    with pytest.raises(DataError, match=r"401.*credentials"):
        open_index(f"{web.url}/data")
    monkeypatch.setenv(
        "NETRC", str(write(tmp_path / "n", "machine 127.0.0.1 login me password hush"))
    )
    assert len(open_index(f"{web.url}/data/")) == 30


def test_a_refused_label_folder_is_not_taken_for_an_empty_one(data, tmp_path, web):
    write(data / "private/a.txt", "")
    web.fault = lambda path: 403 if "private" in path else None
    assert [note.kind.name for note in open_index(f"{web.url}/data").notes] == ["UNREADABLE_FOLDER"]
    web.fault = lambda path: 403 if path.endswith("labels/train/") else None
    with pytest.raises(DataError, match="labels/train: the server answered 403"):
        open_index(f"{web.url}/data")


def test_an_address_that_cannot_work_is_refused_at_once(s3, web):
    causes = {"s3://no bucket/a": "Invalid bucket", web.url.replace("p:", "ps:"): "plain HTTP"}
    for url, cause in causes.items():
        with pytest.raises(DataError, match=f"{cause}.*Check the URL"):
            open_index(url, cfg={"dataset.storage_timeout": 5})


def test_records_take_corrected_credentials(data, s3, monkeypatch):
    records = [{"image": f"{s3.upload(data)}/images/train/0000.jpg", "boxes": [], "classes": []}]
    with monkeypatch.context() as patch, pytest.raises(DataError, match="credentials"):
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        from_records(records, ["ant"])
    assert len(from_records(records, ["ant"])) == 1


def test_a_server_without_listings_serves_exported_shards(data, tmp_path, web):
    web.lists = False
    export({"train": open_index(data)}, tmp_path / "packed", "shards")
    assert_same(one_epoch(f"{web.url}/packed", CFG), one_epoch(data, CFG))
    with pytest.raises(DataError, match="must list its files"):
        open_index(f"{web.url}/data")


def test_an_archive_needs_no_suffix_on_a_web_server(data, tmp_path, web):
    shutil.move(shutil.make_archive(str(tmp_path / "a"), "zip", data), tmp_path / "latest")
    assert len(open_index(f"{web.url}/latest")) == 30


def test_paths_in_a_remote_dataset_lead_nowhere_else(data, tmp_path, web):
    write(tmp_path / "served/data.yaml", f"train: {data}/images/train\nnames: [a, b, c]")
    with pytest.raises(DataError, match="was not found"):
        open_index(f"{web.url}/served")
    write(tmp_path / "local/a.jpg", texture(20, 20))
    listed = write(tmp_path / "local/list.txt", f"a.jpg\n{web.url}/data/images/train/0000.jpg")
    web.requests.clear()
    assert len(open_index(listed)) == 1 and not web.requests


def test_the_disk_cache_makes_later_epochs_local(data, driver):
    url, cfg, reads = f"driver://local{data}", config(48, cache_data="disk"), []
    expected = one_epoch(url, cfg)
    with Loader(url, cfg, device="cpu") as loader:
        driver.before = lambda kind, path: reads.append(path)
        assert_same(joined(loader), expected)
    assert not reads
    shutil.copyfile(data / "images/train/0001.jpg", data / "images/train/0000.jpg")
    assert_same(one_epoch(url, cfg), one_epoch(data, config(48)))


def test_a_signed_link_in_a_record_is_used_but_never_shown(tmp_path, web):
    write(tmp_path / "a b.jpg", texture(30, 20))
    record = {"image": f"{web.url}/a%20b.jpg?sig=hush", "boxes": [[1, 1, 9, 9]], "classes": [0]}
    index = from_records([record], ["ant"])
    assert index.path(0) == f"{web.url}/a%20b.jpg" and web.requests == ["/a%20b.jpg?sig=hush"]
    web.fault = lambda path: 503
    with pytest.raises(DataError, match=r"a%20b\.jpg after") as caught:
        one_epoch(index, config(48, {"dataset.storage_timeout": 0.1}))
    assert "hush" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*has no 'val' split")
def test_every_other_part_of_the_product_takes_a_url(data, tmp_path, web, monkeypatch):
    url = f"{web.url}/data"
    monkeypatch.chdir(tmp_path)
    assert main(["check", url, "--deep", "--html", "report.html"]) == 0
    assert main(["preview", url, "--mode", "train", "model.image_size", "48"]) == 0
    assert main(["export", url, "--out", "copy"]) == 0
    assert_same(one_epoch("copy", CFG), one_epoch(data, CFG))
    assert all(map(torch.equal, *(Dataset(each, CFG, "train")[3] for each in (url, data))))
    both = [mix([open_index(each), open_index(data)]) for each in (url, data)]
    assert_same(*(one_epoch(index, CFG) for index in both))
    sides = [open_index(each).split(0.3)[1].part_rows.tolist() for each in (url, data)]
    assert sides[0] == sides[1]
