"""Reading images ahead of their decoding, on threads that only wait for storage.

A fast drive needs none of them: the decoding threads then read for themselves.

A ThreadPoolExecutor cannot serve here. It starts tasks strictly in order, where an awaited image
must go first and the others must wait for memory. And Python joins its threads at exit, so one
read from a hung drive would keep the process alive.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Callable, Iterable

import numpy as np

from yolo_data.errors import closed_loader_error
from yolo_data.index.image_bytes import Outcome, Request
from yolo_data.pixels.file_reader import FileContents, FileReader
from yolo_data.storage.files import Storage
from yolo_data.storage.retries import Retrier

_BYTES_AHEAD = 160_000_000
_MOST_BYTES = 240_000_000  # With those that a decoding thread is waiting for.
_THREADS_PER_DECODER, _FEWEST_THREADS, _MOST_THREADS = 16, 32, 128
_STOP_CHECK_SECONDS = 0.05
_UNANNOUNCED = -1  # The block of images that are asked for without `expect`.


@dataclass(eq=False)
class _Fetch:
    """One request to storage, for one image or for neighbours in a shard."""

    request: Request
    block: int
    unclaimed: set[int]  # The images that nobody has asked for yet.
    dropped: set[int] = field(default_factory=set)  # Those that nobody ever will ask for.
    is_started: bool = False
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    error: BaseException | None = None
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def is_due(self) -> bool:
        return not self.is_started and len(self.dropped) < len(self.request.image_ids)


class ReadAhead:
    """Fetches the blocks that `expect` announces. `read` gives any image, announced or not."""

    def __init__(
        self, reader: FileReader, is_cached: Callable[[int], bool], decoders: int, seconds: float
    ) -> None:
        self.retrier = Retrier(seconds)
        self._storage = Storage(self.retrier)
        self.threads: list[threading.Thread] = []
        self._reader, self._is_cached = reader, is_cached
        self._most_threads = min(
            max(_THREADS_PER_DECODER * decoders, _FEWEST_THREADS), _MOST_THREADS
        )
        self._lock = threading.Lock()  # For all below. `stop` does without it.
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._expected: deque[_Fetch] = deque()  # Until their block has passed.
        self._by_image: dict[int, deque[_Fetch]] = defaultdict(deque)
        self._waiting: deque[_Fetch] = deque()
        self._urgent: deque[_Fetch] = deque()
        self._byte_count = self._running = 0

    @property
    def is_needed(self) -> bool:
        return self._reader.is_slow or not self._reader.is_on_drive

    def expect(self, image_ids: np.ndarray, block: int) -> None:
        """Take a block's distinct images, in the order in which they will be asked for."""
        fetches = self._fetches(image_ids, block)
        with self._lock:
            for fetch in fetches:
                for image_id in fetch.unclaimed:
                    self._by_image[image_id].append(fetch)
            self._expected += fetches
            self._waiting += fetches
            self._wake()

    def drop_before(self, block: int) -> None:
        """Forget what earlier blocks did not need after all, since a cache had it by then."""
        with self._lock:
            while self._expected and self._expected[0].block < block:
                fetch = self._expected.popleft()
                for image_id in list(fetch.unclaimed):
                    self._claim(image_id)
                    self._pop_outcome(fetch, image_id)
                    fetch.dropped.add(image_id)
            self._wake()

    def read(
        self, image_ids: np.ndarray, reader: FileReader
    ) -> tuple[FileContents, dict[int, str]]:
        """Return images in `reader`'s memory, and the lasting reason for each that has no bytes."""
        ids = image_ids.tolist()
        found: dict[int, Any] = {}
        if not self.is_needed and not any(map(self._by_image.__contains__, ids)):
            files = reader.read(image_ids, self.retrier)
            self._reader.is_slow = reader.is_slow  # The GPU's decoder has a separate reader.
            if (files.offsets[1:] > files.offsets[:-1]).all():
                return files, {}
            found = {i: image for i, image in zip(ids, files.each()) if len(image)}
        while missing := [image_id for image_id in dict.fromkeys(ids) if image_id not in found]:
            found.update(self._take(missing))
        failures = {i: str(found[i].strerror) for i in ids if isinstance(found[i], OSError)}
        return reader.joined([b"" if i in failures else found[i] for i in ids]), failures

    def stop(self) -> None:
        self.retrier.is_cancelled = True
        self._wake_ups.put(None)

    def _fetches(self, image_ids: np.ndarray | list[int], block: int) -> list[_Fetch]:
        requests = self._reader.images.requests(np.asarray(image_ids, np.int64))
        return [_Fetch(request, block, set(request.image_ids)) for request in requests]

    def _take(self, image_ids: list[int]) -> dict[int, Outcome]:
        """Wait for some images. Leave out any whose early read was skipped or failed long ago."""
        with self._lock:
            claims = {i: self._claim(i) for i in image_ids if i in self._by_image}
            for fetch in self._fetches([i for i in image_ids if i not in claims], _UNANNOUNCED):
                claims.update(dict.fromkeys(fetch.unclaimed, fetch))
            awaited = [fetch for fetch in dict.fromkeys(claims.values()) if not fetch.done.is_set()]
            self._urgent += awaited
            self._start_threads()
            self._wake()
        for fetch in awaited:
            while not fetch.done.wait(_STOP_CHECK_SECONDS):
                if self.retrier.is_cancelled:
                    raise closed_loader_error()
            if fetch.error:
                raise fetch.error
        with self._lock:
            outcomes = {i: self._pop_outcome(fetch, i) for i, fetch in claims.items()}
            self._wake()
        return {i: outcome for i, outcome in outcomes.items() if outcome is not None}

    def _claim(self, image_id: int) -> _Fetch:
        """Return the oldest fetch that announced an image, which no later read then gets."""
        fetch = self._by_image[image_id].popleft()
        if not self._by_image[image_id]:
            del self._by_image[image_id]
        fetch.unclaimed.remove(image_id)
        return fetch

    def _pop_outcome(self, fetch: _Fetch, image_id: int) -> Outcome | None:
        outcome = fetch.outcomes.pop(image_id, None)
        self._byte_count -= _bytes_in([outcome])
        return outcome

    def _start_threads(self) -> None:
        if self.retrier.is_cancelled:
            return
        wanted = min(len(self._waiting) + len(self._urgent) + self._running, self._most_threads)
        for number in range(len(self.threads), wanted):
            thread = threading.Thread(
                target=self._work, name=f"yolo_data-read-{number}", daemon=True
            )
            thread.start()
            self.threads.append(thread)

    def _wake(self) -> None:
        if self._wake_ups.empty() and self._next_queue():
            self._wake_ups.put(None)

    def _next_queue(self) -> deque[_Fetch] | None:
        """Return the queue whose first fetch may start now. One that is too large goes alone."""
        for queue, limit in ((self._urgent, _MOST_BYTES), (self._waiting, _BYTES_AHEAD)):
            while queue and not queue[0].is_due:
                queue.popleft()
            if queue:
                is_idle = not self._running and (queue is self._urgent or not self._byte_count)
                fits = self._byte_count + queue[0].request.byte_count <= limit
                return queue if fits or is_idle else None
        return None

    def _work(self) -> None:
        while not self.retrier.is_cancelled:
            with self._lock:
                queue = self._next_queue()
                fetch = queue.popleft() if queue else None
                if fetch:
                    fetch.is_started = True
                    self._running += 1
                    self._byte_count += fetch.request.byte_count
                    self._wake()  # There may be more, and that thread wakes the next in turn.
            if fetch:
                self._run(fetch)
            else:
                self._wake_ups.get()
        self._wake_ups.put(None)

    def _run(self, fetch: _Fetch) -> None:
        outcomes = {}
        try:
            ids = list(fetch.request.image_ids)
            if fetch.block != _UNANNOUNCED:
                ids = [image_id for image_id in ids if not self._is_cached(image_id)]
            if ids:
                outcomes = dict(zip(ids, self._fetch_images(ids)))
        except BaseException as error:
            fetch.error = error
        with self._lock:
            fetch.outcomes = {i: outcomes[i] for i in outcomes.keys() - fetch.dropped}
            self._running -= 1
            self._byte_count += _bytes_in(fetch.outcomes.values()) - fetch.request.byte_count
            fetch.done.set()

    def _fetch_images(self, image_ids: list[int]) -> list[Outcome]:
        if self._reader.is_on_drive and len(image_ids) == 1:
            # The compiled reader also notices when the drive speeds up.
            files = self._reader.read(np.array(image_ids), self.retrier)
            image = files.each()[0].tobytes()
            self._reader.recycle(files)
            if image:
                return [image]
        return self._reader.images.fetch(image_ids, self._storage)


def _bytes_in(outcomes: Iterable[Outcome | None]) -> int:
    return sum(len(outcome) for outcome in outcomes if isinstance(outcome, bytes))
