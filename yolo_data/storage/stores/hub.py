"""The Hugging Face Hub, at `hf://`.

Its driver lists the folders, and we fetch the files. The driver would list a file's folder again on
each thread, and would sleep through a rate limit, which we could not tell from a hung request.
"""

from __future__ import annotations

from contextlib import suppress

from yolo_data.storage.paths import Link
from yolo_data.storage.stores.drivers import DriverStore
from yolo_data.storage.stores.web import WebStore


class HubStore(DriverStore):
    def __init__(self, top: str) -> None:
        super().__init__(top)
        from huggingface_hub.utils import build_hf_headers  # It comes with the driver.

        with self._translating():
            self._resolver = self._connected(skip_instance_cache=True)
            token = build_hf_headers(token=self._resolver.token).get("authorization")
        login = {"Authorization": token} if token else {}
        self._hub = WebStore(self._resolver.endpoint, headers=login)
        self._file_host: WebStore | None = None  # Where large files lie. It gets no token.
        self._file_links: dict[str, Link | None] = {}

    def read(self, url: str, start: int, length: int | None) -> bytes:
        """The driver is asked after a refusal, since it may have settings that we lack."""
        if link := self._link(url):
            with suppress(PermissionError):
                if start:
                    return self._read_part(link, start, length)
                return self._hub.read(link, start, length)
        return super().read(url, start, length)

    def _link(self, url: str) -> Link | None:
        """Return None for a file that is not in a repository, such as one in a bucket."""
        from huggingface_hub import hf_hub_url

        with self._translating():
            file = self._resolver.resolve_path(url)
            if not hasattr(file, "repo_id"):
                return None
            address = hf_hub_url(
                file.repo_id,
                file.path_in_repo,
                repo_type=file.repo_type,
                revision=file.revision,
                endpoint=self._resolver.endpoint,
            )
        return Link(address)

    def _read_part(self, link: Link, start: int, length: int | None) -> bytes:
        """The Hub limits its requests, so ask it only once where a large file is stored."""
        if link not in self._file_links:
            self._file_links[link] = self._hub.redirect_to_another_host(link)
        if file_link := self._file_links.get(link):
            self._file_host = self._file_host or WebStore(file_link, headers={})
            try:
                return self._file_host.read(file_link, start, length)
            except (PermissionError, FileNotFoundError):  # Such a link expires.
                self._file_links.pop(link, None)
        return self._hub.read(link, start, length)
