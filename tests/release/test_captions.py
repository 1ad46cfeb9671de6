"""A caption file that the release wrote is still read."""

import numpy as np
import pytest
import torch

from yolo_data import multimodal

from . import GOLDEN
from .datasets import CAPTIONED, pixels
from .stored import STORED

pytest.importorskip("pyarrow")


def blank_tokens(texts, max_length, **options):
    return dict.fromkeys(["input_ids", "attention_mask"], torch.zeros(len(texts), max_length))


@pytest.mark.parametrize("release", [GOLDEN, STORED])
def test_a_released_caption_file_gives_its_captions_and_images(release):
    files = [release / "captions.arrow"]
    dicts = multimodal.read_caption_dicts(files, per_caption=False)
    assert [(each["image_id"], each["captions"]) for each in dicts] == [
        (image_id, captions) for image_id, _, captions in CAPTIONED
    ]
    mapper = multimodal.VLPreDatasetMapper(
        tfm_gens=[], image_format="RGB", tokenizer=blank_tokens, max_token_num=4, arrows=files
    )
    for each, (_, picture, _) in zip(dicts, CAPTIONED):
        np.testing.assert_array_equal(mapper(each)["image"].permute(1, 2, 0), pixels(picture))
