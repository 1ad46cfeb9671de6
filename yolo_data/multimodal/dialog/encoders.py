"""The inputs of VisDial-BERT: a dialog's tokens and an image's regions, each partly masked."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.layout.padding import pad_arrays
from yolo_data.multimodal import arguments
from yolo_data.multimodal.arguments import overflow_error, probability, should_truncate
from yolo_data.multimodal.seeding import generator
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

Utterances = Sequence[Sequence[int]]
_ZEROED_SHARE = 0.9  # The share of chosen regions that lose their features.


class Encoded(NamedTuple):
    """The arrays are int64, and (1, max_seq_len) but for `sep_indices`."""

    tokens: np.ndarray
    segments: np.ndarray
    sep_indices: np.ndarray  # (1, max_sep_len)
    masked_tokens: np.ndarray  # The true id where a token is masked, and otherwise -1.
    input_mask: np.ndarray


class TokenEncoder:
    """Joins the utterances of a dialog into one sequence for BERT, and masks some tokens."""

    def __init__(
        self,
        special_ids: tuple[int, int, int],
        max_seq_len: int,
        max_sep_len: int,
        mask_prob: float,
        overflow: str,
    ) -> None:
        self._cls, self._sep, self._mask = special_ids
        self.max_seq_len = whole_number("max_seq_len", max_seq_len, 1)
        self.max_sep_len = whole_number("max_sep_len", max_sep_len, 1)
        self.truncates = arguments.should_truncate(overflow)
        self._mask_prob = arguments.probability("mask_prob", mask_prob)

    def encode(
        self,
        utterances: Utterances,
        start_segment: int,
        rng: np.random.Generator,
        name: str,
        skipped: int = 0,
    ) -> Encoded:
        """Leave out the first `skipped` utterances, and as many more as truncation needs."""
        if start_segment not in (0, 1):
            raise DataError(f"start_segment must be 0 or 1, not {quoted(start_segment)}.")
        first = skipped + self.first_that_fits(utterances[skipped:], name)
        ids, seps = [self._cls], []
        for utterance in utterances[first:]:
            ids.extend(utterance)
            seps.append(len(ids))
            ids.append(self._sep)
        count, sep_positions = len(ids), np.array(seps)

        tokens, segments, masked, input_mask = np.zeros((4, 1, self.max_seq_len), np.int64)
        sep_indices = np.zeros((1, self.max_sep_len), np.int64)
        tokens[0, :count], input_mask[0, :count], sep_indices[0, : len(seps)] = (
            ids,
            1,
            sep_positions,
        )
        utterance_numbers = sep_positions.searchsorted(np.arange(count))
        segments[0, :count] = (utterance_numbers + (int(start_segment) + first)) & 1
        masked.fill(-1)
        if self._mask_prob:
            is_chosen = rng.random(count) < self._mask_prob
            is_chosen[0] = is_chosen[sep_positions] = False
            (chosen,) = is_chosen.nonzero()
            masked[0][chosen] = tokens[0][chosen]
            tokens[0][chosen] = self._mask
        return Encoded(tokens, segments, sep_indices, masked, input_mask)

    def first_that_fits(self, utterances: Utterances, name: str) -> int:
        count, length = len(utterances), sequence_length(utterances)
        if not count:
            raise DataError(f"{name} has no utterances.")
        first = 0
        while self.truncates and count > 2 and not self._fits(length, count):
            length -= len(utterances[first]) + 1
            first, count = first + 1, count - 1
        if self._fits(length, count):
            return first
        size, unit, key, limit = length, "tokens", "max_seq_len", self.max_seq_len
        if length <= limit:
            size, unit, key, limit = count, "utterances", "max_sep_len", self.max_sep_len
        if not self.truncates:
            raise arguments.overflow_error(name, size, unit, key, limit)
        raise DataError(
            f"{name} has {size} {unit} when cut to its question and answer, and {key} is {limit}."
        )

    def _fits(self, length: int, count: int) -> bool:
        return length <= self.max_seq_len and count <= self.max_sep_len


def sequence_length(utterances: Utterances) -> int:
    """Count the tokens, with CLS and each SEP."""
    return 1 + len(utterances) + sum(map(len, utterances))


def question_span(encoded: Encoded, utterances: Utterances) -> tuple[int, int]:
    """Return the half-open span of the last utterance but one, without its SEP."""
    end = int(encoded.sep_indices.max()) - len(utterances[-1]) - 1
    return end - len(utterances[-2]), end


def encode_input_with_mask(
    utterances: Utterances,
    start_segment: int,
    CLS: int,  # noqa: N803
    SEP: int,  # noqa: N803
    MASK: int,  # noqa: N803
    max_seq_len: int = 256,
    max_sep_len: int = 25,
    mask_prob: float = 0.2,
    get_q_limits: bool = True,
    *,
    rng: np.random.Generator | None = None,
    overflow: str = "error",
) -> tuple[Any, ...]:
    """Join CLS, and each utterance followed by SEP. Truncation drops the earliest utterances.

    Returns:
        `tokens, segments, sep_indices, masked_tokens, input_mask`, then the start and end of the
        question, which is the last utterance but one. Both are -1 without `get_q_limits`.
    """
    if get_q_limits and len(utterances) < 2:
        raise DataError(
            f"The dialog {list(utterances)} has too few utterances: {len(utterances)}. "
            "It needs a question and an answer, unless get_q_limits is false."
        )
    encoder = TokenEncoder((CLS, SEP, MASK), max_seq_len, max_sep_len, mask_prob, overflow)
    encoded = encoder.encode(utterances, start_segment, generator(rng), "The dialog")
    span = question_span(encoded, utterances) if get_q_limits else (-1, -1)
    return (*map(torch.from_numpy, encoded), *span)


def encode_input(
    utterances: Utterances,
    start_segment: int,
    CLS: int,  # noqa: N803
    SEP: int,  # noqa: N803
    MASK: int,  # noqa: N803
    max_seq_len: int = 256,
    max_sep_len: int = 25,
    mask_prob: float = 0.2,
    *,
    rng: np.random.Generator | None = None,
    overflow: str = "error",
) -> tuple[Any, ...]:
    """Return what `encode_input_with_mask` does, but for `input_mask`."""
    settings = CLS, SEP, MASK, max_seq_len, max_sep_len, mask_prob
    parts = encode_input_with_mask(utterances, start_segment, *settings, rng=rng, overflow=overflow)
    return (*parts[:4], *parts[5:])


def encode_image_input(
    features: np.ndarray,
    num_boxes: int,
    boxes: np.ndarray,
    image_target: np.ndarray,
    max_regions: int = 37,
    mask_prob: float = 0.15,
    *,
    rng: np.random.Generator | None = None,
    overflow: str = "error",
) -> tuple[torch.Tensor, ...]:
    """Pad (N, D), (N, 5) and (N, C) to `max_regions` rows. Row 0 is the whole image.

    `overflow="truncate"` keeps the first rows of an image that has more.

    Returns:
        `features, spatials, image_mask, image_target` as float32, and int64 `image_label`. That is
        1 on the regions to predict, of which there is always one, 0 on row 0, and otherwise -1.
    """
    rows = whole_number("max_regions", max_regions, 1)
    mask_prob, rng = probability("mask_prob", mask_prob), generator(rng)
    if not should_truncate(overflow) and int(num_boxes) > rows:
        raise overflow_error("The image", int(num_boxes), "rows of regions", "max_regions", rows)
    count = min(int(num_boxes), rows)
    if count < 1:
        raise DataError(f"The image has no regions: num_boxes is {num_boxes}.")
    padded = []
    for name, given in (("features", features), ("boxes", boxes), ("image_target", image_target)):
        array = np.asarray(given)
        if array.ndim != 2 or len(array) < count:
            raise DataError(f"num_boxes is {num_boxes}, and {name} has the shape {array.shape}.")
        padded.append(pad_arrays([array[:count]], (1, rows, array.shape[1]), dtype=np.float32)[0])

    # Given that a number is below `mask_prob`, it is below 0.9 of that with probability 0.9.
    randoms = rng.random(count)
    padded[0][:count][randoms < _ZEROED_SHARE * mask_prob] = 0
    labels = np.full(rows, -1, np.int64)
    labels[:count][randoms < mask_prob] = 1
    if count > 1:
        labels[rng.integers(1, count)] = 1
    labels[0] = 0
    is_real = np.zeros(rows, np.float32)
    is_real[:count] = 1
    return tuple(map(torch.from_numpy, (padded[0], padded[1], is_real, padded[2], labels)))
