"""The asynchronous child and its ring of shared buffers, with all of their sharp edges.

Where the real one would spin for ever, this one raises WouldHangError.
"""

import atexit
import contextlib
import os
import pickle
import signal
import time

import torch
import torch.multiprocessing

from .enums import Error, SharingStrategy

_START_METHODS = {SharingStrategy.Fork: "fork", SharingStrategy.ForkServer: "forkserver"}


class WouldHangError(BaseException):
    """No `except Exception` can hide it."""


class Accessor:
    def __init__(
        self,
        loader,
        buffer_size=3,
        miss_sleep_time_in_ms=0.1,
        load_indefinitely=True,
        early_preload=False,
        sharing_strategy=SharingStrategy.ForkServer,
    ):
        context = torch.multiprocessing.get_context(_START_METHODS.get(sharing_strategy, "spawn"))
        if sharing_strategy == SharingStrategy.FileSystem:
            loader = pickle.dumps(loader)  # Shared tensors become copies.
        settings = (buffer_size, miss_sleep_time_in_ms, load_indefinitely, early_preload)
        self.miss_sleep_time_in_ms, self.has_given_up = miss_sleep_time_in_ms, False
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(loader, far_end, *settings))
        self._process.start()
        far_end.close()
        self._load_indefinitely = load_indefinitely
        self._holds_slot = self._was_used = self._is_at_end = self._is_terminated = False
        try:
            self._kind, self._buffers = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise Error("AsynchronousDataAccessor worker thread failed to start") from None
        atexit.register(self.terminate)

    def terminate(self):
        self._is_terminated = True
        self._tell("stop")
        self._process.join(10)
        if self._process.is_alive():
            self.has_given_up = True
            os.kill(self._process.pid, signal.SIGINT)
            self._process.join(10)
        self._process.terminate()
        self._process.join()

    def __iter__(self):
        assert not self._is_terminated, "The data fetcher has been terminated"
        if self._was_used and not (self._is_at_end and self._load_indefinitely):
            self._pipe.send("reset")
            self._holds_slot = False
            try:
                while self._pipe.recv() != "was reset":
                    pass
            except (EOFError, ConnectionError):
                raise WouldHangError("The child died while iter() waited for it.") from None
        self._was_used = self._is_at_end = False
        self._tell("start")
        return self

    def __next__(self):
        if self._holds_slot:
            self._holds_slot = False
            self._tell("release")
        try:
            slot = "end" if self._is_at_end else self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            assert self._process.exitcode == 0, "An error occurred in the data fetcher"
            raise WouldHangError("The child exited with status 0.") from None
        if slot == "end":
            self._is_at_end = True
            raise StopIteration
        self._holds_slot = self._was_used = True
        tensors = [buffer[slot] for buffer in self._buffers]
        if self._kind == "tensor":
            return tensors[0]
        return tensors if self._kind == "list" else dict(zip(self._kind, tensors))

    def _tell(self, command):
        with contextlib.suppress(ConnectionError):
            self._pipe.send(command)


def _serve(loader, pipe, *settings):
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
        _fill(pickle.loads(loader) if isinstance(loader, bytes) else loader, pipe, *settings)


def _fill(loader, pipe, size, sleep_ms, load_indefinitely, is_loading):
    batches = iter(loader)
    first = next(batches, None)
    if first is None:
        raise Error("The Dataset is empty")
    kind = "tensor" if torch.is_tensor(first) else [*first] if isinstance(first, dict) else "list"
    buffers = [
        tensor.expand(size, *tensor.shape).contiguous().clone().share_memory_()
        for tensor in _flat(first, kind)
    ]
    pipe.send((kind, buffers))
    pipe.send(0)
    written, released = 1, 0
    while True:
        if pipe.poll() or not is_loading or written - released == size:
            while not pipe.poll():
                time.sleep(sleep_ms / 1000)
            command = pipe.recv()
            if command == "stop":
                return
            if command == "reset":
                batches, written, released, is_loading = iter(loader), 0, 0, False
                pipe.send("was reset")
            released += command == "release"
            is_loading |= command == "start"
            continue
        batch = next(batches, None)
        if batch is None:
            pipe.send("end")
            is_loading = load_indefinitely
            if load_indefinitely:
                batches = iter(loader)
            continue
        for place, tensor in enumerate(_flat(batch, kind)):
            buffers[place][written % size].copy_(tensor)  # It casts and broadcasts.
        pipe.send(written % size)
        written += 1


def _flat(batch, kind):
    if kind == "tensor":
        return [batch]
    tensors = [*batch] if kind == "list" else [batch[key] for key in kind]
    assert all(map(torch.is_tensor, tensors)), "The data must be a flat container of tensors"
    return tensors
