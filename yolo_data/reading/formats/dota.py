"""DOTA's format: for each image, rows of four corners in pixels, a class name and a flag."""

from __future__ import annotations

import re

from yolo_data.index.notes import Kind
from yolo_data.reading.formats.base import NUMBER, LabelFile
from yolo_data.reading.formats.file_per_image import FilePerImage
from yolo_data.reading.labels.fields import class_name, fields_of, numbered_lines
from yolo_data.reading.labels.shapes import ImageShapes, Shape, polygon_shape

_HEADER = re.compile(r"\W*(imagesource|gsd|acquisition dates?):", re.I)


class Dota(FilePerImage):
    name, title = "dota", "DOTA labels"
    suffixes = (".txt",)
    pattern = rf"\A(?:(?:{NUMBER}[\s,;]+){{8}}[^\W\d_]|imagesource:)"
    label_folders = ("labelTxt",)

    def parse(self, file: LabelFile, task: str) -> ImageShapes:
        shapes = []
        for number, line in numbered_lines(file.text(), file.path):
            fields = fields_of(line)
            if not fields or _HEADER.match(line):
                continue
            coordinates, words = fields[:8], fields[8:]
            flag = words.pop() if len(words) > 1 and words[-1].isdecimal() else "0"
            shape = polygon_shape(class_name(" ".join(words)), coordinates, task, number)
            if not (words and shape.xywh):  # Without numbers, the words name no class.
                shape = Shape("", line, remark=Kind.NOT_A_ROW, line=number)
            elif flag.strip("0"):  # DOTA's tool for tiles writes 2 for an object that it has cut.
                shape = shape._replace(is_difficult=True)
            shapes.append(shape)
        return ImageShapes((None, None), shapes)
