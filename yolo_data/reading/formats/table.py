"""The table of formats. Recognition, messages and the choices of `dataset.format` follow it."""

from __future__ import annotations

from yolo_data.config.keys import AUTO, Range
from yolo_data.reading.formats.base import NUMBER, Format, Unreadable
from yolo_data.reading.formats.coco.document import PANOPTIC
from yolo_data.reading.formats.coco.format import Coco, Lvis
from yolo_data.reading.formats.cvat import Cvat
from yolo_data.reading.formats.dota import Dota
from yolo_data.reading.formats.hugging_face import HuggingFace
from yolo_data.reading.formats.labelme import LabelMe
from yolo_data.reading.formats.packs import Pack
from yolo_data.reading.formats.parquet import ParquetFiles
from yolo_data.reading.formats.tar_shards import TarShards
from yolo_data.reading.formats.voc import Voc
from yolo_data.reading.formats.yolo import Yolo
from yolo_data.support.arguments import one_of

_VISDRONE_ROW = r"\A(?:-?\d+,){7}(?:-?\d+,-?\d+,)?-?\d+,?\Z"
_KITTI_ROW = rf"\A[A-Za-z]\S*(?:\s+{NUMBER}){{14,15}}\Z"
_BOX_WORD = r"(?i:bbox|bndbox|box2d|bounding_?box|rectangle|polygon|regions|x_?min)"
_BOX_TABLE = (
    rf"\A[^\n]*\n?[^\n]*{_BOX_WORD}"
    r"|\A[^\n]*\b(?i:x1\W+y1|x\W+y\W+w|left\W+top)"
    r"|\A[^\n,]+\.[A-Za-z]+(?:,\d+){4},[^\n,]+(?:\n|\Z)"  # RetinaNet's has no header.
)

DEFAULT_FORMAT = Yolo()  # That of manifests, and of images without labels.

# A file has the first format that recognises it, so a narrow pattern stands above a wide one.
FORMATS: tuple[Format, ...] = (
    Pack(),
    TarShards(),
    ParquetFiles(),
    PANOPTIC,
    Lvis(),
    Coco(),
    LabelMe(),
    HuggingFace(),
    Cvat(),
    Voc(),
    Unreadable("VisDrone or MOT labels", ".txt", pattern=_VISDRONE_ROW),
    Unreadable("KITTI labels", ".txt", pattern=_KITTI_ROW),
    Dota(),
    DEFAULT_FORMAT,
    Unreadable("TFRecord", ".tfrecord", ".record"),
    Unreadable("a table of boxes, as in Open Images", ".csv", pattern=_BOX_TABLE),
    Unreadable("JSON of an unknown format", ".json", pattern=_BOX_WORD),
    Unreadable("JSON lines of an unknown format", ".jsonl", pattern=_BOX_WORD),
    Unreadable("XML of an unknown format", ".xml", pattern=_BOX_WORD),
)


def format_choices() -> Range:
    """Return the values that `dataset.format` may have."""
    return one_of(AUTO, *sorted({format.name for format in FORMATS if format.is_readable}))
