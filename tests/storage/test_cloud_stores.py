"""The real clients of the Hugging Face Hub and of S3, against servers that act as the clouds do."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import fsspec
import numpy as np
import pytest

from tests.helpers import assert_same, config, one_epoch, write, write_exact_dataset
from tests.reading.container_writers import write_shards
from tests.storage.cloud_servers import Bucket, Hub, HubStorage, running
from yolo_data import DataError, open_index
from yolo_data.storage import retries, stores
from yolo_data.storage.files import Storage
from yolo_data.storage.stores.drivers import DriverStore
from yolo_data.storage.stores.s3 import LinkSigner, S3Store

CONTENT = np.random.default_rng(0).bytes(300_000)
PETS, KEY = "hf://datasets/team/pets", "s3://bucket/a.jpg"


@pytest.fixture(autouse=True)
def on_loopback_alone(monkeypatch):
    def look_up(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A client tried to reach {host}.")
        return real_look_up(host, *arguments, **options)

    real_look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "HF_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(stores, "_stores", {})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    write(tmp_path / "pets/a.bin", CONTENT)
    with running(HubStorage()) as storage, running(Hub(tmp_path / "pets", storage)) as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url})
        monkeypatch.setenv("HF_TOKEN", server.token)
        yield server


def test_the_hub_gives_the_batches_of_a_folder_and_keeps_its_token(hub):
    data, cfg = write_exact_dataset(hub.folder / "loose", 12), config(48, block_size=8)
    write_shards(open_index(data), hub.folder / "shards")
    for name in ("loose", "shards"):
        assert_same(one_epoch(f"{PETS}/{name}", cfg), one_epoch(data, cfg))
    assert hub.storage.logins == {None}


@pytest.mark.parametrize("by_driver", [False, True])
def test_only_the_range_is_fetched(hub, by_driver):
    read = DriverStore("hf://datasets").read if by_driver else Storage().read
    for start in (0, 10, 200_000, len(CONTENT) - 30):
        assert read(f"{PETS}/a.bin", start, 100) == CONTENT[start : start + 100]
    assert hub.storage.sent_bytes == 330


def test_the_hub_is_asked_where_a_file_is_only_when_its_link_has_expired(hub):
    for hub.storage.signature in ("first", "second"):
        for start in range(1, 21):
            assert Storage().read(f"{PETS}/a.bin", start, 9) == CONTENT[start : start + 9]
    assert len(hub.resolved) == 3


def test_a_rate_limit_is_outwaited_without_requests_and_is_named(hub, clock, caplog):
    retrier, overdue = retries.Retrier(120), []
    hub.is_rate_limited = lambda: clock.now < 300
    clock.on_sleep = lambda: overdue.append(retrier.check_overdue())
    assert Storage(retrier).read(f"{PETS}/a.bin") == CONTENT
    assert len(hub.resolved) == 2 and overdue and not any(overdue)
    assert "a.bin after 10 s: the store's rate limit is reached, for 300 s" in caplog.text


def test_a_rate_limit_that_never_ends_is_an_error_and_closing_ends_the_wait(hub, clock):
    hub.is_rate_limited, retrier = lambda: True, retries.Retrier(5)
    with pytest.raises(DataError, match="1805 s: the store's rate limit"):
        Storage(retrier).read(f"{PETS}/a.bin")
    clock.now, clock.on_sleep = 0, lambda: setattr(retrier, "is_cancelled", True)
    with pytest.raises(DataError):
        Storage(retrier).read(f"{PETS}/a.bin")
    assert clock.now < 1


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    with running(Bucket(CONTENT[:99])) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        write_credentials("")
        yield server


def write_credentials(token):
    lines = ["[default]", "aws_access_key_id=k", "aws_secret_access_key=s"]
    if token:
        lines.append(f"aws_session_token={token}")
    with open(os.environ["AWS_SHARED_CREDENTIALS_FILE"], "w") as file:
        file.write("\n".join(lines))


def read_on_threads(count):
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(Storage().read, [KEY] * count)) == {CONTENT[:99]}


@pytest.mark.parametrize(("region", "requester_pays"), [("eu-west-3", False), ("us-east-1", True)])
def test_links_are_signed_for_the_region_and_the_payer(bucket, monkeypatch, region, requester_pays):
    bucket.region, bucket.requester_pays = region, requester_pays
    monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": requester_pays})
    read_on_threads(20)
    assert bucket.reads == [("link", 200)] * 20


def test_nobody_pays_who_has_not_agreed_to(bucket):
    bucket.requester_pays = True
    with pytest.raises(DataError, match="credentials"):
        Storage().read(KEY)


def test_a_link_to_amazon_leads_to_the_endpoint_of_the_region(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Signing makes no request.
    link = LinkSigner(S3Store("s3://bucket")._driver_in("af-south-1")).link(KEY)
    assert urlsplit(link).hostname == "bucket.s3.af-south-1.amazonaws.com"


def test_links_that_stop_working_are_given_up_and_that_is_said_once(bucket, caplog):
    Storage().read(KEY)
    bucket.takes_links = False
    for _ in range(12):
        assert Storage().read(KEY) == CONTENT[:99]
    assert bucket.reads[-6:] == [("link", 403), *[("driver", 200)] * 5]
    (message,) = caplog.messages
    assert "links to s3://bucket do not work (the server answered 403" in message


def test_renewed_credentials_are_loaded_and_links_go_on(bucket, caplog):
    for bucket.token in ("first", "second"):
        write_credentials(bucket.token)
        read_on_threads(32)
    assert bucket.reads.count(("link", 200)) == 64 and not caplog.messages


def test_a_late_renewal_is_waited_for_and_a_missing_one_is_named(bucket, clock):
    Storage().read(KEY)
    bucket.token, clock.on_sleep = "new", lambda: clock.now > 1 and write_credentials("new")
    assert Storage().stamp_of(KEY)[0] == 99 and clock.now > 1  # It is not taken for a missing file.
    bucket.token = "newer"
    with pytest.raises(DataError, match=r"1 s: .*have expired"):
        Storage(retries.Retrier(1)).read(KEY)


def test_credentials_that_never_worked_are_refused_at_once(bucket, clock):
    bucket.token = "new"
    with pytest.raises(DataError, match="credentials have expired"):
        open_index("s3://bucket/data")
    assert clock.now == 0


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("REQUESTS_CA_BUNDLE", "{folder}", "REQUESTS_CA_BUNDLE names the folder .* AWS_CA_BUNDLE"),
        ("AWS_CA_BUNDLE", "{folder}/lost.pem", "AWS_CA_BUNDLE names .*lost.pem.* No such file"),
        ("http_proxy", "socks5://me:hush@{host}", "cannot use the SOCKS proxy in http_proxy"),
    ],
)
def test_settings_that_s3s_driver_cannot_use_are_refused_at_once(
    bucket, tmp_path, monkeypatch, name, value, message
):
    monkeypatch.setenv(name, value.format(folder=tmp_path, host=urlsplit(bucket.url).netloc))
    with pytest.raises(DataError, match=message) as caught:
        S3Store("s3://bucket")
    assert "hush" not in str(caught.value)
