"""DOTA's format: for each image, rows of four corners in pixels, a class name and a flag."""

from __future__ import annotations

import re

from yolo_data.index.notes import Kind
from yolo_data.reading.labels.fields import class_name, fields_of, numbered_lines
from yolo_data.reading.labels.shapes import ImageShapes, Shape, polygon_shape
from yolo_data.storage.files import Storage
from yolo_data.support import limits

_HEADER = re.compile(r"\W*(imagesource|gsd|acquisition dates?):", re.I)


def read_shapes(storage: Storage, path: str, task: str) -> ImageShapes:
    shapes = []
    for number, line in numbered_lines(storage.read_text(path, limits.LABEL_FILE_BYTES), path):
        fields = fields_of(line)
        if not fields or _HEADER.match(line):
            continue
        coordinates, words = fields[:8], fields[8:]
        flag = words.pop() if len(words) > 1 and words[-1].isdecimal() else "0"
        shape = polygon_shape(class_name(" ".join(words)), coordinates, task, number)
        if not (words and shape.xywh):  # The words of a row that is not numbers are not a class.
            shape = Shape("", line, remark=Kind.NOT_A_ROW, line=number)
        elif flag.strip("0"):  # DOTA's tool for tiles writes 2 for an object that it has cut.
            shape = shape._replace(is_difficult=True)
        shapes.append(shape)
    return ImageShapes((None, None), shapes)
