"""The keys under `multimodal`."""

from __future__ import annotations

from dataclasses import dataclass

from yolo_data.config.keys import FRACTION, at_least, key, one_of


@dataclass(frozen=True)
class MultimodalSettings:
    pipeline: str = key("", "The name of a [multimodal pipeline](../guides/multimodal.md).")
    features: str = key("", "The path of its region features.")
    tokenizer: str = key(
        "google-bert/bert-base-uncased", "A Hugging Face name or folder, `clip` or `clip-fast`."
    )
    token_mask_prob: float = key(0.1, "The fraction of dialog tokens to mask.", FRACTION)
    region_mask_prob: float = key(0.15, "The fraction of regions to mask.", FRACTION)
    max_tokens: int = key(
        256, "The maximum number of tokens per sample, with CLS and SEP.", at_least(2)
    )
    max_regions: int = key(37, "The maximum number of regions per sample.", at_least(1))
    max_masked: int = key(40, "The maximum number of region targets per sample.", at_least(1))
    max_captions: int = key(
        5,
        "The maximum number of captions per image in test mode. In train mode each caption is a "
        "sample.",
        at_least(1),
    )
    overflow: str = key(
        "error",
        "What happens to a sample that is past a limit. The included configs use `truncate`.",
        one_of("error", "truncate"),
    )
