"""Fetching one file over HTTP."""

from __future__ import annotations

import re
import time
from pathlib import Path

import requests

from yolo_data.errors import DataError
from yolo_data.support.progress import progress_bar

_TIMEOUT_SECONDS = 30  # For connecting, and for each silence.
_PAUSES = (1.0, 4.0)  # Before the second attempt, and the third.
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def public_part(url: str) -> str:
    """Drop the password and the query, which may hold a key, so that a message can show a URL."""
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url) if is_url(url) else url


def download(url: str, file: Path) -> None:
    for pause in (*_PAUSES, None):
        try:
            _attempt(url, file)
            return
        except requests.HTTPError as error:
            problem = f"the server answered {error.response.status_code} {error.response.reason}"
            may_pass = error.response.status_code in _BUSY_STATUSES
        except requests.exceptions.ChunkedEncodingError:
            problem, may_pass = "the transfer was cut short", True
        except requests.RequestException as error:  # Its text would repeat the whole URL.
            problem = f"the request failed ({type(error).__name__})"
            may_pass = isinstance(error, (requests.ConnectionError, requests.Timeout))
        if pause is None or not may_pass:
            raise DataError(f"Cannot download {public_part(url)}: {problem}. Nothing was kept.")
        time.sleep(pause)


def _attempt(url: str, file: Path) -> None:
    headers = {"Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        stated = response.headers.get("Content-Length", "")
        length = int(stated) if stated.isdecimal() else None
        with open(file, "wb") as stream, progress_bar("Downloading", length, "B") as bar:
            for chunk in response.iter_content(2**20):
                bar.update(stream.write(chunk))
        if length is not None and response.raw.tell() < length:  # urllib3 1 does not check.
            raise requests.exceptions.ChunkedEncodingError
