"""A dialog as one sequence for BERT, with some of its tokens masked."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.multimodal import checks
from yolo_data.multimodal.seeding import generator
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

Utterances = Sequence[Sequence[int]]


class Encoded(NamedTuple):
    """The arrays are int64, and (1, max_seq_len) but for `sep_indices`."""

    tokens: np.ndarray
    segments: np.ndarray
    sep_indices: np.ndarray  # (1, max_sep_len)
    masked_tokens: np.ndarray  # The true id where a token is masked, and else -1.
    input_mask: np.ndarray


class TokenEncoder:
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
        self.truncates = checks.truncates(overflow)
        self._mask_prob = checks.probability("mask_prob", mask_prob)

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
        count, sep_places = len(ids), np.array(seps)

        tokens, segments, masked, input_mask = np.zeros((4, 1, self.max_seq_len), np.int64)
        sep_indices = np.zeros((1, self.max_sep_len), np.int64)
        tokens[0, :count], input_mask[0, :count], sep_indices[0, : len(seps)] = ids, 1, sep_places
        utterance_numbers = sep_places.searchsorted(np.arange(count))
        segments[0, :count] = (utterance_numbers + (int(start_segment) + first)) & 1
        masked.fill(-1)
        if self._mask_prob:
            is_chosen = rng.random(count) < self._mask_prob
            is_chosen[0] = is_chosen[sep_places] = False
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
            raise checks.overflow_error(name, size, unit, key, limit)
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
