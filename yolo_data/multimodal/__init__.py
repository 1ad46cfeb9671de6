"""Fixed-shape batches for vision-and-language models: dialog, masked regions and captions."""

from yolo_data.multimodal.captions.arrow_files import read_caption_dicts, write_caption_arrow
from yolo_data.multimodal.captions.dataset import CaptionDataset, VLPreDatasetMapper, vlp_collate
from yolo_data.multimodal.captions.images import build_transform_gen, get_image
from yolo_data.multimodal.collate import MetaCollate, VarLengthCollate
from yolo_data.multimodal.dialog.dataset import VisDialDataset, visdial_collate
from yolo_data.multimodal.dialog.encoders import (
    encode_image_input,
    encode_input,
    encode_input_with_mask,
    question_edge_masking,
)
from yolo_data.multimodal.dialog.rounds import read_visdial
from yolo_data.multimodal.loader import BatchLoader
from yolo_data.multimodal.pipelines import open_pipeline
from yolo_data.multimodal.regions import (
    MrcDataset,
    MrfrDataset,
    OnlyImgMrcDataset,
    OnlyImgMrfrDataset,
    get_gather_index,
    mrc_collate,
    mrc_only_img_collate,
    mrfr_collate,
    mrfr_only_img_collate,
)
from yolo_data.multimodal.stores.pickles import load_pickle_lines
from yolo_data.multimodal.stores.uniter import DetectFeatLmdb, DetectFeatNpz, TxtTokLmdb
from yolo_data.multimodal.stores.visdial import VisDialFeatures, VisDialGraphs
from yolo_data.multimodal.tensors import (
    batch_iter,
    build_len_mask_batch,
    flatten,
    list2tensorpad,
    pad_tensors,
    sequence_mask,
    to_data_list,
    to_dense_batch,
)

__all__ = [
    "BatchLoader",
    "CaptionDataset",
    "DetectFeatLmdb",
    "DetectFeatNpz",
    "MetaCollate",
    "MrcDataset",
    "MrfrDataset",
    "OnlyImgMrcDataset",
    "OnlyImgMrfrDataset",
    "TxtTokLmdb",
    "VLPreDatasetMapper",
    "VarLengthCollate",
    "VisDialDataset",
    "VisDialFeatures",
    "VisDialGraphs",
    "batch_iter",
    "build_len_mask_batch",
    "build_transform_gen",
    "encode_image_input",
    "encode_input",
    "encode_input_with_mask",
    "flatten",
    "get_gather_index",
    "get_image",
    "list2tensorpad",
    "load_pickle_lines",
    "mrc_collate",
    "mrc_only_img_collate",
    "mrfr_collate",
    "mrfr_only_img_collate",
    "open_pipeline",
    "pad_tensors",
    "question_edge_masking",
    "read_caption_dicts",
    "read_visdial",
    "sequence_mask",
    "to_data_list",
    "to_dense_batch",
    "visdial_collate",
    "vlp_collate",
    "write_caption_arrow",
]
