"""The public names and config keys, in a form that JSON can hold."""

import importlib
import inspect
import re
from collections.abc import Mapping

_OPERATORS = ("__len__", "__iter__", "__getitem__", "__contains__", "__enter__", "__exit__")


def documented_names(checkout):
    """Describe each name that a checkout's docs import, or list in their API reference.

    The names for Ultralytics are left to their own tests, since importing it patches Pillow.
    """
    pages = [checkout / "README.md", *checkout.glob("docs/**/*.md")]
    docs = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    paths = set()
    for module, names in re.findall(
        r"from (yolo_data(?!.*ultralytics)[\w.]*) import ([\w, ]+)", docs
    ):
        paths.update(f"{module}.{name.split()[0]}" for name in names.split(","))
    for path in re.findall(r"^::: (yolo_data(?!.*ultralytics).*)", docs, re.M):
        listed = imported(path)
        if inspect.ismodule(listed):
            paths.update(f"{path}.{name}" for name in listed.__all__)
        else:
            paths.add(path)
    words = set(re.findall(r"[`.]([a-z]\w*)", docs))  # Those that are written as code.
    for members in re.findall(r"members: \[(.*)\]", docs):
        words.update(members.split(", "))
    things = {path: imported(path) for path in sorted(paths)}
    return {path: describe(thing, words) for path, thing in things.items() if callable(thing)}


def imported(path):
    """Return what `from module import name` gives, for the path `module.name`."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.__import__(module, fromlist=[name]), name)


def describe(thing, documented_words):
    if not inspect.isclass(thing):
        return {"arguments": written(signature_of(thing))}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("yolo_data")]
    names = {name for base in ours for name in vars(base)}
    names = sorted(
        name for name in names if name in documented_words or name in ("__call__", *_OPERATORS)
    )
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
