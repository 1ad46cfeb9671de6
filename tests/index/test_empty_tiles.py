"""`tile_empty_share` keeps the same tiles wherever the images lie."""

import numpy as np
import pytest

from tests.helpers import config, texture, write
from tests.reading.container_writers import write_parquet, write_shards
from yolo_data import DataError, Loader, open_index
from yolo_data.export import export

KEYS = {"dataset.tile_size": 32, "dataset.tile_empty_share": 0.6}


def write_sparse(folder, suffix=".png", border=0):
    for number in range(8):
        image = texture(128, 128, number)
        image[:border], image[128 - border :] = 0, 0
        write(folder / f"images/{number}{suffix}", image)
        write(folder / f"labels/{number}.txt", "0 0.0625 0.0625 0.0625 0.0625")
    return folder


def windows(data):
    index = open_index(data, cfg=KEYS)
    return [index.window(tile) for tile in range(len(index))]


@pytest.mark.parametrize("form", ["packed", "shards", "parquet", "coco"])
def test_a_copy_in_any_form_keeps_the_tiles_of_the_folder(tmp_path, form):
    data, out = write_sparse(tmp_path / "data"), tmp_path / "out"
    if form in ("shards", "parquet"):
        (write_shards if form == "shards" else write_parquet)(open_index(data), out, 3)
    else:
        export({"train": open_index(data)}, out, "shards" if form == "packed" else form)
    assert windows(out) == windows(data) and len(windows(data)) == 8 + 12


def test_files_that_begin_alike_do_not_all_keep_the_same_corner(tmp_path):
    index = open_index(write_sparse(tmp_path, ".bmp", border=20), cfg=KEYS)
    assert len(np.unique(index.content_keys)) == 1
    assert len({index.window(tile).rectangle for tile in range(len(index))}) > 6


@pytest.mark.parametrize("share", [0, 0.6, 0.99])
def test_a_state_is_refused_only_if_the_rule_changes_its_tiles(tmp_path, share):
    data, keys = write_sparse(tmp_path), {**KEYS, "dataset.tile_empty_share": share}
    with Loader(
        data, config(32, {**keys, "dataset.empty_tiles_by_path": True}), device="cpu"
    ) as loader:
        state = loader.state_dict()
    assert "empty_tiles_by_path" not in state["run"]
    with Loader(data, config(32, keys), device="cpu") as loader:
        if share == 0.6:
            with pytest.raises(DataError, match=r"set dataset\.empty_tiles_by_path to true"):
                loader.load_state_dict(state)
        else:
            loader.load_state_dict(state)


def test_a_key_for_tiles_is_refused_unless_their_size_is_set(tmp_path):
    data, keys = write_sparse(tmp_path), {"dataset.tile_empty_share": 0.5}
    with pytest.raises(DataError, match=r"Set dataset\.tile_size too"):
        open_index(data, cfg=keys)
    assert len(open_index(data, cfg={**keys, "dataset.tile_size": 0})) == 8
