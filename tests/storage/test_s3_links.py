"""The links that we sign are those that s3fs would sign, and MinIO accepts them."""

from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest

from tests.helpers import write
from yolo_data.storage.stores.drivers import DriverStore
from yolo_data.storage.stores.s3 import LinkSigner, S3Store


@pytest.fixture
def signed(monkeypatch, s3):
    """The URLs that the driver has signed."""
    driver = fsspec.get_filesystem_class("s3")
    urls, sign = [], driver.sign

    def counted(self, url, **options):
        urls.append(url)
        return sign(self, url, **options)

    monkeypatch.setattr(driver, "sign", counted)
    monkeypatch.setattr(DriverStore, "read", None)  # Only a link that works can give the bytes.
    return urls


NAMES = ["a.jpg", "a b+c.jpg", "é/猫~.jpg", "100%.jpg", "a&b=c;(d)*'.jpg"]


@pytest.fixture
def bucket(tmp_path, s3):
    for name in NAMES:
        write(tmp_path / name, name)
    return s3.upload(tmp_path)


def read_all(bucket):
    store = S3Store(bucket[: bucket.index("/team")])
    assert [store.read(f"{bucket}/{name}", 0, None).decode() for name in NAMES] == NAMES


@pytest.mark.parametrize("requester_pays", [False, True])
def test_the_driver_signs_one_link_and_s3_accepts_those_that_follow_it(
    bucket, signed, monkeypatch, requester_pays
):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": requester_pays})
    read_all(bucket)
    assert len(signed) == 1


def test_the_driver_is_asked_again_after_a_while(bucket, signed, monkeypatch):
    monkeypatch.setattr("yolo_data.storage.stores.s3._RENEWAL_SECONDS", 0)
    read_all(bucket)
    assert len(signed) == len(NAMES)


def test_the_driver_signs_every_link_if_its_pattern_cannot_be_followed(bucket, signed, monkeypatch):
    monkeypatch.setattr(LinkSigner, "_auth_of", lambda self, model: None)
    read_all(bucket)
    assert len(signed) == 1 + len(NAMES)


@pytest.mark.parametrize(
    "options",
    [
        {"anon": True},
        {"key": "k", "secret": "s", "token": "t/+="},
        {"client_kwargs": {"region_name": "eu-west-3"}},
    ],
)
def test_a_link_has_all_that_the_drivers_has(signed, options):
    driver = fsspec.filesystem(
        "s3", skip_instance_cache=True, config_kwargs={"signature_version": "s3v4"}, **options
    )
    signer = LinkSigner(driver)
    ours = [urlsplit(signer.link(f"s3://bucket/{name}")) for name in NAMES][-1]
    assert len(signed) == 1
    theirs = urlsplit(driver.sign(f"s3://bucket/{NAMES[-1]}", expiration=900))
    assert ours[:3] == theirs[:3] and parse_qs(ours.query).keys() == parse_qs(theirs.query).keys()
