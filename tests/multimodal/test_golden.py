"""Results recorded from the projects that these pipelines follow, and public data."""

import base64
import copy
import json
import pickle
import types
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import write
from tests.multimodal import helpers
from tests.multimodal.helpers import assert_equal
from yolo_data import load_config
from yolo_data import multimodal as mm

BERT = "google-bert/bert-base-uncased"
CUTTING = {"overflow": "truncate"}  # The originals cut without being asked to.


def untagged(value):
    if value.get("$") in ("torch", "numpy"):
        array = np.array(value["data"], value["dtype"]).reshape(value["shape"])
        return torch.from_numpy(array) if value["$"] == "torch" else array
    if value.get("$") == "bytes":
        return base64.b64decode(value["base64"])
    return tuple(value["items"]) if value.get("$") == "tuple" else value


@pytest.fixture
def golden(samples):
    file = samples.parent / "specs/multimodal_golden.json"
    if not file.is_file():
        pytest.skip("the recorded cases are not beside the samples")
    return json.loads(file.read_text(), object_hook=untagged)


@pytest.fixture
def bert(samples):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(BERT)


def test_every_call_gives_the_recorded_result_and_leaves_its_inputs(golden):
    assert len(golden["cases"]) > 50
    for case in golden["cases"] * 5:
        function, before = getattr(mm, case["call"]), copy.deepcopy(case["kwargs"])
        if function is mm.encode_image_input:
            function = partial(function, **CUTTING)
        result = (function(**case["init"]) if "init" in case else function)(**case["kwargs"])
        result = list(result) if isinstance(result, types.GeneratorType) else result
        assert_equal(result, case["expect"], case["id"])
        assert_equal(case["kwargs"], before, case["id"])


@pytest.mark.parametrize("name", ["npz", "all", "all_compressed", "feat_th0.25_max3_min1"])
def test_the_stores_give_the_recorded_items(golden, tmp_path, name):
    case = golden["stores"]
    if name == "npz":
        folder = helpers.write_npz_folder(tmp_path / "images", case["images"])
        images = mm.DetectFeatNpz(folder, **case["img_db_kwargs"], **CUTTING)
    else:
        folder = helpers.write_detections(tmp_path / "images", case["images"], name)
        if name.startswith("feat"):
            write(folder / "nbb_th0.25_max3_min1.json", json.dumps(case["name2nbb"]))
        images = mm.DetectFeatLmdb(
            folder, **case["img_db_kwargs"], compress="compressed" in name, **CUTTING
        )
    folder = helpers.write_texts(tmp_path / "texts", case["texts"], case["meta"])
    texts = mm.TxtTokLmdb(folder, **case["txt_db_kwargs"], **CUTTING)
    assert_equal(images.name2nbb, case["name2nbb"])
    for kind, expected in case["datasets"].items():
        dataset = getattr(mm, kind)(case["mask_prob"], texts, images)
        assert_equal({"ids": dataset.ids, "lens": dataset.lens, "items": list(dataset)}, expected)


def test_the_mapper_gives_the_recorded_dicts(golden):
    recorded = golden["mapper"]
    for case in recorded["cases"]:
        settings = case["image_format"], case["image_size"]
        mapper = helpers.caption_mapper(
            recorded["images"], *settings, max_token_num=recorded["max_token_num"], **CUTTING
        )
        result, expected = mapper(case["dataset_dict"]), case["expect"]
        del result["num_dropped"]
        torch.testing.assert_close(result.pop("image"), expected.pop("image"), atol=1, rtol=0)
        assert_equal(result, expected, case["id"])


def test_real_dialogs_decode_back_to_their_text(samples, bert, tmp_path):
    file = samples / "visdial/visdial_1.0_val.json"
    data = json.loads(file.read_text())["data"]
    records = {dialog["image_id"]: helpers.dialog_record(36) for dialog in data["dialogs"]}
    features = helpers.write_dialog_features(tmp_path / "features", records)
    cfg = load_config("multimodal-visdial.yaml", ["multimodal.features", features])
    dataset, _ = mm.open_pipeline(cfg, file)
    assert len(dataset) == 40
    for number, item in enumerate(dataset):
        dialog = data["dialogs"][number // 10]
        texts = [dialog["caption"]]
        for entry in dialog["dialog"][: number % 10 + 1]:
            texts += [data["questions"][entry["question"]], data["answers"][entry["answer"]]]
        truth = bert(" [SEP] ".join(texts))["input_ids"]
        ids = torch.where(item["masked_tokens"] < 0, item["tokens"], item["masked_tokens"])
        ids, end = ids[item["input_mask"] == 1].tolist(), item["question_limits"][1]
        assert item["tokens_dropped"] == 0 and ids[:end] == truth[:end]
        assert (ids == truth) == (item["next_sentence_label"] == 0)

    cfg.model.mode = "test"
    batch = next(iter(mm.BatchLoader(*mm.open_pipeline(cfg, file), batch_size=2, shuffle=False)))
    first = data["dialogs"][0]["dialog"][0]
    assert batch["tokens"].shape == (2, 100, 256) and batch["gt_index"][0] == first["gt_index"]
    text = bert.decode(batch["tokens"][0, first["gt_index"]], skip_special_tokens=True)
    assert text.endswith(data["answers"][first["answer"]])


def test_real_captions_go_from_coco_to_batches(samples, bert, tmp_path):
    pytest.importorskip("pyarrow")
    root, file = samples / "coco-json", tmp_path / "coco.arrow"
    annotations = root / "annotations/captions_val2017.json"
    assert mm.write_caption_arrow(annotations, root / "val2017", file, split="val") == 20
    text = {"TOKENIZER": BERT, "CONTEXT_LENGTH": 77}
    cfg = {"INPUT": {"IMAGE_SIZE": 224, "FORMAT": "RGB"}, "MODEL": {"TEXT": text}, "device": "cpu"}
    mapper = mm.VLPreDatasetMapper(**mm.VLPreDatasetMapper.from_config(cfg), arrows=[file])
    dicts = mm.read_caption_dicts([file], per_caption=False)
    dataset = pickle.loads(pickle.dumps(mm.CaptionDataset(dicts, mapper)))
    batch = mm.vlp_collate(list(dataset))
    assert batch["input_ids"].shape == (20, 5, 77) and batch["caption_valid"].all()
    notes = json.loads(annotations.read_text())["annotations"]
    for image, ids, meta in zip(batch["image"], batch["input_ids"], batch["meta"]):
        captions = [note["caption"] for note in notes if note["image_id"] == meta["image_id"]]
        assert [row[row > 0].tolist() for row in ids] == bert(captions)["input_ids"]
        photo = Image.open(root / f"val2017/{meta['image_id']:012}.jpg").convert("RGB")
        assert np.array_equal(image.permute(1, 2, 0), photo.resize((224, 224), Image.BILINEAR))

    cfg = load_config("multimodal-captions.yaml", ["multimodal.max_tokens", 12])
    dataset, collate = mm.open_pipeline(cfg, tmp_path)
    batch = collate(list(dataset))
    assert batch["input_ids"].shape == (100, 1, 12)
    whole = bert([meta["captions"][0] for meta in batch["meta"]])["input_ids"]
    assert batch["num_dropped"].tolist() == [[0, max(len(ids) - 12, 0)] for ids in whole]
