"""Small XML files are parsed in a quicker way, which must give and refuse the same."""

from xml.etree.ElementTree import tostring

import pytest

from yolo_data import DataError
from yolo_data.storage import textfiles
from yolo_data.storage.files import Storage
from yolo_data.support import limits

WITH_ENTITY = '<!DOCTYPE a [<!ENTITY e "text">]><a>&e;</a>'


def nested(depth):
    return b"<a><b/>" * (depth - 1) + b"<a/>" + b"</a>" * (depth - 1)


def outcome(path):
    try:
        return tostring(Storage().read_xml(path), "unicode")
    except DataError as error:
        return str(error)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b' <a x="1"><!-- c --><b>&amp;<![CDATA[<]]></b></a>', '<a x="1"><b>&amp;&lt;</b></a>'),
        (b'<?xml version="1.0" encoding="cp1252"?><a>\x80</a>', "<a>\u20ac</a>"),
        (b'<a xmlns="urn:a"><b/></a>', "<a><b /></a>"),
        (b"<a><xml:b/></a>", "<a><b /></a>"),
        (b"<!DOCTYPE a><a/>", "<a />"),
        (nested(limits.NESTING), "<a><b /><a>"),
        (nested(limits.NESTING + 1), "nested more than"),
        (b"<a>&e;</a>", "not valid XML"),
        (b"<a><b></a>", "not valid XML"),
        (b'<?xml version="1.0" encoding="nonsense"?><a/>', "not valid XML"),
        (WITH_ENTITY.encode(), "declares XML entities"),
        (WITH_ENTITY.encode("utf-16"), "declares XML entities"),
        (WITH_ENTITY.encode("utf-16-le"), "declares XML entities"),
    ],
)
def test_a_small_file_reads_as_a_large_one_does(tmp_path, monkeypatch, content, expected):
    file = tmp_path / "a.xml"
    file.write_bytes(content)
    as_small = outcome(file)
    monkeypatch.setattr(textfiles, "_PLAIN_XML_BYTES", 0)
    assert expected in as_small and as_small == outcome(file)
