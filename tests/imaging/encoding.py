"""Image files of many kinds, whole and damaged."""

import io
import re

from PIL import Image

from tests.helpers import texture

END, WH = b"\xff\xd9", (200, 152)
KINDS = {
    "baseline": ("RGB", {}),
    "optimised": ("RGB", {"optimize": True}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_blocks": 3}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
}
FORMS = {
    "progressive.jpg": lambda image: encoded(image, "JPEG", progressive=True),
    "cmyk.jpg": lambda image: encoded(image.convert("CMYK"), "JPEG"),
    "grey.jpg": lambda image: encoded(image.convert("L"), "JPEG"),
    "two.jpg": lambda image: encoded(image, "MPO", save_all=True, append_images=[image.rotate(90)]),
    "trailing.jpg": lambda image: encoded(image, "JPEG") + b"a motion photo's video" * 50,
    "no-end.jpg": lambda image: encoded(image, "JPEG")[:-2],
    "padded.jpg": lambda image: encoded(image, "JPEG")[:-2] + bytes(30) + b"\xff\xd9",
    "bad-exif.jpg": lambda image: encoded(image, "JPEG", exif=b"Exif\0\0junk"),
    "png.jpg": lambda image: encoded(image, "PNG"),
    "palette.png": lambda image: encoded(image.convert("P"), "PNG"),
    "alpha.png": lambda image: encoded(
        Image.merge("RGBA", [*image.split(), image.split()[0]]), "PNG"
    ),
    "a.BMP": lambda image: encoded(image, "BMP"),
    "a.webp": lambda image: encoded(image, "WEBP"),
    "a.tif": lambda image: encoded(image, "TIFF"),
}


def encoded(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def photograph(kind, wh=WH, **options):
    mode, kind_options = KINDS[kind]
    return encoded(Image.fromarray(texture(*wh)).convert(mode), "JPEG", **kind_options, **options)


def losses(whole):
    """Yield the file without parts of its middle, and cut at many places and closed."""
    first = whole.index(b"\xff\xda") + 20
    length = (len(whole) - first) // 3
    for start in range(first, len(whole) - length - 20, length // 4):
        yield whole[:start] + whole[start + length :]
    between_scans = [found.start() for found in re.finditer(rb"\xff[\xc4\xda]", whole)]
    for end in (*range(first, len(whole) - 20, length // 3), *between_scans):
        if end >= first:
            yield whole[:end] + END
