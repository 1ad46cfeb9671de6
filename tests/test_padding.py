import numpy as np
import pytest

from yolo_data.padding import pad_rows


@pytest.mark.parametrize("seed", range(20))
def test_padding_matches_a_sample_by_sample_loop(seed):
    rng = np.random.default_rng(seed)
    counts, limit = rng.integers(0, 9, rng.integers(1, 7)), int(rng.integers(1, 9))
    rows, priority = rng.uniform(1, 2, (counts.sum(), 3)), rng.integers(0, 4, counts.sum())
    padded = pad_rows(rows, counts, limit, priority)
    for sample, own in enumerate(np.split(np.arange(len(rows)), np.cumsum(counts)[:-1])):
        kept = sorted(sorted(own, key=lambda row: -priority[row])[:limit])
        assert padded.rows[sample].tolist() == rows[kept].tolist() + [[0] * 3] * (limit - len(kept))
        assert padded.lengths[sample] == len(kept)
    assert np.array_equal(padded.cut, np.maximum(counts - limit, 0))
