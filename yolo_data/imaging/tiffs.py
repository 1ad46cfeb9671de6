"""What a TIFF holds, from its tags alone."""

from __future__ import annotations

import re
import struct
from enum import IntEnum
from typing import IO, Any, Iterator, NamedTuple

import cv2
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from yolo_data.imaging.orientation import TURNS
from yolo_data.support import limits

_KIND, _WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION = 254, 256, 257, 258, 262, 274
_COMPRESSION, _DESCRIPTION, _SAMPLES, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 259, 270, 277, 338, 339
_PLANES, _TILE_WIDTH, _TILE_BYTES, _GDAL_NODATA = 284, 322, 325, 42113
_STRIP_BYTES = 279
_OVERVIEW_OR_MASK = 0b101
_GREY, _RGB, _PALETTE = (0, 1), 2, 3  # Photometric interpretations. All others are colours too.
_OTHER_COLOURS = (_PALETTE, 5, 8, 9, 10)  # With CMYK, and three kinds of Lab.
_ALPHA = (1, 2)
_FIRST_PRIVATE_TAG = 33000  # The few private tags that describe pixels lie below it.
_UNCOMPRESSED = 1
_SIGNED, _FLOAT = 2, 3
# Those that OpenCV's libtiff is built with. For some others it gives a black picture, and no error.
_USUAL_CODECS = (*range(1, 9), 32766, 32771, 32773, 32809, 32909, 32946, 34676, 34677)
_ARRAY_SHAPE = re.compile(r'{"shape": \[(\d{1,9}), (\d{1,9}), (\d{1,9})\]')  # From tifffile.
_MOST_PAGES = 1000  # A damaged file may list its pages in a circle.
ROW_BY_PAGE = ()  # The `pages` of a bare (H, W, bands) array, as tifffile writes it.


class Layout(IntEnum):
    """What a file's bands are. The label cache and exported shards store these numbers."""

    BANDS = 0
    PICTURE = 1  # Grey or colours, with at most alpha beside them.
    PAGES = 2  # One band on each. The first is also a grey picture by itself.


class Tiff(NamedTuple):
    """What a TIFF's tags say, and which library can decode it."""

    width: int  # As the file holds it.
    height: int
    orientation: int
    band_count: int
    layout: Layout
    is_deep: bool
    is_ordinary: bool  # Whether OpenCV can reduce its first page to a picture of 8 bits.
    has_plain_values: bool  # Whether OpenCV can give its values, so that it needs no extra.
    is_indirect: bool  # Whether its values need a palette or a colour space to become grey or RGB.
    pages: tuple[int, ...]  # Those with its bands: the first, one for each, or ROW_BY_PAGE.
    has_more_pages: bool
    is_inverted: bool  # Whether its lowest value is white.
    no_data: float | None  # The value that marks missing data in a deep image.


def is_tiff(start: bytes) -> bool:
    return start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_tiff(file: IO[bytes]) -> Tiff | None:
    """Return None for numbers that are no pixels. Damage raises PARSE_ERRORS or KeyError."""
    pages = {n: tags for n, tags in _pages(file) if n == 0 or not _is_overview_or_mask(tags)}
    first = pages[0]
    width, height, samples, bits, number_format = _shape(first)
    if number_format > _FLOAT:  # Complex numbers, or no stated kind.
        return None
    photometric = first.get(_PHOTOMETRIC, _GREY[1])
    has_alpha = _tag(first, _EXTRA_SAMPLES, 0) in _ALPHA
    if photometric in (*_GREY, _PALETTE):
        is_picture = samples <= (2 if has_alpha else 1)
    else:
        is_picture = samples <= 4
    needs_conversion = photometric not in (_GREY[1], _RGB) or bits < 8
    is_stack = False
    if samples == 1 and len(pages) > 1:
        is_stack = len(set(map(_shape, pages.values()))) == 1 and not needs_conversion
    layout = Layout.PICTURE if is_picture else Layout.BANDS
    is_indirect = needs_conversion and is_picture and (bits <= 8 or photometric in _OTHER_COLOURS)
    is_deep = (bits > 8 or number_format == _SIGNED) and not is_indirect
    has_usual_codec = _tag(first, _COMPRESSION, _UNCOMPRESSED) in _USUAL_CODECS
    is_read_by_opencv = has_usual_codec and not _has_awkward_pieces(first, samples)
    has_usual_numbers = (bits <= 8 or bits == 16) and number_format != _FLOAT
    suits_opencv = is_picture and is_read_by_opencv and has_usual_numbers
    is_interleaved_rgb = photometric == _RGB and samples > 2 and _tag(first, _PLANES, 1) == 1
    is_plain = samples == 1 or (is_interleaved_rgb and number_format != _SIGNED)
    # OpenCV 4 reads their values right, but shears the last tile of each row as it makes 8 bits.
    has_deep_grey_tiles = is_deep and samples == 1 and _TILE_WIDTH in first
    is_sheared = has_deep_grey_tiles and cv2.__version__.startswith("4.")
    orientation = _tag(first, _ORIENTATION, 1)
    tiff = Tiff(
        width=width,
        height=height,
        orientation=orientation if orientation in TURNS else 1,
        band_count=len(pages) if is_stack else samples,
        layout=Layout.PAGES if is_stack else layout,
        is_deep=is_deep,
        is_ordinary=suits_opencv and number_format != _SIGNED and not is_sheared,
        has_plain_values=suits_opencv and is_plain and not is_stack,
        is_indirect=is_indirect,
        pages=tuple(pages)[: limits.BANDS + 1] if is_stack else (0,),
        has_more_pages=len(pages) > 1,
        is_inverted=is_deep and is_picture and photometric == _GREY[0],
        no_data=_no_data(first) if is_deep else None,
    )
    return _as_bare_array(tiff, str(first.get(_DESCRIPTION))) if is_stack else tiff


def _as_bare_array(stack: Tiff, description: str) -> Tiff:
    """Correct a stack of pages, if it is an (H, W, bands) array with a page for each row."""
    shape = _ARRAY_SHAPE.match(description)
    if not shape:
        return stack
    height, width, band_count = map(int, shape.groups())
    has_page_per_row = (width, band_count) == (stack.height, stack.width)
    if not has_page_per_row or band_count > limits.BANDS or height <= limits.BANDS:
        return stack
    return stack._replace(
        width=width,
        height=height,
        band_count=band_count,
        layout=Layout.BANDS,
        is_ordinary=False,
        pages=ROW_BY_PAGE,
        has_more_pages=False,
    )


def with_plain_tags(data: Any) -> Any:
    """Return a TIFF's first page without its orientation, its mark of alpha and private tags.

    libtiff, inside OpenCV, would mirror each tile by itself, multiply the colours by a band that
    is marked as alpha, and print a warning for each tag of a GeoTIFF. Raises struct.error for
    damage. The bytes are copied only if a tag must change.
    """
    order = "<" if bytes(data[:2]) == b"II" else ">"
    is_big = b"+" in bytes(data[2:4])
    word = struct.Struct(order + ("Q" if is_big else "I"))
    counter = struct.Struct(order + ("Q" if is_big else "H"))
    entry = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))  # Tag, type, count and value.
    (offset,) = word.unpack_from(data, word.size)
    (count,) = counter.unpack_from(data, offset)
    entries = [
        entry.unpack_from(data, offset + counter.size + n * entry.size) for n in range(count)
    ]
    plain = [
        (tag, kind, length, bytes(len(value)) if tag == _EXTRA_SAMPLES and length == 1 else value)
        for tag, kind, length, value in entries
        if tag != _ORIENTATION and tag < _FIRST_PRIVATE_TAG
    ]
    if plain == entries:
        return data
    no_next_page = word.pack(0)
    page = counter.pack(len(plain)) + b"".join(entry.pack(*each) for each in plain) + no_next_page
    changed = bytearray(memoryview(data))
    changed[offset : offset + len(page)] = page
    return changed


def _has_awkward_pieces(tags: Any, samples: int) -> bool:
    """Tell the strips and tiles that OpenCV gets wrong.

    It refuses those that GDAL leaves out of a sparse file, shears tiles of grey with alpha, and
    wants raw tiles to fill whole kilobytes.
    """
    byte_counts = tags.get(_TILE_BYTES) or tags.get(_STRIP_BYTES)
    if isinstance(byte_counts, tuple) and len(byte_counts) > 1 and 0 in byte_counts:
        return True
    if _TILE_WIDTH not in tags:
        return False
    is_raw = _tag(tags, _COMPRESSION, _UNCOMPRESSED) == _UNCOMPRESSED
    return samples == 2 or (is_raw and _tag(tags, _TILE_BYTES, 0) % 1024 != 0)


def _no_data(tags: Any) -> float | None:
    try:
        return float(str(tags.get(_GDAL_NODATA)).strip("\0 ").replace(",", "."))
    except ValueError:
        return None


def _pages(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    file.seek(0)
    start = file.read(16)
    is_big = b"+" in start[2:4]
    # Pillow knows a BigTIFF only by the little-endian form of its first bytes.
    order = start[:2]
    start = b"II+\0" + start[4:] if is_big else start[:8]
    offset = ImageFileDirectory_v2(start, order).next
    seen: set[Any] = set()
    while offset and offset not in seen and len(seen) < _MOST_PAGES:
        tags = ImageFileDirectory_v2(start, order)
        file.seek(offset)
        tags.load(file)
        if _WIDTH not in tags:
            return
        yield len(seen), tags
        seen.add(offset)
        offset = tags.next


def _shape(tags: Any) -> tuple[int, ...]:
    """Return a page's width, height, samples in a pixel, bits in a sample and kind of number."""
    sizes = int(tags[_WIDTH]), int(tags[_HEIGHT])
    return (*sizes, *(_tag(tags, tag, 1) for tag in (_SAMPLES, _BITS, _SAMPLE_FORMAT)))


def _is_overview_or_mask(tags: Any) -> bool:
    return bool(_tag(tags, _KIND, 0) & _OVERVIEW_OR_MASK)


def _tag(tags: Any, tag: int, default: int) -> int:
    """Return a tag's value, or its largest if it has one for each sample."""
    value = tags.get(tag, default)
    return int(max(value, default=default) if isinstance(value, tuple) else value)
