"""The defaults and choices that `--help` shows, kept apart so that it imports no library."""

DEFAULT_CONFIG = "configs/training-640.yaml"
SPLIT_OF_MODE = {"train": "train", "test": "val", "val": "val"}  # The split that each mode reads.
EXPORT_FORMATS = ("yolo", "coco", "shards")
PIPELINE_NAMES = ("collate", "visdial", "mrfr", "mrc", "mrfr-image", "mrc-image", "captions")

TOKEN_VARIABLE = "YOLO_DATA_TOKEN"
LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8815
# The limits of a server.
MAX_BATCH_SIZE = 1024
MAX_CLIENTS = 32
