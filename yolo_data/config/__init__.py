"""Config files and yacs nodes go in, and frozen, typed settings come out.

Each key is declared once, in one of the `*_keys.py` files. No other folder imports yacs.
"""

from yolo_data.config.dataset_keys import DatasetSettings, TrainSettings
from yolo_data.config.loading import (
    DEFAULT_CONFIG,
    Config,
    config_of,
    expanded_config,
    find_config_file,
    keys_set_by_user,
    load_config,
    loader_settings,
    settings_of,
)
from yolo_data.config.model_keys import ModelSettings
from yolo_data.config.settings import KEYS, Settings

__all__ = [
    "DEFAULT_CONFIG",
    "KEYS",
    "Config",
    "DatasetSettings",
    "ModelSettings",
    "Settings",
    "TrainSettings",
    "config_of",
    "expanded_config",
    "find_config_file",
    "keys_set_by_user",
    "load_config",
    "loader_settings",
    "settings_of",
]
