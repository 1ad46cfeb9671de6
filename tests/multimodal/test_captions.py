"""The caption mapper, its collate, and Arrow files."""

import io
import json
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.helpers import texture, write
from tests.multimodal import oracles
from tests.multimodal.helpers import assert_equal, caption_mapper, encoded
from yolo_data import DataError
from yolo_data import multimodal as mm

arrow = pytest.importorskip("pyarrow")
PIXELS = texture(13, 9)
PNG = encoded(PIXELS)


def asked(*captions, **more):
    return {"captions": list(captions or ["a dog"]), "arr_id": 0, "cur_id": 0, **more}


def pixels_of(content, *settings):
    return caption_mapper([content], *settings)(asked())["image"].permute(1, 2, 0).numpy()


def test_the_mapper_returns_a_deep_copy_with_the_image_and_its_tokens():
    given = asked("a red kite", "one two three four", notes=[1], width=13)
    item = pickle.loads(pickle.dumps(caption_mapper([PNG], side=5)))(given)
    ids = torch.tensor([[1, 3, 4, 0], [3, 3, 5, 4]])
    resized = np.array(Image.fromarray(PIXELS).resize((5, 5), Image.BILINEAR))
    added = {
        "height": 9,
        "image": torch.tensor(resized).permute(2, 0, 1),
        "tokens": {"input_ids": ids, "attention_mask": (ids > 0).long()},
    }
    assert_equal(item, {**given, **added})
    assert item["image"].is_contiguous() and item["notes"] is not given["notes"]
    assert "image" not in given and mm.VLPreDatasetMapper.get_image(PNG).size == (13, 9)


@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_the_image_before_its_size_is_taken(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(PIXELS, "JPEG", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    item = caption_mapper([content])(asked())
    assert (item["width"], item["height"]) == expected.size
    assert np.array_equal(item["image"].permute(1, 2, 0), expected)


def test_unreadable_exif_is_ignored():
    assert np.array_equal(pixels_of(encoded(PIXELS, exif=b"Exif\0\0not a directory")), PIXELS)


def test_each_format_converts_and_resizes():
    grey = np.array(Image.fromarray(PIXELS).convert("L"))
    assert_equal(pixels_of(PNG, "BGR"), PIXELS[:, :, ::-1])
    assert_equal(pixels_of(PNG, "L"), grey[:, :, None])
    assert_equal(pixels_of(encoded(grey), None), grey[:, :, None])
    assert_equal(pixels_of(encoded(grey), "RGB"), np.dstack([grey] * 3))
    assert_equal(pixels_of(PNG, "BGR", 4), pixels_of(PNG, "RGB", 4)[:, :, ::-1])
    for mode, channels in {"1": 1, "L": 1, "LA": 2, "RGBA": 4, "P": 1, "I;16": 1}.items():
        content = encoded(Image.new(mode, (7, 5)))
        assert pixels_of(content, None, 4).shape == (4, 4, channels)
    red, green, blue = np.moveaxis(PIXELS / 255, 2, 0)
    yuv = [
        0.299 * red + 0.587 * green + 0.114 * blue,
        -0.14713 * red - 0.28886 * green + 0.436 * blue,
        0.615 * red - 0.51499 * green - 0.10001 * blue,
    ]
    expected = oracles.bilinear(np.dstack(yuv), 6)
    np.testing.assert_allclose(pixels_of(PNG, "YUV-BT.601", 6), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        (asked(width=9), DataError, "row 0 of table 0 .* width 13, and its dict says 9"),
        (asked(height=13), DataError, "height 9"),
        (asked(cur_id=-1), IndexError, "cur_id is -1"),
        (asked(cur_id=4), IndexError, "has 4 rows"),
        (asked(arr_id=-1), IndexError, "arr_id is -1"),
        (asked(cur_id=1), DataError, r"row 1 of table 0 \(pets\) .* no known image format"),
        (asked(cur_id=2), DataError, "row 2 .* cannot be decoded"),
        (asked(cur_id=3), DataError, "row 3 .* cannot be decoded"),
        (asked(captions=[]), DataError, "row 0 of table 0 .* one or more captions"),
        (asked(captions="a dog"), DataError, "needs a list"),
        (asked("a", "b", "c"), DataError, "row 0 .* 3 captions, and max_captions is 2"),
    ],
)
def test_a_bad_row_is_named(given, kind, message):
    rows = [PNG, b"not an image", encoded(texture(99, 99), "JPEG")[:-900], None]
    with pytest.raises(kind, match=message):
        caption_mapper(rows, dataset_name="pets", max_captions=2)(given)


@pytest.mark.parametrize(
    "bad", [{"tokenizer": None}, {"max_token_num": None}, {"arrows": None}, {"image_format": "rgb"}]
)
def test_a_mapper_that_could_not_work_is_refused_at_once(bad):
    with pytest.raises(DataError, match=next(iter(bad))):
        caption_mapper([PNG], **bad)


def test_the_collate_matches_the_loop():
    mapper = caption_mapper([PNG], side=4)
    items = [mapper(asked(*["a big dog"] * count)) for count in (1, 3, 2)]
    for size in (None, 3, 5):
        assert_equal(mm.vlp_collate(items, batch_size=size), oracles.collate_captions(items, size))
    for bad, message in (([], "empty"), ([*items, caption_mapper([PNG])(asked())], "sample 3")):
        with pytest.raises(DataError, match=message):
            mm.vlp_collate(bad)


def test_max_captions_fixes_the_rows_and_counts_what_is_cut():
    mapper = caption_mapper([PNG], max_captions=2, overflow="truncate")
    batch = mm.vlp_collate([mapper(asked("a")), mapper(asked("a", "bb", "ccc"))], batch_size=3)
    assert batch["input_ids"][:, :, 0].tolist() == [[1, 0], [1, 2], [0, 0]]
    assert torch.equal(batch["caption_valid"], batch["attention_mask"].any(dim=2))
    assert batch["num_dropped"].tolist() == [[0, 0], [1, 0], [0, 0]]
    assert [meta["captions"] for meta in batch["meta"]] == [["a"], ["a", "bb"]]


@pytest.mark.parametrize(("limit", "expected"), [(None, [0, 2 + 26]), (3, [1, 2])])
def test_tokens_that_the_tokenizer_cuts_are_counted(limit, expected):
    mapper = caption_mapper([PNG], max_captions=limit, overflow="truncate")
    item = mapper(asked(*("a " * words for words in (3, 6, 4, 30))))
    assert item["num_dropped"].tolist() == expected and item["tokens"]["input_ids"].shape[1] == 4


@pytest.mark.parametrize(
    ("name", "more", "kind", "source"),
    [
        ("clip", {}, "CLIPTokenizer", "openai/clip-vit-base-patch32"),
        ("clip-fast", {"PRETRAINED_TOKENIZER": "mine"}, "CLIPTokenizerFast", "mine"),
        ("bert", {"PRETRAINED_TOKENIZER": "mine"}, "AutoTokenizer", "bert"),
    ],
)
def test_a_config_names_the_tokenizer(monkeypatch, name, more, kind, source):
    monkeypatch.setitem(sys.modules, "transformers", library := mock.Mock())
    words = {"get_vocab.return_value": {"dog": 0}, "all_special_tokens": []}
    getattr(library, kind).from_pretrained.return_value = mock.Mock(**words)
    text = {"TOKENIZER": name, "CONTEXT_LENGTH": 77, **more}
    cfg = {"INPUT": {"IMAGE_SIZE": 3, "FORMAT": "L"}, "MODEL": {"TEXT": text}, "device": "cuda"}
    arguments = mm.VLPreDatasetMapper.from_config(cfg, False, "pets")
    load, tokenizer = getattr(library, kind).from_pretrained, arguments.pop("tokenizer")
    load.assert_called_once_with(source, trust_remote_code=False)
    added = [mock.call({"cls_token": tokenizer.eos_token})] * ("clip" in name)
    assert tokenizer.add_special_tokens.call_args_list == added
    assert arguments.pop("tfm_gens")[0](PIXELS).shape == (3, 3, 3)
    assert list(arguments.values()) == [False, "pets", "L", 77, "cuda"]
    with pytest.raises(DataError, match=r"no key MODEL\.TEXT\.TOKENIZER"):
        mm.VLPreDatasetMapper.from_config({})


@pytest.mark.parametrize("name", ["clip", "clip-fast"])
def test_clips_tokenizer_loads_from_a_folder_only_with_its_vocabulary(tmp_path, name):
    pytest.importorskip("transformers")
    text = {"TOKENIZER": name, "PRETRAINED_TOKENIZER": str(tmp_path), "CONTEXT_LENGTH": 4}
    cfg = {"INPUT": {"IMAGE_SIZE": 3, "FORMAT": "L"}, "MODEL": {"TEXT": text}}
    with pytest.raises(DataError, match="Cannot load the tokenizer"):
        mm.VLPreDatasetMapper.from_config(cfg)
    write(tmp_path / "vocab.json", '{"a</w>": 0, "<|startoftext|>": 1, "<|endoftext|>": 2}')
    write(tmp_path / "merges.txt", "#version: 0.2\n")
    arguments = mm.VLPreDatasetMapper.from_config(cfg)
    mapper = mm.VLPreDatasetMapper(**arguments, arrows=[arrow.table({"image": [PNG]})])
    assert mapper(asked("a"))["tokens"]["input_ids"].tolist() == [[1, 0, 2, 2]]
    assert mapper.tokenizer.cls_token_id == 2


def test_dicts_are_listed_by_caption_or_by_image_with_numbers_from_names():
    names = ["COCO_val2014_000000000042.jpg", "7.jpg", "kite_red.jpg"]
    tables = [
        arrow.table({"image_id": [5], "caption": [["a", "b"]]}),
        arrow.table({"image_id": names, "caption": [["c"]] * 3}),
    ]
    rest = [(42, ["c"], 1, 0), (7, ["c"], 1, 1), ("kite_red.jpg", ["c"], 1, 2)]
    for per_caption, first in {True: [["a"], ["b"]], False: [["a", "b"]]}.items():
        rows = [(5, captions, 0, 0) for captions in first] + rest
        expected = [dict(zip(("image_id", "captions", "arr_id", "cur_id"), row)) for row in rows]
        assert mm.read_caption_dicts(tables, per_caption=per_caption) == expected


def test_a_table_that_cannot_serve_is_named(tmp_path):
    table = arrow.table({"image_id": [1, 2], "caption": [["a"], []]})
    with arrow.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as stream:
        stream.write_table(table)
    for source, message in (
        (table, "Row 1 of table 0"),
        (table.drop(["caption"]), "no column 'caption'"),
        (tmp_path / "a.arrow", r"a\.arrow.*If it is a stream"),
        (tmp_path / "b.arrow", r"Cannot read .*b\.arrow: .*No such file"),
    ):
        with pytest.raises(DataError, match=message):
            mm.read_caption_dicts([source], per_caption=True)


@pytest.fixture
def coco(tmp_path):
    def written(annotations, count=3):
        for number in range(count):
            write(tmp_path / f"coco/images/{number}.png", PNG if number else encoded(PIXELS[::-1]))
        document = {
            "images": [{"id": number, "file_name": f"{number}.png"} for number in range(count)],
            "annotations": [{"image_id": image, "caption": text} for image, text in annotations],
        }
        file = write(tmp_path / "coco/annotations/captions.json", json.dumps(document))
        return file, tmp_path / "coco/images"

    return written


def test_coco_captions_are_written_and_then_mapped_rather_than_read(coco, tmp_path):
    annotations = [(number, "a café") for number in range(299, 1, -1)] + [(0, "one"), ("0", "two")]
    file = tmp_path / "new/a.arrow"
    assert mm.write_caption_arrow(*coco(annotations, 300), file, split="val") == 299
    table = arrow.ipc.open_file(arrow.memory_map(str(file))).read_all()
    assert table.slice(298).to_pylist() == [
        {"image": PNG, "caption": ["a café"], "image_id": 299, "split": "val"}
    ]
    dicts, mapper = (
        mm.read_caption_dicts([file], per_caption=False),
        caption_mapper([], arrows=[file]),
    )
    before = arrow.total_allocated_bytes()
    first, *_, last = mm.CaptionDataset(dicts, mapper)
    assert arrow.total_allocated_bytes() - before < 1000 and len(pickle.dumps(mapper)) < 1000
    assert first["captions"] == ["one", "two"] and torch.equal(
        first["image"].flip(1), last["image"]
    )
    assert list(file.parent.iterdir()) == [file]


def test_the_writer_names_what_is_wrong_and_leaves_nothing_behind(coco, tmp_path):
    def refused(message, paths, out="out/a.arrow"):
        with pytest.raises(DataError, match=message):
            mm.write_caption_arrow(*paths, tmp_path / out)

    refused("annotation 0 needs a listed image .* 9", coco([(9, "a")]))
    refused("the caption None", coco([(0, None)]))
    refused("has no captions", coco([]))
    paths = coco([(0, "a"), (1, "b")])
    refused("inside the dataset", paths, "coco/a.arrow")
    refused("exists already", paths, write(tmp_path / "mine.arrow", "kept"))
    write(paths[1] / "1.png", PNG[:-60])
    refused(r"1\.png \(image 1\) cannot be decoded", paths)
    (paths[1] / "1.png").unlink()
    refused(r"Cannot read .*1\.png", paths)
    write(paths[0], '{"images": [], "annotations": [{"image_id": 1, "bbox": []}]}')
    refused("not a COCO captions file: 'caption' is missing", paths)
    assert (
        not list((tmp_path / "out").iterdir()) and (tmp_path / "mine.arrow").read_text() == "kept"
    )


def test_names_that_end_in_the_same_number_stay_names():
    names = ["clip1_5.jpg", "clip2_5.jpg", "clip2_6.jpg"]
    table = arrow.table({"image_id": names, "caption": [["a"]] * 3})
    assert [each["image_id"] for each in mm.read_caption_dicts(table, per_caption=True)] == names
    dicts = mm.read_caption_dicts([table.slice(0, 1), table.slice(1)], per_caption=True)
    assert [each["image_id"] for each in dicts] == names


def test_a_deep_image_is_never_clipped():
    deep = PIXELS[:, :, 0].astype(np.uint16) * 200
    assert np.array_equal(pixels_of(encoded(deep), None)[:, :, 0], deep)
    assert np.array_equal(pixels_of(encoded(deep // 200), "L"), PIXELS[:, :, :1])
    with pytest.raises(DataError, match=r"row 0 .* 8 bits of RGB\. Set image_format to None"):
        pixels_of(encoded(deep), "RGB")
