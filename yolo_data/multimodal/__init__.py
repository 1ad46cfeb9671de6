"""Fixed-shape batches for vision-and-language models: dialog, masked regions and captions."""

from yolo_data.multimodal.captions.collate import vlp_collate
from yolo_data.multimodal.captions.images import build_transform_gen, get_image
from yolo_data.multimodal.captions.mapper import CaptionDataset, VLPreDatasetMapper
from yolo_data.multimodal.captions.tables import read_caption_dicts
from yolo_data.multimodal.captions.writer import write_caption_arrow
from yolo_data.multimodal.collate import MetaCollate, VarLengthCollate
from yolo_data.multimodal.dialog.collate import visdial_collate
from yolo_data.multimodal.dialog.dataset import VisDialDataset
from yolo_data.multimodal.dialog.edges import question_edge_masking
from yolo_data.multimodal.dialog.image import encode_image_input
from yolo_data.multimodal.dialog.rounds import read_visdial
from yolo_data.multimodal.dialog.stored_graphs import VisDialGraphs
from yolo_data.multimodal.dialog.tokens import encode_input, encode_input_with_mask
from yolo_data.multimodal.graphs import to_data_list, to_dense_batch
from yolo_data.multimodal.loader import BatchLoader
from yolo_data.multimodal.pipelines import open_pipeline
from yolo_data.multimodal.regions.batch import get_gather_index
from yolo_data.multimodal.regions.collates import (
    mrc_collate,
    mrc_only_img_collate,
    mrfr_collate,
    mrfr_only_img_collate,
)
from yolo_data.multimodal.regions.datasets import (
    MrcDataset,
    MrfrDataset,
    OnlyImgMrcDataset,
    OnlyImgMrfrDataset,
)
from yolo_data.multimodal.sequences import (
    batch_iter,
    build_len_mask_batch,
    flatten,
    list2tensorpad,
    sequence_mask,
)
from yolo_data.multimodal.stores.detections import DetectFeatLmdb, DetectFeatNpz
from yolo_data.multimodal.stores.dialog_features import VisDialFeatures
from yolo_data.multimodal.stores.pickles import load_pickle_lines
from yolo_data.multimodal.stores.texts import TxtTokLmdb
from yolo_data.multimodal.tensors import pad_tensors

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
