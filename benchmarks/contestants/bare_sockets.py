"""The least that a pool on CPython can do: pickles over socket pairs, with no thread or error handling."""

import asyncio
import multiprocessing
import pickle
import socket
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle
from types import SimpleNamespace

from benchmarks.row import WORKERS


def answer(end):
    """Requests come in batches, and each result goes back before the next job starts."""
    requests = end.makefile("rb")
    while batch := pickle.load(requests):
        for job, argument in batch:
            end.sendall(pickle.dumps(job(argument)))


class Link:
    def __init__(self):
        self._end, far_end = socket.socketpair()
        self._answers, self._batch = self._end.makefile("rb"), []
        self._process = multiprocessing.Process(target=answer, args=(far_end,))
        self._process.start()

    def submit(self, job, argument):
        self._batch.append((job, argument))
        return self

    def flush(self):
        if self._batch:
            self._end.sendall(pickle.dumps(self._batch))
            self._batch.clear()

    def result(self):
        self.flush()
        return pickle.load(self._answers)

    def awaited(self, job, argument):
        loop = asyncio.get_running_loop()
        if not hasattr(self, "_future"):
            loop.add_reader(self._end, lambda: self._future.set_result(self.result()))
        self._future = loop.create_future()
        self.submit(job, argument).flush()
        return self._future

    def close(self):
        if hasattr(self, "_future"):
            self._future.get_loop().remove_reader(self._end)
        self._end.sendall(pickle.dumps(None))
        self._process.join()


@contextmanager
def socket_pool():
    links = [Link() for _ in range(WORKERS)]
    turns = cycle(links)
    try:
        yield SimpleNamespace(
            submit=lambda job, argument: next(turns).submit(job, argument),
            result=Link.result,
            awaited=links[0].awaited,
        )
    finally:
        for link in links:
            link.close()


@cache
def attach(name):
    from multiprocessing.shared_memory import SharedMemory

    return SharedMemory(name)


def change_in_place(job, name):
    import numpy as np

    job(np.frombuffer(attach(name).buf))


@contextmanager
def shared_memory_pool(size):
    """An array is copied into one lasting block, changed there, and copied out."""
    from multiprocessing.shared_memory import SharedMemory

    import numpy as np

    def trip(job, array):
        np.frombuffer(memory.buf)[:] = array
        link.submit(partial(change_in_place, job), memory.name).result()
        return np.frombuffer(memory.buf).copy()

    memory, link = SharedMemory(create=True, size=size), Link()
    try:
        yield SimpleNamespace(submit=trip, result=lambda array: array)
    finally:
        link.close()
        memory.unlink()
