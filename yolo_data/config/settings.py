"""A whole config as one frozen record, with the rules that span several of its keys."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Mapping

from yolo_data.config.dataset_keys import DatasetSettings, MultimodalSettings
from yolo_data.config.keys import AUTO, IF_AUGMENTING_AND_CHANGED, Key, KeyUse, keys_of
from yolo_data.config.model_keys import (
    EvalSettings,
    InferenceSettings,
    IpuSettings,
    ModelSettings,
    SystemSettings,
    TrainingSettings,
)
from yolo_data.errors import DataError, warn
from yolo_data.layout.levels import ImageForm, Levels
from yolo_data.support.wording import listed


@dataclass(frozen=True)
class Settings:
    """Each attribute's path is its key, as in `settings.dataset.train.degrees`."""

    system: SystemSettings = SystemSettings()
    model: ModelSettings = ModelSettings()
    dataset: DatasetSettings = DatasetSettings()
    inference: InferenceSettings = InferenceSettings()
    eval: EvalSettings = EvalSettings()
    training: TrainingSettings = TrainingSettings()
    ipuopts: IpuSettings = IpuSettings()
    multimodal: MultimodalSettings = MultimodalSettings()
    # The keys that the user or a recipe has set, and those that the dataset has decided.
    given: frozenset[str] = field(default=frozenset(), compare=False)
    found: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def automatic(self) -> frozenset[str]:
        """The keys that the dataset may change, since nobody has set them."""
        return AUTO_KEYS - self.given

    @property
    def closing_epoch(self) -> int | None:
        """The first epoch without the strong augmentations, if there is one."""
        last_epochs = self.dataset.train.close_mosaic
        return self.training.epochs - last_epochs if last_epochs else None

    @property
    def levels(self) -> Levels:
        """How a file's values become the values of a batch's pixels."""
        dataset, model = self.dataset, self.model
        return Levels.of(dataset.value_range, dataset.fill, model.input_channels, not model.uint_io)

    @property
    def image_form(self) -> ImageForm:
        """How images are fitted and normalised. Raises DataError for an unsuitable mean or std."""
        dataset, channels = self.dataset, self.model.input_channels
        for name, values in (("mean", dataset.mean), ("std", dataset.std)):
            if values and self.model.uint_io:
                raise DataError(f"dataset.{name} needs float images. Set model.uint_io to false.")
            if max(values, default=0) > 1:
                raise DataError(
                    f"dataset.{name} is {list(values)}, but images run to 1. Divide it by 255."
                )
            if len(values) not in (0, 1, channels):
                raise DataError(
                    f"dataset.{name} has {len(values)} numbers, and model.input_channels is "
                    f"{channels}. Give one number, or one for each channel."
                )
        return ImageForm(dataset.fit, dataset.mean, dataset.std)

    def value_of(self, name: str) -> Any:
        """Return the value of a dotted key, such as `dataset.train.degrees`."""
        return attrgetter(name)(self)

    def changed(self, values: Mapping[str, Any]) -> Settings:
        """Return a copy with other values for some dotted keys. The values are not checked."""
        automatic = {name for name in AUTO_KEYS if values.get(name) == AUTO}
        provisional = {name: KEYS[name].auto for name in automatic}
        settings: Settings = _replaced(self, {**values, **provisional})
        return replace(settings, given=self.given.union(values) - automatic)

    def saved(self, is_training: bool) -> dict[str, Any]:
        """Return the settings that decide a mode's samples, in the form that a state holds.

        Raises DataError if one of them is out of its range.
        """
        augments = self.dataset.split(is_training).data_aug
        saved: dict[str, Any] = {"mode": "train" if is_training else "test"}
        for name, key in KEYS.items():
            use = KeyUse(self.value_of(name), key.default, self, is_training, augments)
            if key.saved and (value := key.saved.value(use)) is not None:
                if key.allowed:
                    key.allowed.check(name, use.value)
                saved[name_in_states(name)] = unfrozen(value)
        if "dataset.max_bbox_per_scale" in self.found:
            saved[MAX_BBOX_WAS_RAISED] = True
        if "model.input_channels" in self.found:
            saved[CHANNELS_WERE_STATED] = True
        return saved


KEYS = dict(keys_of(Settings))
AUTO_KEYS = frozenset(name for name, key in KEYS.items() if key.auto is not None)
# Entries of a saved state, which say that the dataset has decided a key.
MAX_BBOX_WAS_RAISED = "max_bbox was raised"
CHANNELS_WERE_STATED = "input_channels are from the manifest"

_DATA_AUG = "dataset.train.data_aug"
_TRAIN_KEYS = [name for name in KEYS if name.startswith("dataset.train.")]
# The keys that need `data_aug`. TrainSettings declares those of its section after that key.
AUGMENTATION_KEYS = [
    "dataset.mosaic",
    "dataset.color",
    *_TRAIN_KEYS[_TRAIN_KEYS.index(_DATA_AUG) + 1 :],
]
# Each switch, and the keys that do nothing while it is off.
_KEYS_BY_SWITCH = {
    _DATA_AUG: AUGMENTATION_KEYS,
    "dataset.mosaic": [name for name in KEYS if name.startswith("dataset.train.mosaic_")],
    "dataset.color": [name for name in KEYS if name.startswith("dataset.train.hsv_")],
}


def refuse_idle_keys(settings: Settings) -> None:
    """Refuse an augmentation whose switch is off only because nobody has set it."""
    for switch, names in _KEYS_BY_SWITCH.items():
        if switch in settings.given or settings.value_of(switch):
            continue
        if switch == _DATA_AUG and settings.dataset.test.data_aug:
            continue
        idle = [name for name in names if name in settings.given and settings.value_of(name)]
        if idle:
            raise DataError(
                f"The config sets {listed(idle)}, which would have no effect, since {switch} is "
                "off by default. To start from the usual training recipe, put `base: training-640` "
                f"in the config file. Or else set {switch} to true."
            )


def check_training_keys(settings: Settings) -> None:
    """Refuse `close_mosaic` without a number of epochs, and warn of keys that have no effect."""
    dataset, train = settings.dataset, settings.dataset.train
    if not train.data_aug:
        steps = [name for name in AUGMENTATION_KEYS if _is_opt_in(KEYS[name])]
        if idle := " and ".join(name for name in steps if settings.value_of(name)):
            warn(f"Without dataset.train.data_aug, there is no effect from {idle}.")
        return
    if train.close_mosaic and "training.epochs" not in settings.given:
        raise DataError(
            "dataset.train.close_mosaic counts back from the end of the training. Set "
            "training.epochs to the length of your run."
        )
    if not dataset.mosaic and 0 < train.mosaic_probability < 1:
        warn("Without dataset.mosaic, there is no effect from dataset.train.mosaic_probability.")
    for name in ("dataset.train.gray", "dataset.train.bgr"):
        if settings.value_of(name) and settings.model.input_channels != 3:
            warn(f"Unless model.input_channels is 3, there is no effect from {name}.")
    if train.close_mosaic >= max(settings.training.epochs, 1):
        warn(
            f"dataset.train.close_mosaic is {train.close_mosaic} and training.epochs is "
            f"{settings.training.epochs}, so no epoch has mosaic or any other strong step."
        )


def _is_opt_in(key: Key) -> bool:
    """Say whether a key turns on a step of augmentation, and does not just tune the usual ones."""
    return key.default is False or (not key.default and key.saved is IF_AUGMENTING_AND_CHANGED)


def name_in_states(name: str) -> str:
    """Return the name under which a state holds a key."""
    saved = KEYS[name].saved
    return saved.name if saved and saved.name else name.rpartition(".")[2]


def unfrozen(value: Any) -> Any:
    """Return a setting as YAML and JSON hold it."""
    return list(value) if isinstance(value, tuple) else value


def _replaced(section: Any, values: Mapping[str, Any]) -> Any:
    """Copy each section once, however many of its dotted keys change."""
    changes: dict[str, Any] = {}
    by_section: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        name, _, inner_key = key.partition(".")
        if inner_key:
            by_section.setdefault(name, {})[inner_key] = value
        else:
            changes[name] = tuple(value) if isinstance(value, list) else value
    for name, inner_values in by_section.items():
        changes[name] = _replaced(getattr(section, name), inner_values)
    return replace(section, **changes)
