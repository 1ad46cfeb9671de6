"""The public names and config keys, in a form that JSON can hold."""

import importlib
import inspect
from collections.abc import Mapping

MODULES = (
    "yolo_data",
    "yolo_data.detect",
    "yolo_data.ipu",
    "yolo_data.multimodal",
    "yolo_data.service",
    "yolo_data.transforms",
)
_OPERATORS = ("__len__", "__iter__", "__getitem__", "__contains__", "__enter__", "__exit__")


def public_objects(module_name):
    module = importlib.import_module(module_name)
    return {name: getattr(module, name) for name in module.__all__}


def describe(thing):
    if not inspect.isclass(thing):
        return {"arguments": written(signature_of(thing))}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("yolo_data")]
    names = {name for base in ours for name in vars(base)}
    names = sorted(name for name in names if name[0] != "_" or name in ("__call__", *_OPERATORS))
    # An operator's arguments have no names that a caller sees.
    methods = [n for n in names if n not in _OPERATORS and _is_method(getattr(thing, n))]
    return {
        "arguments": written(signature_of(thing)),
        "bases": foreign_bases(thing),
        "fields": list(getattr(thing, "_fields", ())),
        "methods": {name: written(signature_of(getattr(thing, name))) for name in methods},
        "attributes": [name for name in names if name not in methods],
    }


def foreign_bases(cls):
    """Name the base classes that a caller may catch or test for, such as ValueError."""
    bases = [base for base in cls.__mro__[:-1] if base.__module__.startswith(("builtins", "torch"))]
    return [base.__name__ for base in bases]


def signature_of(thing):
    """Return the signature that a caller sees, or None for an exception's."""
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        thing = thing.__init__  # On Python 3.8 a generic class shows that of `Generic.__new__`.
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )


def written(signature):
    return None if signature is None else str(signature)[1:-1]


def parsed(arguments):
    return inspect.signature(eval(f"lambda {arguments}: None"))


def flat_config(node, prefix=""):
    keys = {}
    for name, value in node.items():
        if isinstance(value, Mapping):
            keys.update(flat_config(value, f"{prefix}{name}."))
        else:
            keys[f"{prefix}{name}"] = value
    return keys


def _is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)
