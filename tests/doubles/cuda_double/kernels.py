"""Quick stand-ins for the product's kernels, since Triton's interpreter is slow.

Each takes a `KernelMemory` and then its kernel's arguments, and tells the first of all that the
kernel would read and write. A kernel that has no stand-in is interpreted. The imports are late,
because a program may be in the middle of importing the product when it gets the double.
"""

import numpy as np
import torch


def draw_samples(memory, table, addresses, like_output, *constants):
    from yolo_data.batch import BatchSpec
    from yolo_data.batching.letterbox import OutputSize
    from yolo_data.render import CpuRenderer

    width, height, channels, layer_count, tile_count, patch_count, paste_count, _block = constants
    floats, places = (memory.load_tensor(part).numpy() for part in (table, addresses))
    floats = floats[:-2].reshape(len(places), -1)  # Without the blank image.
    first_paste = places.shape[1] - 3 * paste_count
    targets, sources = places[:, 0], places[:, 1:first_paste].reshape(len(places), layer_count, -1)
    pasted = places[:, first_paste:].reshape(len(places), paste_count, 3)
    stencils = np.zeros((len(places), paste_count, height, -(-width // 16) * 2), np.uint8)
    for sample, paste in np.argwhere(pasted[..., 2]):
        own = stencils[sample, paste]
        own.flat = memory.load(pasted[sample, paste, 2], own.nbytes)
    for blank in {*sources[..., 0].ravel().tolist(), *pasted[..., 0].ravel().tolist()}:
        assert (memory.load(blank, 2 * channels) == 114).all()
    sources = np.hstack([sources[..., 1:].reshape(len(places), -1), pasted[..., 1]])
    scene = _scene(floats.astype(float), sources, stencils, layer_count, tile_count, patch_count)
    for address, wh in zip(sources[sources != 0], scene.source_wh[sources != 0]):
        memory.load(address, (wh.prod() + 1) * channels)

    size = OutputSize(width, height)
    renderer = CpuRenderer(BatchSpec(len(targets), channels, size, torch.uint8, 1, False))
    levels = renderer.new_images()
    for drawing in renderer.drawings(scene, [levels]):
        drawing()
    images = levels if like_output.dtype == torch.uint8 else (levels / 255).to(like_output.dtype)
    for target, image in zip(targets, images.numpy()):
        memory.store(target, image.nbytes)[:] = image.view(np.uint8).ravel()


def _scene(floats, addresses, stencils, layer_count, tile_count, patch_count):
    from yolo_data.render import Scene

    count, patches_start = len(floats), 5 + layer_count * (19 + 10 * tile_count)
    layers = floats[:, 5:patches_start].reshape(count, layer_count, -1)
    tiles = layers[..., 19:].reshape(count, -1, 10)  # After the matrix and the blank tile.
    patches_stop = patches_start + 7 * patch_count
    pastes = floats[:, patches_stop:].reshape(count, stencils.shape[1], 29)
    tiles = np.hstack([tiles, pastes[..., 19:]])
    scene = Scene(
        canvas_from_pixel=np.hstack([layers[..., :9], pastes[..., :9]]).reshape(count, -1, 3, 3),
        mix=floats[:, 3],
        gains=floats[:, :3],
        patches=floats[:, patches_start:patches_stop].reshape(count, patch_count, 7).astype(int),
        windows=tiles[..., :4],
        source_from_canvas=tiles[..., 4:8],
        source_wh=tiles[..., 8:].astype(int),
        addresses=addresses,
        stencils=stencils,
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


STAND_INS = {"draw_samples": draw_samples, "place_images": place_images}
