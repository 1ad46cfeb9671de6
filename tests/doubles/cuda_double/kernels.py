"""Quick stand-ins for the product's kernels, since Triton's interpreter is slow.

Each takes a `KernelMemory` and then its kernel's arguments, and tells the first of all that the
kernel would read and write. A kernel that has no stand-in is interpreted. The imports are late,
because a program may be in the middle of importing the product when it gets the double.
"""

import numpy as np
import torch


def draw_batch(memory, table, addresses, first_row, out, *constants):
    from yolo_data.render import CpuRenderer, ImageFormat

    width, height, channels, layer_count, tile_count, patch_count, *_ = constants
    rows = slice(first_row, first_row + len(out))
    floats, sources = (memory.load_tensor(part[rows]).numpy() for part in (table, addresses))
    scene = _scene(floats.astype(float), sources, layer_count, tile_count, patch_count)
    for address, wh in zip(sources[sources != 0], scene.source_wh[sources != 0]):
        memory.load(address, wh.prod() * channels)

    renderer = CpuRenderer(ImageFormat(len(out), channels, height, width, torch.uint8))
    levels = renderer.new_images()
    for drawing in renderer.drawings(scene, [levels]):
        drawing()
    memory.store_tensor(out).copy_(levels if out.dtype == torch.uint8 else levels / 255)


def _scene(floats, addresses, layer_count, tile_count, patch_count):
    from yolo_data.render import Scene

    count, patches_start = len(floats), 5 + layer_count * (9 + 10 * tile_count)
    layers = floats[:, 5:patches_start].reshape(count, layer_count, -1)
    tiles = layers[..., 9:].reshape(count, -1, 10)
    scene = Scene(
        canvas_from_pixel=layers[..., :9].reshape(count, layer_count, 3, 3),
        mix=floats[:, 3],
        gains=floats[:, :3],
        patches=floats[:, patches_start:].reshape(count, patch_count, 7).astype(int),
        windows=tiles[..., :4],
        source_from_canvas=tiles[..., 4:8],
        source_wh=tiles[..., 8:].astype(int),
        addresses=addresses,
    )
    return Scene(*(part.copy() for part in scene))  # The CPU's kernel takes contiguous arrays.


def place_images(memory, table, channels, _block):
    import cv2

    for row in memory.load_tensor(table).tolist():
        first, stride_x, stride_y, width, height, target, new_width, new_height = row
        lowest = first + min(stride_x * (width - 1), 0) + min(stride_y * (height - 1), 0)
        source = memory.load(lowest, width * height * channels)
        shape, strides = (height, width, channels), (stride_y, stride_x, 1)
        upright = np.ndarray(shape, np.uint8, source, first - lowest, strides)
        bgr = upright[..., ::-1].copy()
        shrunk = cv2.resize(bgr, (new_width, new_height), interpolation=cv2.INTER_AREA)
        memory.store(target, shrunk.size)[:] = shrunk.ravel()


STAND_INS = {"draw_batch": draw_batch, "place_images": place_images}
