"""UNITER's stores: region features in LMDB or `.npz` files, and tokenised texts in LMDB."""

from __future__ import annotations

from abc import ABC, abstractmethod
from operator import itemgetter
from pathlib import Path
from typing import Any, Collection, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.multimodal.arguments import (
    MissingKeyError,
    overflow_error,
    probability,
    should_truncate,
)
from yolo_data.multimodal.stores import formats
from yolo_data.multimodal.stores.database import Database
from yolo_data.multimodal.tensors import tensor_from
from yolo_data.storage.drive import refuse_special_file
from yolo_data.storage.paths import StrPath
from yolo_data.storage.textfiles import parse_json
from yolo_data.support.arguments import whole_number
from yolo_data.support.imports import import_extra
from yolo_data.support.parallel import map_with_progress

_FIXED_COUNT = -1  # The `conf_th` that gives every image `num_bb` regions.
_ONE_THREAD = 32_000  # Values. torch converts fewer than 32,768 on a single thread.
_MATRICES = ("features", "norm_bb", "soft_labels")


class _RegionFeatures(ABC):
    name2nbb: dict[str, int]  # Each image's number of regions. It may store fewer.
    _folder: Path  # Of the database, or of the `.npz` files.

    def __init__(
        self, conf_th: float, max_bb: int, min_bb: int, num_bb: int, overflow: str
    ) -> None:
        self.num_dropped = 0  # The regions that `max_bb` cut, from all images together.
        self._truncates = should_truncate(overflow)
        self._conf_th = conf_th if conf_th == _FIXED_COUNT else probability("conf_th", conf_th)
        self._max_bb = whole_number("max_bb", max_bb, 1)
        self._min_bb = whole_number("min_bb", min_bb, 0)
        self._num_bb = whole_number("num_bb", num_bb, 1)
        self._widths: dict[str, tuple[int, str]] = {"norm_bb": (6, "the format")}

    @abstractmethod
    def _stored(self, name: str, wanted: Collection[str] | None) -> dict[str, np.ndarray]:
        """Decode an image's `wanted` arrays, or all of them."""

    def _location(self, name: str) -> str:
        return f"{name!r} in {self._folder}"

    def __getitem__(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (n, D) features and (n, 6) x1, y1, x2, y2, width, height, as float32."""
        arrays = self._regions(name, ("features", "norm_bb"))
        return _float32(arrays["features"]), _float32(arrays["norm_bb"])

    def get_dump(self, name: str) -> dict[str, np.ndarray]:
        """Return every array of an image, with float16 widened to float32."""
        return {key: _widened(array) for key, array in self._regions(name, None).items()}

    def _counts(self, names: Sequence[str]) -> dict[str, int]:
        if self._conf_th == _FIXED_COUNT:
            return dict.fromkeys(names, self._num_bb)
        counts = dict(zip(names, map_with_progress(self._count, names, "Counting", holds_gil=True)))
        self.num_dropped = sum(max(count - self._max_bb, 0) for count in counts.values())
        if self.num_dropped and not self._truncates:
            name, count = max(counts.items(), key=itemgetter(1))
            raise overflow_error(self._location(name), count, "regions", "max_bb", self._max_bb)
        return {name: min(count, self._max_bb) for name, count in counts.items()}

    def _count(self, name: str) -> int:
        conf = self._stored(name, ("conf",)).get("conf")
        if conf is None:
            raise DataError(f"{self._location(name)} has no 'conf'. Set conf_th=-1 to do without.")
        confident = int((conf > self._conf_th).sum())
        return min(max(confident, min(self._min_bb, self._max_bb)), len(conf))

    def _regions(self, name: str, wanted: Collection[str] | None) -> dict[str, np.ndarray]:
        if name not in self.name2nbb:
            raise MissingKeyError(f"There are no features for {self._location(name)}.")
        arrays = self._stored(name, wanted)
        for key in ("features", "norm_bb"):
            if key not in arrays:
                raise DataError(f"{self._location(name)} has no {key!r}.")
        arrays = {key: array[: self.name2nbb[name]] for key, array in arrays.items()}
        for key in _MATRICES:
            if key in arrays:
                self._check_shape(name, key, arrays[key], len(arrays["features"]))
        return arrays

    def _check_shape(self, name: str, key: str, array: np.ndarray, rows: int) -> None:
        if array.ndim != 2 or len(array) != rows or array.dtype.kind not in "fiu":
            raise DataError(
                f"{self._location(name)}: {key} is {array.dtype} of shape {array.shape}. "
                f"It should have a row of numbers for each of {rows} regions."
            )
        if key not in self._widths:
            first = next(iter(self.name2nbb))  # The same in every worker, unlike the first read.
            self._widths[key] = self._stored(first, (key,)).get(key, array).shape[-1], first
        width, source = self._widths[key]
        if array.shape[1] != width:
            raise DataError(
                f"{self._location(name)}: {key} has width {array.shape[1]}, "
                f"and {source} has {width}."
            )


class DetectFeatLmdb(_RegionFeatures):
    """A folder of UNITER's feature databases. The arguments choose one by its name.

    An image has as many regions as it has confidences above `conf_th`, and at least `min_bb`.
    With `conf_th=-1` it has `num_bb`. They are the first of its rows. An image with more than
    `max_bb` needs `overflow="truncate"`, unless the folder's own file of counts has cut it already.
    """

    def __init__(
        self,
        img_dir: StrPath,
        conf_th: float = 0.2,
        max_bb: int = 100,
        min_bb: int = 10,
        num_bb: int = 36,
        compress: bool = True,
        *,
        overflow: str = "error",
    ) -> None:
        super().__init__(conf_th, max_bb, min_bb, num_bb, overflow)
        folder, setting = Path(img_dir).expanduser(), f"th{conf_th}_max{max_bb}_min{min_bb}"
        counts = folder / f"nbb_{setting}.json"
        has_counts = conf_th != _FIXED_COUNT and counts.is_file()
        if conf_th == _FIXED_COUNT:
            name = f"feat_numbb{num_bb}"
        elif has_counts:
            name = f"feat_{setting}"
        else:
            name = "all"
        path = folder / (f"{name}_compressed" if compress else name)
        if not path.exists():
            found = sorted(file.parent.name for file in folder.glob("*/data.mdb"))
            raise DataError(
                f"{path} does not exist. {folder} holds the databases {found}: "
                "choose one with conf_th, max_bb, min_bb, num_bb and compress."
            )
        self._database = Database(path)
        self._folder = self._database.path
        self._decode = formats.npz_arrays if compress else formats.msgpack_arrays
        self.name2nbb = formats.read_counts(counts) if has_counts else self._counts(self._keys())

    def _keys(self) -> list[str]:
        text = self._database["__keys__"].decode(errors="replace")
        return list(parse_json(text, self._location("__keys__"), dict))

    def _stored(self, name: str, wanted: Collection[str] | None) -> dict[str, np.ndarray]:
        return self._decode(self._database[name], wanted, self._location(name))


class DetectFeatNpz(_RegionFeatures):
    """As `DetectFeatLmdb`, over a folder with an `.npz` file for each image, in name order."""

    def __init__(
        self,
        img_dir: StrPath,
        conf_th: float = 0.2,
        max_bb: int = 100,
        min_bb: int = 10,
        num_bb: int = 36,
        *,
        overflow: str = "error",
    ) -> None:
        super().__init__(conf_th, max_bb, min_bb, num_bb, overflow)
        self._folder = Path(img_dir).expanduser().absolute()
        names = sorted(file.name for file in self._folder.glob("[!.]*.npz"))
        if not names:
            raise DataError(f"There are no .npz files in {self._folder}.")
        self.name2nbb = self._counts(names)

    def _stored(self, name: str, wanted: Collection[str] | None) -> dict[str, np.ndarray]:
        refuse_special_file(str(self._folder / name))
        try:
            with open(self._folder / name, "rb") as file:
                return formats.npz_arrays(file, wanted, self._location(name))
        except OSError as error:
            kind = MissingKeyError if isinstance(error, FileNotFoundError) else DataError
            raise kind(f"Cannot read {self._location(name)}: {error.strerror}.") from None


def _float32(array: np.ndarray) -> torch.Tensor:
    """Convert in torch, which has the vector instruction for float16, but on this thread alone.

    torch shares larger pieces among its threads, and then waits for milliseconds if a core is busy.
    """
    source = tensor_from(array)
    if source.dtype == torch.float32:
        return source
    floats = torch.empty_like(source, dtype=torch.float32)
    for piece, values in zip(*(each.view(-1).split(_ONE_THREAD) for each in (floats, source))):
        piece.copy_(values)
    return floats


def _widened(array: np.ndarray) -> np.ndarray:
    if array.dtype.type is np.float16:
        return _float32(array).numpy()
    return array.copy()


class TxtTokLmdb:
    """`max_txt_len` counts neither CLS nor SEP, and -1 allows any length.

    With `overflow="truncate"`, longer texts are left out whole, and `num_dropped` counts them.
    """

    def __init__(self, db_dir: StrPath, max_txt_len: int = 60, *, overflow: str = "error") -> None:
        limit = whole_number("max_txt_len", max_txt_len, -1)
        self._database = Database(db_dir)
        folder = self._database.path
        lengths = formats.read_counts(folder / "id2len.json")
        self.id2len: dict[str, int] = {
            text: length for text, length in lengths.items() if limit == -1 or length <= limit
        }
        self.num_dropped = len(lengths) - len(self.id2len)
        if not should_truncate(overflow) and self.num_dropped:
            longest = max(lengths, key=lengths.__getitem__)
            raise DataError(
                f"{self._location(longest)} has {lengths[longest]} tokens, and max_txt_len is "
                f"{limit}. Raise max_txt_len, or set overflow to 'truncate' to leave out the "
                f"{self.num_dropped} of {len(lengths)} texts that are too long."
            )
        self.txt2img: dict[str, str] = formats.read_json(folder / "txt2img.json")
        for text, image in self.txt2img.items():
            self._check_one_image(text, image)
        meta = formats.read_json(folder / "meta.json")
        try:
            self.cls_, self.sep, self.mask = meta["CLS"], meta["SEP"], meta["MASK"]
            self.v_range = meta["v_range"]
        except KeyError as error:
            raise DataError(f"{folder / 'meta.json'} has no key {error}.") from None

    def __getitem__(self, text_id: str) -> dict[str, Any]:
        """Return a record with `input_ids`, which lack CLS and SEP, and `img_fname`."""
        location, frame = self._location(text_id), self._database[text_id]
        try:
            content = import_extra("lz4.frame", "multimodal").decompress(frame)
        except RuntimeError:
            raise DataError(f"{location} is not a whole LZ4 frame.") from None
        record = formats.msgpack_map(content, location)
        if "input_ids" not in record or "img_fname" not in record:
            raise DataError(f"{location} needs input_ids and img_fname, and has {list(record)}.")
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
                f"{self._location(text_id)} names {image!r}, not one image. "
                "Texts about pairs of images, as in NLVR2, are not supported."
            )

    def _location(self, text_id: str) -> str:
        return f"Text {text_id!r} in {self._database.path}"
