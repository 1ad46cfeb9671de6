import numpy as np
import pytest

from yolo_data.layout.padding import length_mask, pad_arrays, pad_rows


@pytest.mark.parametrize("seed", range(20))
def test_padding_matches_a_sample_by_sample_loop(seed):
    rng = np.random.default_rng(seed)
    counts, limit = rng.integers(0, 9, rng.integers(1, 7)), int(rng.integers(1, 9))
    rows, priority = rng.uniform(1, 2, (counts.sum(), 3)), rng.integers(0, 4, counts.sum())
    padded = pad_rows(rows, counts, limit, priority)
    for sample, members in enumerate(np.split(np.arange(len(rows)), np.cumsum(counts)[:-1])):
        kept = sorted(sorted(members, key=lambda row: -priority[row])[:limit])
        assert padded.rows[sample].tolist() == rows[kept].tolist() + [[0] * 3] * (limit - len(kept))
        assert padded.lengths[sample] == len(kept)
    assert np.array_equal(padded.cut, np.maximum(counts - limit, 0))


@pytest.mark.parametrize("seed", range(10))
def test_without_a_priority_the_first_rows_stay_and_zeros_follow(seed):
    rng = np.random.default_rng(seed)
    counts, limit = rng.integers(0, 9, 5), int(rng.integers(0, 9))
    rows = rng.integers(1, 99, counts.sum())
    samples = np.split(rows, np.cumsum(counts)[:-1])
    expected = [(sample.tolist() + [0] * limit)[:limit] for sample in samples]
    padded = pad_rows(rows, counts, limit)
    assert padded.rows.tolist() == pad_arrays(samples, (5, limit)).tolist() == expected
    assert np.array_equal(length_mask(padded.lengths, limit), padded.rows != 0)


@pytest.mark.parametrize("large_sample", [1, 99])
@pytest.mark.parametrize("seed", range(20))
def test_arrays_are_padded_and_cut_along_every_axis(seed, large_sample, monkeypatch):
    monkeypatch.setattr("yolo_data.layout.padding._LARGE_SAMPLE", large_sample)
    rng = np.random.default_rng(seed)
    arrays = [rng.uniform(1, 2, rng.integers(0, 4, 2)) for _ in range(6)]
    padded = pad_arrays(arrays, (7, 2, 2), 9)
    for sample, row, column in np.ndindex(7, 2, 2):
        is_real = sample < 6 and row < arrays[sample].shape[0] and column < arrays[sample].shape[1]
        assert padded[sample, row, column] == (arrays[sample][row, column] if is_real else 9)
