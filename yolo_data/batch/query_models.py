"""What Hugging Face's detectors mean by their logits and their boxes."""

from __future__ import annotations

from typing import Any, NamedTuple

from yolo_data.errors import DataError
from yolo_data.support.wording import quoted


class QueryModel(NamedTuple):
    prefix: str  # Of the names of its classes.
    has_softmax: bool  # Then its last logit stands for no object. The others use sigmoids.
    # Then its boxes are fractions of the image without the border, and otherwise with it.
    obeys_mask: bool


# By `config.model_type`.
QUERY_MODELS = {
    "conditional_detr": QueryModel("ConditionalDetr", has_softmax=False, obeys_mask=True),
    "d_fine": QueryModel("DFine", has_softmax=False, obeys_mask=False),
    "dab-detr": QueryModel("DabDetr", has_softmax=False, obeys_mask=True),
    "deformable_detr": QueryModel("DeformableDetr", has_softmax=False, obeys_mask=True),
    "deimv2": QueryModel("Deimv2", has_softmax=False, obeys_mask=False),
    "detr": QueryModel("Detr", has_softmax=True, obeys_mask=True),
    "lw_detr": QueryModel("LwDetr", has_softmax=False, obeys_mask=True),
    "rf_detr": QueryModel("RfDetr", has_softmax=False, obeys_mask=True),
    "rt_detr": QueryModel("RTDetr", has_softmax=False, obeys_mask=False),
    "rt_detr_v2": QueryModel("RTDetrV2", has_softmax=False, obeys_mask=False),
    "table-transformer": QueryModel("TableTransformer", has_softmax=True, obeys_mask=True),
    "yolos": QueryModel("Yolos", has_softmax=True, obeys_mask=False),
}
_BY_OUTPUT = {
    f"{model.prefix}{task}Output": model
    for model in QUERY_MODELS.values()
    for task in ("ObjectDetection", "Segmentation", "InstanceSegmentation")
}


def model_of_type(model_type: str) -> QueryModel:
    if not isinstance(model_type, str) or model_type not in QUERY_MODELS:
        raise DataError(
            f"The model type {quoted(model_type)} is not known. Pass model.config.model_type, or "
            f"the type that your model works like: {', '.join(QUERY_MODELS)}."
        )
    return QUERY_MODELS[model_type]


def model_of_output(output: Any) -> QueryModel:
    for base in type(output).__mro__:
        if base.__name__ in _BY_OUTPUT:
            return _BY_OUTPUT[base.__name__]
    raise DataError(
        f"It is not known which model gave this {type(output).__name__}, and so whether its logits "
        "need a softmax or sigmoids. Pass as source the type that your model works like: "
        f"{', '.join(QUERY_MODELS)}."
    )
