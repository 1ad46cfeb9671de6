"""One class and one row of the table add a format, for every place that its files can lie in."""

import pytest

from tests.helpers import write
from tests.reading import writers
from tests.reading.container_writers import write_tar
from tests.reading.writers import NAMES, SPLITS, assert_holds
from yolo_data import DataError, open_index
from yolo_data.cli import main
from yolo_data.index.notes import Kind
from yolo_data.reading.formats import table
from yolo_data.reading.formats.file_per_image import FilePerImage
from yolo_data.reading.formats.file_per_split import AnnotationFile, FilePerSplit, ImageEntry
from yolo_data.reading.labels.shapes import ImageShapes, box_shape


def shapes_in(boxes, task):
    """Parse boxes such as `cat@1,2,30,40`."""
    pairs = (box.split("@") for box in boxes if box)
    shapes = [box_shape(name, corners.split(","), 0, task) for name, corners in pairs]
    return ImageShapes((None, None), shapes)


class Toy(FilePerImage):
    """A box to a line. It shares its suffix with YOLO, as KITTI and VisDrone do."""

    name, title = "toy", "toy labels"
    suffixes = (".txt",)
    pattern = r"\A[^@]+@"
    label_folders = ("boxes",)
    member_suffix = ".txt"

    def parse(self, file, task):
        return shapes_in(file.text().splitlines(), task)


class ToyTable(FilePerSplit):
    """An image to a line: its path, its split if it has one, and its boxes."""

    name, title = "toytable", "a toy table"
    suffixes = (".toys",)

    def read(self, context, path):
        rows = (line.split(";") for line in context.storage.read_text(path, 10_000).splitlines())
        return AnnotationFile(
            [
                ImageEntry(image, split, shapes_in(boxes, context.task))
                for image, split, *boxes in rows
            ]
        )


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    monkeypatch.setattr(table, "FORMATS", (Toy(), ToyTable(), *table.FORMATS))


def toy_text(item, separator="\n"):
    return separator.join(f"{NAMES[c]}@{x0},{y0},{x1},{y1}" for c, x0, y0, x1, y1 in item.boxes)


def loose_files(root):
    writers.write_files(root, "images/{}", "boxes/{}/{}.txt", toy_text)


def shards(root):
    loose_files(root.parent / "loose")
    for split in SPLITS:
        files = sorted((root.parent / "loose").glob(f"*/{split}/*"))
        write_tar(root / f"{split}-0000.tar", {file.name: file.read_bytes() for file in files})


def table_for_each_split(root):
    writers.write_files(root, "{}")
    for split, items in SPLITS.items():
        lines = (f"{item.name}.jpg;;{toy_text(item, ';')}\n" for item in items)
        write(root / split / "all.toys", "".join(lines))


def table_for_all_splits(root):
    writers.write_files(root, "images")
    items = ((split, item) for split in SPLITS for item in SPLITS[split])
    lines = (f"{item.name}.jpg;{split};{toy_text(item, ';')}\n" for split, item in items)
    write(root / "all.toys", "".join(lines))


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        (loose_files, "toy"),
        (shards, "shards"),
        (table_for_each_split, "toytable"),
        (table_for_all_splits, "toytable"),
    ],
)
def test_it_is_recognised_read_and_checked(tmp_path, capsys, writer, name):
    writer(tmp_path / "data")
    for split, items in SPLITS.items():
        for keys in ({}, {"dataset.format": name}):
            index = open_index(tmp_path / "data", split, keys)
            assert_holds(index, items)
            assert not index.notes
    assert main(["check", str(tmp_path / "data")]) == 0
    assert "big cat" in capsys.readouterr().out


@pytest.mark.parametrize("writer", [loose_files, table_for_each_split])
def test_a_list_of_images_finds_its_labels(tmp_path, writer):
    writer(tmp_path / "data")
    paths = open_index(tmp_path / "data", "val").paths()
    assert_holds(open_index(write(tmp_path / "mine.txt", "\n".join(paths))), SPLITS["val"])


def test_messages_and_notes_name_it(tmp_path):
    loose_files(tmp_path)
    with pytest.raises(DataError, match=r"dataset.format must be one of .*toy, toytable.*'tyo'"):
        open_index(tmp_path, cfg={"dataset.format": "tyo"})
    with pytest.raises(DataError, match=r"holds toy labels .* No \.toys file holds a toy table"):
        open_index(tmp_path, cfg={"dataset.format": "toytable"})
    write(tmp_path / "old.toys", "")
    with pytest.raises(DataError, match=r"toy labels .* and a toy table .*\(toy or toytable\)"):
        open_index(tmp_path)
    (note,) = open_index(tmp_path, cfg={"dataset.format": "toy"}).notes
    assert (note.kind, note.detail) == (Kind.UNUSED_LABELS, "a toy table")
