"""Which format wins a folder, and the reason that each of the others is given."""

import json
import logging
from collections import Counter

import pytest

from tests.helpers import write
from tests.reading import writers
from tests.reading.container_writers import write_tar
from tests.reading.writers import SPLITS, assert_holds
from yolo_data import DataError, open_index
from yolo_data.config import DatasetSettings
from yolo_data.reading.finding import find_splits, read_context
from yolo_data.reading.formats.table import FORMATS
from yolo_data.storage.files import Storage


def test_every_format_that_loses_has_a_reason(tmp_path, caplog):
    writers.labelimg_yolo(tmp_path)
    writers.write_files(tmp_path, "{}", "{}/{}.json", writers.labelme_text)
    write_tar(tmp_path / "train-0000.tar", {})
    with caplog.at_level(logging.DEBUG, "yolo_data"):
        assert_holds(open_index(tmp_path), SPLITS["train"])
    for format in FORMATS:
        if format.name:
            assert (f"not read as {format.title}." in caplog.text) == (format.name != "yolo")
    assert "LabelMe JSON. Precedence goes to YOLO labels." in caplog.text
    assert "tar shards. The folder has loose images." in caplog.text
    assert "CVAT XML. No .xml file holds CVAT XML." in caplog.text


@pytest.mark.parametrize("writer", [writers.labelimg_voc, writers.labelme, writers.coco])
def test_captions_beside_the_images_are_no_match_for_labels(tmp_path, writer):
    writer(tmp_path)
    for image in list(tmp_path.rglob("*.jpg")):
        write(image.with_suffix(".txt"), "A photo of a cat.")
    assert_holds(open_index(tmp_path), SPLITS["train"])


def test_lvis_files_above_a_yolo_dataset_can_be_chosen(tmp_path):
    writers.lvis(tmp_path / "pets")
    writers.write_files(tmp_path / "pets", "{}2017", "{}2017/{}.txt", writers.yolo_text)
    for file in list(tmp_path.glob("pets/lvis_*.json")):
        file.rename(tmp_path / file.name)
    assert_holds(open_index(tmp_path, cfg={"dataset.format": "lvis"}), SPLITS["train"])


@pytest.mark.parametrize("writer", [writers.cvat_tasks, writers.hugging_face])
def test_a_dataset_of_background_images_beside_another_is_not_passed_over(tmp_path, writer):
    writer(tmp_path / "a")
    writers.write_files(tmp_path / "b", "{}", "{}/{}.txt", lambda item: "")
    with pytest.raises(DataError, match="several datasets"):
        open_index(tmp_path)


def test_a_list_keeps_the_classes_of_instances_where_one_split_has_a_file_of_keypoints(tmp_path):
    """That file numbers its classes by itself, so it would give val's objects the wrong names."""
    data, keys = tmp_path / "data", {"dataset.task": "pose"}
    writers.write_files(data, "{}2017")
    for split, items in SPLITS.items():
        content = writers.coco_content(items)
        for annotation in content["annotations"]:
            annotation["keypoints"] = [15, 15, 2]
        write(data / f"annotations/instances_{split}2017.json", json.dumps(content))
    content["categories"].pop()
    write(data / "annotations/person_keypoints_val2017.json", json.dumps(content))
    assert open_index(data, "val", keys).names == writers.NAMES[1:]
    images = write(tmp_path / "all.txt", "\n".join(map(str, data.rglob("*.jpg"))))
    assert_holds(open_index(images, cfg=keys), SPLITS["train"] + SPLITS["val"])


@pytest.mark.parametrize("writer", writers.ONE_OF_EACH)
def test_finding_all_splits_lists_and_opens_nothing_twice(tmp_path, writer):
    requests = Counter()

    class CountingStorage(Storage):
        def listing(self, folder):
            requests[folder] += 1
            return super().listing(folder)

        def head_of(self, path, count):
            requests[path, count] += 1
            return super().head_of(path, count)

    writer(tmp_path)
    with read_context(CountingStorage(), DatasetSettings()) as context:
        assert {"train", "val"} <= set(find_splits(context, str(tmp_path)).sources)
    assert max(requests.values(), default=0) <= 1
