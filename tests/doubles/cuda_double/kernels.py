"""Quick stand-ins for the product's kernels, since Triton's interpreter is slow.

Each takes a `KernelMemory` and then its kernel's arguments, and tells the first of all that the
kernel would read and write. A kernel that has no stand-in is interpreted. The imports are late,
because a program may be in the middle of importing the product when it gets the double.
"""

import numpy as np


def draw_samples(memory, table, addresses, *arguments):
    from yolo_data.batch.spec import BatchSpec
    from yolo_data.layout.letterbox import OutputSize
    from yolo_data.layout.levels import ImageForm, Levels
    from yolo_data.render import CpuRenderer

    extras = [part if part is None else memory.load_tensor(part).numpy() for part in arguments[:4]]
    like_output, width, height, channels, top = arguments[4:9]
    layer_count, cell_count, patch_count, paste_count, _block = arguments[9:]
    floats, rows = (memory.load_tensor(part).numpy() for part in (table, addresses))
    values = np.dtype(np.uint16 if top > 255 else np.uint8)
    blank_value = int(floats[-16:].view(values)[0])
    floats = floats[:-16].reshape(len(rows), -1)  # Without the blank image.
    first_paste = rows.shape[1] - 3 * paste_count
    targets, sources = rows[:, 0], rows[:, 1:first_paste].reshape(len(rows), layer_count, -1)
    pasted = rows[:, first_paste:].reshape(len(rows), paste_count, 3)
    stencils = np.zeros((len(rows), paste_count, height, -(-width // 16) * 2), np.uint8)
    for sample, paste in np.argwhere(pasted[..., 2]):
        stencil = stencils[sample, paste]
        stencil.flat = memory.load(pasted[sample, paste, 2], stencil.nbytes)
    for blank in {*sources[..., 0].ravel().tolist(), *pasted[..., 0].ravel().tolist()}:
        assert (
            memory.load(blank, 2 * channels * values.itemsize).view(values) == blank_value
        ).all()
    sources = np.hstack([sources[..., 1:].reshape(len(rows), -1), pasted[..., 1]])
    scene = _scene(floats.astype(float), sources, stencils, layer_count, cell_count, patch_count)
    distortions, colour_maps, taps, mean_and_std = extras
    scene = scene._replace(
        distortions=scene.distortions if distortions is None else distortions[:, :5].astype(float),
        colour_maps=scene.colour_maps if colour_maps is None else colour_maps.astype(float),
        taps=scene.taps if taps is None else taps.astype(int),
    )
    for address, wh in zip(sources[sources != 0], scene.source_wh[sources != 0]):
        memory.load(address, (wh.prod() + 1) * channels * values.itemsize)

    form = ImageForm() if mean_and_std is None else ImageForm("", *map(tuple, mean_and_std))
    levels = Levels((0, top), top > 255, round(blank_value * 255 / top))
    shapes = (len(targets), channels, OutputSize(width, height), like_output.dtype, 1)
    renderer = CpuRenderer(BatchSpec(*shapes, False, form=form, levels=levels))
    images = renderer.new_images()
    for render in renderer.render_calls(scene, [images]):
        render()
    for target, image in zip(targets, images.numpy()):
        memory.store(target, image.nbytes)[:] = image.view(np.uint8).ravel()


def _scene(floats, addresses, stencils, layer_count, cell_count, patch_count):
    from yolo_data.render import Scene

    count, patches_start = len(floats), 5 + layer_count * (19 + 10 * cell_count)
    layers = floats[:, 5:patches_start].reshape(count, layer_count, -1)
    cells = layers[..., 19:].reshape(count, -1, 10)  # After the matrix and the blank cell.
    patches_stop = patches_start + 7 * patch_count
    pastes = floats[:, patches_stop:].reshape(count, stencils.shape[1], 29)
    cells = np.hstack([cells, pastes[..., 19:]])
    scene = Scene(
        canvas_from_pixel=np.hstack([layers[..., :9], pastes[..., :9]]).reshape(count, -1, 3, 3),
        mix=floats[:, 3],
        gains=floats[:, :3],
        patches=floats[:, patches_start:patches_stop].reshape(count, patch_count, 7).astype(int),
        windows=cells[..., :4],
        source_from_canvas=cells[..., 4:8],
        source_wh=cells[..., 8:].astype(int),
        addresses=addresses,
        stencils=stencils,
        distortions=np.empty((count, 0)),
        colour_maps=np.empty((count, 0, 3)),
        taps=np.empty((count, 0, 2), int),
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


def measure_pivots(memory, images, distortions, channels, top, *_constants):
    """The CPU's renderer finds the pivots itself, so this only touches the memory."""
    for address, width, height in memory.load_tensor(images).reshape(-1, 3).tolist():
        if address:
            memory.load(address, width * height * channels * (2 if top > 255 else 1))
    memory.store(distortions.data_ptr(), 4 * distortions.numel())


STAND_INS = {
    "draw_samples": draw_samples,
    "measure_pivots": measure_pivots,
    "place_images": place_images,
}
