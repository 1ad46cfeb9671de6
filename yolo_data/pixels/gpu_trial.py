"""Decoding a JPEG of each usual kind, on the GPU and on the CPU."""

from __future__ import annotations

import io
from typing import NamedTuple, Sequence

import numpy as np
from PIL import ExifTags, Image

from yolo_data.devices.backends import Backend
from yolo_data.devices.trials import Agreement, Tolerance, waves
from yolo_data.imaging.jpegs import JPEG_END
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.pixels.nvidia_codec import NvidiaCodec, Staging
from yolo_data.reading.from_records.indexing import from_records


class _Kind(NamedTuple):
    """How a test picture is encoded."""

    wh: tuple[int, int]  # As in the file. A JPEG engine may leave tiny pictures to the host.
    subsampling: str = "4:2:0"
    mode: str = "RGB"
    is_progressive: bool = False  # No JPEG engine takes those, so they try the hybrid decoder.
    orientation: int = 1


_SIZE = OutputSize(80, 80)  # Larger pictures are shrunk to fit.
_KINDS = {
    "a 4:4:4 JPEG": _Kind((80, 64), "4:4:4"),
    "a 4:2:2 JPEG of odd size": _Kind((67, 75), "4:2:2"),
    "a 4:2:0 JPEG of odd size": _Kind((79, 65)),
    "a grey JPEG": _Kind((71, 66), "4:4:4", mode="L"),
    "a progressive JPEG": _Kind((69, 77), is_progressive=True),
    "a turned JPEG": _Kind((77, 67), orientation=6),
    "a shrunk JPEG": _Kind((123, 91)),
    "a shrunk and turned JPEG": _Kind((160, 106), orientation=8),
}
# Decoders round differently, and some repeat subsampled colours where others interpolate them. So
# the fine detail is all in the brightness, and the colours change slowly. Each is in pixels.
_DETAIL_WAVELENGTH, _COLOUR_WAVELENGTH = 7, 60
_TOLERANCE = Tolerance(levels=8, share_required=0.995)


def decoder_trial(
    codecs: Sequence[NvidiaCodec], backend: Backend, channels: int
) -> list[Agreement]:
    """Compare each kind of JPEG, and give the result of the codec that does worst on it.

    A kind that the library refuses is left out, since a loader decodes such files on the host.
    """
    files = [_jpeg(kind, seed) for seed, kind in enumerate(_KINDS.values())]
    records = [{"image": file, "boxes": [[0, 0, 9, 9]], "classes": [0]} for file in files]
    host = HostDecoder(from_records(records, ["any"], verbose=False), DecodedForm(_SIZE, channels))
    by_codec = [_decoded(GpuDecoder(host, backend, [codec], len(files)), files) for codec in codecs]
    agreements = []
    for image_id, case in enumerate(_KINDS):
        expected = np.empty(host.stored_bytes[image_id], np.uint8)
        host.decode(image_id, files[image_id], expected)
        results = []
        for images in by_codec:
            if image_id in images:
                differences = images[image_id].astype(np.int16) - expected
                results.append(Agreement.of("decoder", case, differences, _TOLERANCE))
        if results:
            agreements.append(min(results, key=lambda result: result.share_within_levels))
    if not agreements:
        raise RuntimeError("it decodes no JPEG")
    return agreements


def shows_losses(codec: NvidiaCodec, backend: Backend, channels: int) -> bool:
    """Say whether a JPEG that is cut and closed is refused, or ends in blocks that are alike."""
    kind = _Kind((128, 96))
    whole, image_bytes = _jpeg(kind, seed=0), kind.wh[0] * kind.wh[1] * 3
    # The whole file goes first, so that a decoder that leaves old pixels as they are has some.
    contents = (whole, whole[: len(whole) // 2] + JPEG_END, whole[:-500] + JPEG_END)
    noise = np.random.default_rng(0).integers(0, 256, len(contents) * image_bytes, np.uint8)
    with backend.activated():
        staging = Staging(codec, backend.upload(noise), image_bytes)
        backend.wait()
        files = [np.frombuffer(content, np.uint8).copy() for content in contents]
        addresses = staging.decode(files, np.ones(len(files), np.int64))[1:]
        addresses = addresses[addresses > 0]
        file_wh = np.tile(kind.wh, (len(addresses), 1))
        return bool(staging.end_in_repeats(addresses, file_wh, channels, backend).all())


def _jpeg(kind: _Kind, seed: int) -> bytes:
    detail = waves(kind.wh, 1, _DETAIL_WAVELENGTH, seed)
    colours = waves(kind.wh, 3, _COLOUR_WAVELENGTH, seed)
    picture = Image.fromarray((128 + 70 * detail + 40 * colours).astype(np.uint8))
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = kind.orientation
    picture.convert(kind.mode).save(
        file,
        "JPEG",
        quality=95,
        subsampling=kind.subsampling,
        progressive=kind.is_progressive,
        exif=exif.tobytes(),
    )
    return file.getvalue()


def _decoded(decoder: GpuDecoder, files: list[bytes]) -> dict[int, np.ndarray]:
    """Return the flat pixels of each file that was decoded, by its position in the list."""
    backend, byte_counts = decoder.backend, decoder.host.stored_bytes
    starts = np.cumsum(byte_counts) - byte_counts
    with backend.activated():
        # Reused memory may hold the right pixels of an earlier trial.
        memory = backend.allocate(int(byte_counts.sum())).zero_()
        stagings = decoder.stagings_in(backend.allocate(decoder.staging_bytes).zero_())
        waiting, filled = np.arange(len(files)), []
        while len(waiting):
            group, waiting = np.split(waiting, [decoder.group_length(waiting)])
            contents = decoder.reader.joined([files[image_id] for image_id in group])
            outcome = decoder.attempt(group, contents, memory.data_ptr() + starts[group], stagings)
            filled += group[outcome.is_filled].tolist()
        images = np.split(memory.cpu().numpy(), starts[1:])
    return {image_id: images[image_id] for image_id in filled}
