"""Reading the text and YAML files that users write."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Union

import yaml

from yolo_data.errors import DataError

StrPath = Union[str, "os.PathLike[str]"]
YAML_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_TAG = "tag:yaml.org,2002:merge"


def read_text(path: StrPath) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar as text, so that a class named `no` or `007` keeps its name."""

    yaml_implicit_resolvers: Any = dict.fromkeys("<", yaml.SafeLoader.yaml_implicit_resolvers["<"])

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # PyYAML would keep the last of two equal keys without a word.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: StrPath) -> dict[str, Any]:
    """Read a YAML mapping. Its scalars stay text: the caller knows what type each should be."""
    try:
        content = yaml.load(read_text(path), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DataError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise DataError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if not content:
        return {}
    if not isinstance(content, dict):
        raise DataError(f"{path} should hold 'key: value' lines.")
    return content
