"""Batches in a form that is small enough to store, and the comparison of two of those."""

import numpy as np

_CELL = 8  # Pixels on a side.
_LAST_BIT = 2.0**-23  # Of a float32 just above 1.
# Rounding may move every pixel by a level. On a tile's edge or at pure red it chooses a side, and
# then one pixel can move its cell's mean by 4 levels.
_USUAL_LEVELS = 1.0
_RARE_LEVELS = 16.0
_RARE_SHARE = 0.03


def summarise(batches):
    """Join batches of tensors or arrays. Only the sum of each cell of pixels is kept."""
    images, labels, sizes, indices = (
        np.concatenate([np.asarray(part) for part in field]) for field in zip(*batches)
    )
    levels = images if images.dtype == np.uint8 else images * 255.0
    count, channels, height, width = images.shape
    cells = levels.reshape(count, channels, height // _CELL, _CELL, width // _CELL, _CELL)
    return {
        "image_dtype": np.array(images.dtype.name),
        "cell_sums": cells.sum(axis=(3, 5)).round().astype(np.int16),
        "labels": labels,
        "sizes": sizes,
        "indices": indices,
    }


def save(file, summary):
    file.parent.mkdir(exist_ok=True)
    np.savez_compressed(file, **summary)


def load(file, first_sample=0):
    with np.load(file) as stored:
        return {name: rows[first_sample:] if rows.ndim else rows for name, rows in stored.items()}


def assert_matches(batches, released):
    actual = summarise(batches)
    for name, array in released.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
    for name in "image_dtype", "indices", "sizes":
        np.testing.assert_array_equal(actual[name], released[name], err_msg=name)
    np.testing.assert_allclose(actual["labels"], released["labels"], rtol=0, atol=_LAST_BIT)
    levels = abs(actual["cell_sums"] - released["cell_sums"]) / _CELL**2
    moved = (levels > _USUAL_LEVELS).mean()
    message = f"{moved:.1%} of the cells have moved, by up to {levels.max():.2f} levels"
    assert moved <= _RARE_SHARE and levels.max() <= _RARE_LEVELS, message
