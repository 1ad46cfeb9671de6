"""UNITER's tokenised texts."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.multimodal.checks import truncates
from yolo_data.multimodal.stores.database import Database
from yolo_data.multimodal.stores.formats import msgpack_map, read_counts, read_json
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.arguments import whole_number
from yolo_data.support.imports import import_extra


class TxtTokLmdb:
    """`max_txt_len` counts neither CLS nor SEP, and -1 allows any length.

    With `overflow="truncate"`, longer texts are left out whole, and `num_dropped` counts them.
    """

    def __init__(self, db_dir: StrPath, max_txt_len: int = 60, *, overflow: str = "error") -> None:
        limit = whole_number("max_txt_len", max_txt_len, -1)
        self._database = Database(db_dir)
        folder = self._database.path
        lengths = read_counts(folder / "id2len.json")
        self.id2len: dict[str, int] = {
            text: length for text, length in lengths.items() if limit == -1 or length <= limit
        }
        self.num_dropped = len(lengths) - len(self.id2len)
        if not truncates(overflow) and self.num_dropped:
            longest = max(lengths, key=lengths.__getitem__)
            raise DataError(
                f"{self._place(longest)} has {lengths[longest]} tokens, and max_txt_len is "
                f"{limit}. Raise max_txt_len, or set overflow to 'truncate' to leave out the "
                f"{self.num_dropped} of {len(lengths)} texts that are too long."
            )
        self.txt2img: dict[str, str] = read_json(folder / "txt2img.json")
        for text, image in self.txt2img.items():
            self._check_one_image(text, image)
        meta = read_json(folder / "meta.json")
        try:
            self.cls_, self.sep, self.mask = meta["CLS"], meta["SEP"], meta["MASK"]
            self.v_range = meta["v_range"]
        except KeyError as error:
            raise DataError(f"{folder / 'meta.json'} has no key {error}.") from None

    def __getitem__(self, text_id: str) -> dict[str, Any]:
        """Return a record with `input_ids`, which lack CLS and SEP, and `img_fname`."""
        place, frame = self._place(text_id), self._database[text_id]
        try:
            record = msgpack_map(import_extra("lz4.frame", "multimodal").decompress(frame), place)
        except RuntimeError:
            raise DataError(f"{place} is not a whole LZ4 frame.") from None
        if "input_ids" not in record or "img_fname" not in record:
            raise DataError(f"{place} needs input_ids and img_fname, and has {list(record)}.")
        self._check_one_image(text_id, record["img_fname"])
        return record

    def combine_inputs(self, *inputs: Sequence[int]) -> torch.Tensor:
        """Return int64 ids: CLS, then each list followed by SEP."""
        ids = [self.cls_]
        for part in inputs:
            ids += (*part, self.sep)
        return torch.from_numpy(np.array(ids, np.int64))

    def _check_one_image(self, text_id: str, image: Any) -> None:
        if not isinstance(image, str):
            raise DataError(
                f"{self._place(text_id)} names {image!r}, not one image. "
                "Texts about pairs of images, as in NLVR2, are not supported."
            )

    def _place(self, text_id: str) -> str:
        return f"Text {text_id!r} in {self._database.path}"
