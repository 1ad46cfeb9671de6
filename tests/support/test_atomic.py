"""A file or a folder appears whole or not at all."""

import os

import pytest

from yolo_data.support.atomic import written_atomically


def test_a_file_is_replaced_only_when_its_draft_is_whole(tmp_path):
    file = tmp_path / ("a" * 255)  # The longest name that most drives allow.
    file.write_text("old")
    with pytest.raises(KeyboardInterrupt), written_atomically(file) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert file.read_text() == "old" and os.listdir(tmp_path) == [file.name]
    with written_atomically(file) as draft:
        draft.write_text("new")
    assert file.read_text() == "new" and os.listdir(tmp_path) == [file.name]


def test_a_folder_that_another_writer_has_filled_is_kept(tmp_path):
    folder = tmp_path / "data"
    with pytest.raises(OSError), written_atomically(folder) as draft:
        (draft / "ours").mkdir(parents=True)
        (folder / "theirs").mkdir(parents=True)
    assert os.listdir(tmp_path) == ["data"] and os.listdir(folder) == ["theirs"]
