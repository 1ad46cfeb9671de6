"""Taking passwords and signatures out of all that is shown or stored.

Errors, warnings, the logger, `quoted` and `printable` all pass their text through `redacted`, so a
message may name any path.
"""

from __future__ import annotations

import re
import traceback
from typing import Any

_SCHEME = r"\w\w://?"  # A URL that was taken for a file's path has only one slash left.
_QUERY_END = r"\S*[^\s.,:;)\]}'\"]"  # It leaves the punctuation that follows a URL in a sentence.
# A password may hold a slash, so only a port tells it from a path that has an @. The user's name
# may be an email address.
_PASSWORD = re.compile(rf"({_SCHEME})[^/:?#\s\[]*:(?!\d+(?:[/?#]|\Z))\S{{0,2048}}@")
# On the web, a user name alone is often a token. In abfs:// it is a container.
_WEB_USER = re.compile(r"(https?://?)[^/@?#\s]+@", re.IGNORECASE)
_URL = re.compile(rf"({_SCHEME}[^\s?#]*)([?#]{_QUERY_END})?")
# Libraries quote a request without its host, and a space in a path hides the scheme.
_LOOSE_QUERY = re.compile(rf"\?[\w.~%&$-]{{1,256}}={_QUERY_END}")
# These go even from a query that holds a space, or that ends as the name of a file does.
_SECRET_NAMES = "sig|signature|credential|token|key|secret|password"
_SECRET_PARAMETER = re.compile(
    rf"[?&][\w.-]{{0,32}}(?:{_SECRET_NAMES})={_QUERY_END}", re.IGNORECASE
)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{3,4}(?::\d+)?\Z")


class RedactedError(Exception):
    """Stands in for an error that shows a credential, and holds its traceback without that."""


def redacted(text: str) -> str:
    """Return a path, or any text that holds paths, without the logins and queries of its URLs."""
    if "@" in text:
        text = _WEB_USER.sub(r"\1", without_password(text))
    if "?" in text or "#" in text:
        text = _URL.sub(_without_query, text)
        text = _LOOSE_QUERY.sub(_kept_if_in_a_file_name, _SECRET_PARAMETER.sub("", text))
    return text


def redacted_values(tree: Any) -> Any:
    """Return a copy of nested dicts and lists, such as a config, with every text redacted."""
    if isinstance(tree, dict):
        return {key: redacted_values(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [redacted_values(item) for item in tree]
    return redacted(tree) if isinstance(tree, str) else tree


def without_password(text: str) -> str:
    return _PASSWORD.sub(r"\1", text)


def redacted_cause(error: BaseException) -> BaseException:
    """Return the error itself as a cause, or a stand-in if it shows a credential."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    safe_text = redacted(text)
    return error if safe_text == text else RedactedError(f"\n{safe_text.rstrip()}")


def _without_query(url: re.Match[str]) -> str:
    """The paths of a store are not encoded, so the name of a file there may hold a ? or a #."""
    query = url[2] or ""
    is_in_a_name = "=" not in query and (query.startswith("#") or _FILE_SUFFIX.search(query))
    return url[0] if is_in_a_name else url[1]


def _kept_if_in_a_file_name(query: re.Match[str]) -> str:
    """Keep the end of a name such as `photo.php?id=3.jpg`, which a scraper gives to a file."""
    return query[0] if _FILE_SUFFIX.search(query[0]) else ""
