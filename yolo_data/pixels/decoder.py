"""Decoding a file on the host, into the form in which images are stored."""

from __future__ import annotations

import math
import threading
from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError
from yolo_data.imaging.decoding import UndecodableError, decode_image, header_in, tiff_in
from yolo_data.imaging.jpegs import Encoded, is_jpeg, reduced_wh, reduction_for
from yolo_data.imaging.orientation import turned_upright, turned_wh, write_upright
from yolo_data.imaging.tiffs import Layout, Tiff
from yolo_data.imaging.value_samples import is_missing, sample_of, whole_range
from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.layout.letterbox import FILL, OutputSize, fitted_wh
from yolo_data.layout.levels import EACH_IMAGE, LUMA, USUAL_LEVELS, Levels, ValueRange
from yolo_data.reading.bands import bands_fit, describe_band_mismatch
from yolo_data.storage.files import Storage
from yolo_data.storage.retries import DEFAULT_SECONDS, Retrier

PIXELS_VERSION = 2  # Raise it when a file decodes to other pixels, so that caches are rebuilt.
_VALUES_VERSION = 2  # The same for TIFFs and for ranges alone, so that other caches stay.
_OVERSAMPLING = 1.5  # Reduce no closer to the final size than this, or two filters add their blur.
_MOST_SCRATCH_BYTES = 2**24
_VALUES_AT_A_TIME = 2**17  # So that the intermediate floats stay in the processor's cache.
_LUMA = np.array(LUMA, np.float32)
_thread_local = threading.local()


class DecodedForm(NamedTuple):
    """How images are stored: upright, (H, W, C) with channels reversed, and shrunk to fit."""

    size: OutputSize
    channels: int
    levels: Levels = USUAL_LEVELS
    fit: str = "letterbox"
    detail: float = 1.0  # How far the recipe may enlarge a fitted image without a loss.
    is_turned: bool = False  # Whether it may be fitted to the output on its side.
    is_for_show: bool = False  # Take the first three of any number of bands.

    @classmethod
    def of(cls, settings: Settings, is_training: bool) -> DecodedForm:
        model, dataset = settings.model, settings.dataset
        plain = cls(model.size, model.input_channels, settings.levels, dataset.fit)
        if not dataset.split(is_training).data_aug:
            return plain
        return plain._replace(detail=dataset.train.detail, is_turned=dataset.train.rot90 > 0)

    @classmethod
    def for_show(cls, size: OutputSize, value_range: ValueRange) -> DecodedForm:
        return cls(size, 3, Levels.of(value_range, FILL, 3, as_floats=False), is_for_show=True)

    @property
    def is_for_pictures(self) -> bool:
        """Whether an ordinary decoder's 8-bit grey or BGR is just what is wanted of 8-bit files."""
        return self.channels in (1, 3) and not (self.levels.is_deep or self.levels.changes_8_bits)

    def stored_wh(self, image_wh: np.ndarray) -> np.ndarray:
        """Return the (N, 2) stored sizes. No image grows, since the warp enlarges at no cost."""
        needed = fitted_wh(image_wh, self.size, self.fit)
        if self.is_turned:
            needed = np.maximum(needed, fitted_wh(image_wh, (self.size[1], self.size[0]), self.fit))
        if self.detail > 1:
            needed = np.ceil(needed * self.detail).astype(np.int64)
        return np.asarray(np.minimum(image_wh, needed))


class ValueMap(NamedTuple):
    """Which of a file's values become black and white. All its tiles share the map."""

    black: float
    white: float
    no_data: float | None  # It becomes black, as NaN does.

    @classmethod
    def of(cls, raw: np.ndarray, tiff: Tiff | None, levels: Levels, channels: int) -> ValueMap:
        """`raw` is the whole (H, W, bands) image, and `tiff` describes its file if that is one."""
        no_data = tiff.no_data if tiff else None
        low, high = whole_range(raw.dtype)
        if levels.value_range == EACH_IMAGE:
            sample = sample_of(_bands_in_use(raw, channels), no_data)
            if sample and sample.low < sample.high:
                low, high = sample.low, sample.high
        elif levels.ends and (raw.dtype != np.uint8 or levels.changes_8_bits):
            low, high = levels.ends
        if tiff and tiff.is_inverted:
            return cls(high, low, no_data)
        return cls(low, high, no_data)


class FullSize(NamedTuple):
    """An upright image or tile at its full resolution."""

    pixels: np.ndarray  # (H, W, C), with any strides
    value_map: ValueMap | None = None  # While it still has its file's values and order of bands.


class HostDecoder:
    """Decodes the images of an index on the CPU. Any thread may use it."""

    name = "simplejpeg and OpenCV"  # The second takes all that is not a clean JPEG.

    def __init__(self, index: Index, form: DecodedForm, seconds: float = DEFAULT_SECONDS) -> None:
        """`read` retries a failing storage for so many `seconds`."""
        self.index, self.decoded_form = index, form
        self.size, self.channels, self._dtype = form.size, form.channels, form.levels.dtype
        self._images = ImageBytes(index, Storage(Retrier(seconds)))
        self.stored_wh = form.stored_wh(index.image_wh)  # (N, 2)
        self.stored_bytes = self.stored_wh.prod(axis=1) * self.channels * self._dtype.itemsize
        self.is_cut = index.tiling.is_cut if index.tiling else np.zeros(len(index), bool)
        is_shrunk = (self.stored_wh < index.image_wh).any(axis=1)
        is_changed = is_shrunk | self.is_cut | (index.orientations != 1)
        self._is_stored_as_in_file = ~is_changed & form.is_for_pictures
        if is_shrunk.any():  # Compile now, and not later on a thread.
            for side in (1, 2):  # An exact halving has a separate loop.
                source = np.zeros((side, side, 1), self._dtype)
                _shrink(source, float(side), float(side), np.empty((1, 1, 1), self._dtype))

    @classmethod
    def for_mode(cls, index: Index, settings: Settings, is_training: bool) -> HostDecoder:
        return cls(index, DecodedForm.of(settings, is_training), settings.dataset.storage_timeout)

    @property
    def variant(self) -> tuple[object, ...]:
        """What else but size and channels decides the pixels, for the names of caches."""
        form, tiling = self.decoded_form, self.index.tiling
        form = form._replace(levels=form.levels._replace(fill=FILL))  # Only renderers use it.
        unusual = tuple(form) if form != DecodedForm(self.size, self.channels) else ()
        if form.levels.value_range or has_ending(self.index, (b".tif", b"tiff")).any():
            unusual = (*unusual, _VALUES_VERSION)
        return (*unusual, tiling.fingerprint) if tiling else unusual

    def decode(self, image_id: int, data: Encoded, out: np.ndarray) -> None:
        """Fill flat uint8 `out` with the image as it is stored, or raise UndecodableError."""
        if self._is_stored_as_in_file[image_id] and is_jpeg(data):  # The usual case, kept short.
            image = decode_image(data, self.channels, self.stored_wh[image_id].tolist(), out=out)
            if not np.may_share_memory(image, out):  # It had a flaw.
                out[:] = image.ravel()
        elif self.is_cut[image_id] or self._needs_values(data):
            whole = self.decode_full_size(image_id, data)
            self.write_stored(image_id, self.tile_of(whole, image_id), out)
        else:
            self._decode_picture(image_id, data, out)

    def decode_full_size(self, image_id: int, data: Encoded) -> FullSize:
        """Decode all of the file that an image or a tile lies in, or raise UndecodableError."""
        orientation, file_wh = self._as_in_file(image_id)
        if self._needs_values(data):
            raw = turned_upright(self._decode_values(image_id, data, file_wh), orientation)
            levels = self.decoded_form.levels
            return FullSize(raw, ValueMap.of(raw, tiff_in(data), levels, self.channels))
        pixels = decode_image(data, self.channels, file_wh)
        if orientation == 1:
            return FullSize(pixels)
        upright = np.empty(turned_upright(pixels, orientation).shape, np.uint8)
        write_upright(pixels, orientation, upright)
        return FullSize(upright)

    def tile_of(self, whole: FullSize, image_id: int) -> FullSize:
        x0, y0, x1, y1 = self.index.window(image_id).rectangle
        return whole._replace(pixels=whole.pixels[y0:y1, x0:x1])

    def write_stored(self, image_id: int, image: FullSize, out: np.ndarray) -> None:
        """Fill flat uint8 `out` with a full-size image or tile, as it is stored."""
        width, height = self.stored_wh[image_id].tolist()
        stored = out.view(self._dtype).reshape(height, width, self.channels)
        shape = (*image.pixels.shape[:2], self.channels)
        full = stored if shape == stored.shape else np.empty(shape, self._dtype)
        if image.value_map:
            _write_levels(image.pixels, image.value_map, self.decoded_form.levels.top, full)
        else:
            full[...] = image.pixels
        if full is not stored:
            _shrink(full, float(shape[1]), float(shape[0]), stored)

    def whole_rgb(self, image_id: int) -> np.ndarray:
        """Return an upright image or tile to look at, as (H, W, 3) at its full size."""
        single_image = self.index.select(images=[image_id])
        size = OutputSize(*single_image.image_wh[0].tolist())
        viewer = HostDecoder(
            single_image, DecodedForm.for_show(size, self.decoded_form.levels.value_range)
        )
        return viewer.decoded_bgr(0, self.read(image_id))[..., ::-1]

    def decoded_bgr(self, image_id: int, data: Encoded) -> np.ndarray:
        """Return a new (H, W, 3) array. The decoder must hold three channels of 8 bits."""
        width, height = self.stored_wh[image_id].tolist()
        pixels = np.empty((height, width, 3), np.uint8)
        self.decode(image_id, data, pixels.reshape(-1))
        return pixels

    def read(self, image_id: int) -> bytes:
        try:
            return self._images.read(image_id)
        except OSError as error:
            raise UndecodableError(error.strerror) from None

    def _decode_picture(self, image_id: int, data: Encoded, out: np.ndarray) -> None:
        """Decode a whole picture, and shrink it before it is turned upright."""
        orientation, file_wh = self._as_in_file(image_id)
        stored_width, stored_height = self.stored_wh[image_id].tolist()
        stored = out.reshape(stored_height, stored_width, self.channels)
        width, height = turned_wh((stored_width, stored_height), orientation)
        if file_wh == (width, height):
            image = decode_image(data, self.channels, file_wh, out=_scratch(len(out)))
            write_upright(image, orientation, stored)
            return
        file_width, file_height = file_wh
        scale = min(file_width / width, file_height / height)
        reduction = reduction_for(data, scale / _OVERSAMPLING)
        scratch = _scratch(math.prod(reduced_wh(file_wh, reduction)) * self.channels)
        source = decode_image(data, self.channels, file_wh, reduction, scratch)
        image = stored if orientation == 1 else np.empty((height, width, self.channels), np.uint8)
        _shrink(source, file_width / reduction, file_height / reduction, image)
        if orientation != 1:
            write_upright(image, orientation, stored)

    def _as_in_file(self, image_id: int) -> tuple[int, tuple[int, int]]:
        """Return the orientation that is still to apply, and the size before that."""
        orientation, tiling = self.index.orientations.item(image_id), self.index.tiling
        if tiling:
            upright_wh = tiling.whole.image_wh[tiling.parents[image_id]]
        else:
            upright_wh = self.index.image_wh[image_id]
        return orientation, turned_wh(upright_wh.tolist(), orientation)

    def _needs_values(self, data: Encoded) -> bool:
        """Say whether a picture of 8 bits would lose something that the stored image needs."""
        if not self.decoded_form.is_for_pictures:
            return True
        has_range = bool(self.decoded_form.levels.value_range)
        if tiff := tiff_in(data):
            is_stack = self.channels > 1 and len(tiff.pages) == self.channels
            needs_map = bool(tiff.no_data) or (has_range and tiff.is_deep)  # 0 is black anyway.
            return needs_map or is_stack or not tiff.is_ordinary
        header = header_in(data) if has_range and not is_jpeg(data) else None
        return bool(header and header.is_deep)

    def _decode_values(self, image_id: int, data: Encoded, file_wh: tuple[int, int]) -> np.ndarray:
        count, layout, _ = self.index.bands[image_id].tolist()
        if not count and (header := header_in(data)):  # A record that has never been read.
            count, layout = header.band_count, header.layout
        if count and not (self.decoded_form.is_for_show or bands_fit(count, layout, self.channels)):
            path = self.index.path(image_id)
            raise DataError(f"{path} does not fit: {describe_band_mismatch(count, self.channels)}.")
        if is_jpeg(data):  # Even a grey one gives three bands.
            pixels = decode_image(data, 3, file_wh)[..., ::-1]
        else:
            pixels = decode_image(data, None, file_wh)
        is_first_page = layout == Layout.PAGES and count != self.channels
        return pixels[..., :1] if is_first_page and not self.decoded_form.is_for_show else pixels


def has_ending(index: Index, endings: Sequence[bytes]) -> np.ndarray:
    """Return an (N,) mask of the paths whose last four bytes, in lower case, are in `endings`."""
    positions = (index.path_offsets[1:, None] - [4, 3, 2, 1]).clip(min=0)
    lower_case = index.path_bytes[positions] | 0x20
    return np.isin(lower_case.view("S4").ravel(), endings)


def _scratch(byte_count: int) -> np.ndarray | None:
    """Return this thread's memory for an unfinished image, since new pages cost a fault each."""
    if byte_count > _MOST_SCRATCH_BYTES:
        return None
    if len(getattr(_thread_local, "scratch", ())) < byte_count:
        _thread_local.scratch = np.empty(byte_count, np.uint8)
    return np.asarray(_thread_local.scratch[:byte_count])


def _shrink(source: np.ndarray, extent_x: float, extent_y: float, out: np.ndarray) -> None:
    from yolo_data.pixels.shrink import shrink  # No other part of decoding needs Numba.

    shrink(source, extent_x, extent_y, out)


def _write_levels(raw: np.ndarray, value_map: ValueMap, top: int, out: np.ndarray) -> None:
    """Map (H, W, bands) values into (H, W, C) `out`, from 0 to `top`, in reverse order."""
    black, white, no_data = value_map
    precision = np.result_type(raw.dtype, np.float32).type
    step = max(_VALUES_AT_A_TIME // raw[0].size, 1)
    for start in range(0, len(raw), step):
        rows = raw[start : start + step]
        if no_data is not None:
            rows = np.where(is_missing(rows, no_data), precision(np.nan), rows)
        with np.errstate(over="ignore", invalid="ignore"):  # Marks of no data are huge.
            values = _in_channels(rows, out.shape[2]).astype(precision, order="C")
            values -= precision(black)
            values *= precision(top / (white - black))
        values += 0.5
        np.fmin(np.fmax(values, 0, out=values), top, out=values)  # fmax turns a NaN into 0.
        out[start : start + step] = values


def _bands_in_use(raw: np.ndarray, channels: int) -> np.ndarray:
    if raw.shape[2] == channels:
        return raw
    if channels == 2:  # OpenCV gives grey with alpha as four.
        return raw[..., ::3]
    return raw[..., :1] if raw.shape[2] < 3 else raw[..., :3]


def _in_channels(raw: np.ndarray, channels: int) -> np.ndarray:
    bands = _bands_in_use(raw, channels)
    if bands.shape[2] > channels:
        return np.asarray((bands * _LUMA).sum(axis=2, keepdims=True))
    return bands[..., ::-1]
