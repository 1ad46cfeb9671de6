"""Parsing the text, YAML, JSON and XML files that users write."""

from __future__ import annotations

import io
import json
from typing import Any, Callable
from xml.etree.ElementTree import Element, ParseError, fromstring

import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from yolo_data.errors import DataError
from yolo_data.storage.paths import StrPath
from yolo_data.support import limits
from yolo_data.support.wording import quoted

YAML_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_TAG, _TEXT_TAG = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:str"
_PLAIN_XML_BYTES = 1_000_000
# Only a DOCTYPE can declare entities. UTF-16, which has zero bytes, is the only encoding of the
# parser's that could hide one. The last two bring namespaces.
_NOT_IN_PLAIN_XML = (b"<!DOCTYPE", b"\0", b"xmlns", b"xml:")


def decoded_text(content: bytes, path: StrPath) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(
    text: str, path: StrPath, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> Any:
    try:
        return json.loads(text, object_hook=object_hook)
    except RecursionError:
        raise DataError(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise DataError(f"{path}: not valid JSON: {error}.") from None


def parse_xml(content: bytes, path: StrPath) -> Element:
    """Return the root of an XML file, with no namespace on any tag."""
    content = content.lstrip()
    root = _plain_xml(content)
    return _guarded_xml(content, path) if root is None else root


def _plain_xml(content: bytes) -> Element | None:
    """Parse a small, sound file with no Python call for each element. Give None for any other."""
    if len(content) > _PLAIN_XML_BYTES or any(mark in content for mark in _NOT_IN_PLAIN_XML):
        return None
    try:
        root = fromstring(content)
    except (ParseError, LookupError, ValueError):
        return None
    level = [root]
    for _ in range(limits.NESTING):
        level = [child for parent in level if len(parent) for child in parent]
        if not level:
            return root
    return None


def _guarded_xml(content: bytes, path: StrPath) -> Element:
    """Refuse entities and deep nesting as they come, before they cost time or memory."""
    depth = 0
    try:
        for event, element in iterparse(io.BytesIO(content), ("start", "end")):
            element.tag = element.tag.rpartition("}")[2]
            depth += 1 if event == "start" else -1
            if depth > limits.NESTING:
                break
    except DefusedXmlException:
        raise DataError(f"{path} declares XML entities, which are not read. Remove them.") from None
    except (ParseError, LookupError, ValueError) as error:
        raise DataError(
            f"{path}: not valid XML: {error}. Correct it, or save it as UTF-8."
        ) from None
    if depth:
        raise DataError(f"{path} is nested more than {limits.NESTING} deep.")
    root: Element = element
    return root


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar as text, so that a class named `no` or `007` keeps its name."""

    yaml_implicit_resolvers: Any = dict.fromkeys("<", yaml.SafeLoader.yaml_implicit_resolvers["<"])

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._values_in: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        values_before = self._values
        self._depth += 1
        if self._depth > limits.NESTING:
            raise _yaml_error(f"it is nested more than {limits.NESTING} deep", event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # A node that is not counted yet contains itself, and would expand for ever.
            self._values += self._values_in.get(node, limits.YAML_VALUES)
        else:
            self._values += 1
            self._values_in[node] = self._values - values_before
        if self._values > limits.YAML_VALUES:
            raise _yaml_error(f"it expands to more than {limits.YAML_VALUES} values", event)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "float", "int", "null", "timestamp"):  # Also where a file names the type.
    _TextLoader.add_constructor(
        f"tag:yaml.org,2002:{_tag}", yaml.SafeLoader.yaml_constructors[_TEXT_TAG]
    )


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    """PyYAML would silently keep the last of two equal keys."""
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
            if key.value in seen:
                raise _yaml_error(f"the key {quoted(key.value)} appears twice", key)
            seen.add(key.value)


def _yaml_error(problem: str, node_or_event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node_or_event.start_mark)


def parse_yaml(text: str, path: StrPath) -> dict[str, Any]:
    """Parse a YAML mapping. Its scalars stay text: the caller knows what type each should be."""
    try:
        content = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f":{mark.line + 1}" if mark else ""
        message = f"{path}{line}: not valid YAML: {error.problem}."
        is_in_escape = mark and "\\" in text[max(mark.index - 2, 0) : mark.index]
        if is_in_escape and isinstance(error, yaml.scanner.ScannerError):
            message += " Put a path with backslashes in single quotes."
        raise DataError(message) from None
    except yaml.YAMLError as error:
        raise DataError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if not content:
        return {}
    if not isinstance(content, dict):
        raise DataError(f"{path} should hold 'key: value' lines.")
    return content
