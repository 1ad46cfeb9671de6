"""Numba's cache only saves time, so no fault in it may stop a run."""

import ast
import errno
import os
import tempfile

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from tests.helpers import ROOT
from yolo_data.devices import jit

DAMAGES = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "one byte": lambda data: data.replace(b"ELF", b"ELK").replace(b"numba", b"numbo", 1),
}


@pytest.fixture(autouse=True)
def numba_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def is_loaded_from_cache(value=3):
    """Compile and call a function, as a new process does."""

    @jit.compiled
    def doubled(number):
        return 2 * number

    assert doubled(value) == 2 * value
    return bool(doubled.stats.cache_hits)


def fill_disk(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_replaced(tmp_path, pattern, damage):
    assert not is_loaded_from_cache()
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert not is_loaded_from_cache()
    assert is_loaded_from_cache()


def test_a_full_disk_costs_only_time(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_open_for_write", fill_disk)
        assert not is_loaded_from_cache()
    assert not is_loaded_from_cache()
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", fill_disk)
    assert not is_loaded_from_cache()


def test_code_for_other_types_is_never_loaded(tmp_path, monkeypatch):
    assert not is_loaded_from_cache(3)
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    with monkeypatch.context() as patch:  # The new index now leads to the old file.
        patch.setattr(IndexDataCacheFile, "_save_data", fill_disk)
        assert not is_loaded_from_cache(0.25)
    assert not is_loaded_from_cache(0.25)
    assert is_loaded_from_cache(0.25)


def refuse_writing(*arguments, **options):
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


@pytest.mark.parametrize(
    ("owner", "name", "failure"),
    [
        (tempfile, "TemporaryFile", refuse_writing),  # Numba tries each folder with it.
        (IndexDataCacheFile, "_open_for_write", fill_disk),
    ],
)
def test_code_that_cannot_be_kept_is_mentioned_once(monkeypatch, caplog, owner, name, failure):
    monkeypatch.setattr(jit, "_has_warned", False)
    assert not is_loaded_from_cache(1j) and not caplog.messages
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failure)
        jit.compiled(lambda: 1)
        assert not caplog.messages  # Nothing has been compiled yet.
        assert not is_loaded_from_cache() and not is_loaded_from_cache()
    (message,) = caplog.messages
    assert "every start compiles" in message and "NUMBA_CACHE_DIR" in message


def files_compiled_into(file):
    """Yield the package's files from which the compiled functions of `file` import a name."""
    statements = ast.parse(file.read_text("utf-8")).body
    used = set()
    for function in statements:
        decorators = getattr(function, "decorator_list", [])
        if any(getattr(getattr(each, "value", None), "id", "") == "jit" for each in decorators):
            nodes = [node for statement in function.body for node in ast.walk(statement)]
            used.update(node.id for node in nodes if isinstance(node, ast.Name))
    for line in statements:
        is_ours = isinstance(line, ast.ImportFrom) and line.module.startswith("yolo_data")
        if is_ours and used & {name.asname or name.name for name in line.names}:
            yield ROOT / f"{line.module.replace('.', '/')}.py"


def test_a_change_in_any_file_that_is_compiled_in_renews_the_cache():
    pairs = [
        (file, source)
        for file in (ROOT / "yolo_data").rglob("*.py")
        for source in files_compiled_into(file)
    ]
    unwatched = [pair for pair in pairs if pair[1] not in jit.source_files(pair[0].parent)]
    assert pairs and not unwatched
