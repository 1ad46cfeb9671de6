"""Hugging Face tokenizers, by name."""

from __future__ import annotations

from typing import Any

from yolo_data.errors import DataError
from yolo_data.redaction import redacted_cause
from yolo_data.support.imports import import_extra

_CLIP_CLASSES = {"clip": "CLIPTokenizer", "clip-fast": "CLIPTokenizerFast"}


def load_tokenizer(name: str, clip_source: str | None = None) -> Any:
    """`name` is on the Hub, a folder, or `clip` or `clip-fast`, which both load `clip_source`."""
    transformers = import_extra("transformers", "multimodal")
    source = name
    if name in _CLIP_CLASSES:
        source = clip_source or "openai/clip-vit-base-patch32"
    kind = getattr(transformers, _CLIP_CLASSES.get(name, "AutoTokenizer"))
    try:
        tokenizer = kind.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"Cannot load the tokenizer {source!r}: {cause}") from redacted_cause(error)
    # Where its files are not found, transformers 5 gives a tokenizer that knows no words.
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise DataError(f"Cannot load the tokenizer {source!r}: its vocabulary was not found.")
    if name in _CLIP_CLASSES:
        tokenizer.add_special_tokens({"cls_token": tokenizer.eos_token})
    return tokenizer
