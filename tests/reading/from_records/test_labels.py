"""A record's masks, and its keys that look like labels."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import texture
from tests.reading.one_image import masks_of, runs_of, speckles
from yolo_data import DataError, from_records
from yolo_data.index.notes import Kind

MASKS = np.stack([speckles(1), speckles(2)]).astype(bool)
RECORD = {"image": texture(64, 48), "boxes": [[0, 0, 64, 48]] * 2, "classes": [0, 0]}
FORMS = {
    "booleans": MASKS,
    "tensor": torch.from_numpy(MASKS).to(torch.uint8),
    "floats with a channel": torch.from_numpy(MASKS).float()[:, None],
    "pictures": [Image.fromarray(mask.astype(np.uint8) * 255) for mask in MASKS],
    "lists": MASKS.astype(int).tolist(),
    "runs": [{"counts": runs_of(mask.T.ravel()), "size": [48, 64]} for mask in MASKS],
}
each_source = pytest.mark.parametrize("source", [list, iter])


@each_source
@pytest.mark.parametrize("form", FORMS)
def test_a_mask_in_any_usual_form_comes_back_pixel_for_pixel(form, source):
    index = from_records(source([{**RECORD, "masks": FORMS[form]}]), ["thing"])
    assert (masks_of(index) == MASKS).all() and not index.notes


def test_a_stream_may_reuse_its_masks_and_have_records_without_any():
    def stream():
        masks = MASKS.copy()
        yield {**RECORD, "masks": masks}
        masks[:] = False
        yield {**RECORD, "boxes": [], "classes": [], "masks": masks[:0], "segments": []}

    assert (masks_of(from_records(stream(), ["thing"]).select(images=[0])) == MASKS).all()


@each_source
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"masks": MASKS[:1]}, "'masks' need one entry for each"),
        ({"masks": MASKS[0]}, r"of shape \(48, 64\)"),
        ({"masks": MASKS[:, ::2, ::2]}, "is 32x24, and its image is 64x48"),
        ({"masks": MASKS * 0.7}, "mask of two values"),
        ({"masks": MASKS * np.arange(64)}, "mask of two values"),
        ({"masks": ["a.png", "b.png"]}, "is 'a.png'"),
        ({"masks": MASKS, "polygons": [[[1, 1], [9, 1], [9, 9]], None]}, "both polygons and a"),
        ({"mask": MASKS}, "under 'mask'.*'polygons' or 'masks'"),
        ({"gt_segmentation": [[1, 1, 9, 1, 9, 9]] * 2}, "'polygons' or 'masks'"),
        ({"landmarks": np.ones((2, 5, 2))}, "as 'keypoints'"),
        ({"angles": [0.1, 0.2]}, "four corners"),
        ({"iscrowd": [1]}, "a 0 or a 1 for each"),
    ],
)
def test_labels_that_would_be_lost_or_misread_are_refused(keys, cause, source):
    with pytest.raises(DataError, match=cause):
        from_records(source([{**RECORD, **keys}]), ["thing"])


@each_source
def test_other_keys_that_look_like_labels_are_noted_once_and_crowds_are_no_objects(source):
    harmless = {"image_id": 7, "area": [1, 2], "ori_shape": (48, 64), "labels": None, 5: "five"}
    unread = {"objects": {"bbox": []}, "mask_path": "a.png", "segmentation": [1, 2]}
    record = {**RECORD, **harmless, **unread, "masks": MASKS, "iscrowd": torch.tensor([1, 0])}
    index = from_records(source([record] * 2), ["thing"])
    noted = [note.detail for note in index.notes if note.kind is Kind.UNREAD_KEY]
    assert noted == [repr(key) for key in unread]
    assert [note.kind for note in index.notes[3:]] == [Kind.IGNORED_REGION] * 2
    assert (masks_of(index.select(images=[0])) == MASKS[1:]).all()
