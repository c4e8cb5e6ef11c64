"""Large bodies in shared memory that has no name, so that no crash can leave any behind."""

import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

from anyworker.serialization.buffers import Body, ReadOnlyPieces, Received

# Each block and each map holds a descriptor, of which a process may have as few as 256.
MAX_OPEN_BLOCKS = 48
MIN_MAPPED_BYTES = 2**20
MAX_SPARE_BLOCKS, SPARE_SECONDS = 4, 0.5
LOST = -1  # In the place of a descriptor that there was no room for.


class Descriptor:
    """An open file that goes beside a frame. It is closed here with the last reference to it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.size = 0
        weakref.finalize(self, os.close, number).atexit = False

    def __len__(self) -> int:
        return self.size


_blocks: weakref.WeakSet[Descriptor] = weakref.WeakSet()
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _create_file() -> int:
    if hasattr(os, "memfd_create"):  # Builds for an old glibc lack it, such as conda's.
        return os.memfd_create("anyworker")
    return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)


class SpareBlocks:
    """Large blocks that were sent a moment ago. Filling one again is far cheaper than making one.

    What is sent is a second opening of the block, with a lock on it. The kernel drops that lock with the
    last descriptor or map that stems from it, in any process. Only then is the block used again.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = (
            threading.RLock()
        )  # A signal handler or a finalizer may submit while its thread holds it.
        self._blocks: dict[Descriptor, float] = {}  # With the time until which each is kept.
        self._has_thread = False

    def take(self, size: int) -> Descriptor:
        with self._lock:
            for block in list(self._blocks):
                if (expiry := self._blocks.pop(block, None)) is None:  # A nested call has taken it.
                    continue
                try:
                    fcntl.flock(block.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    self._blocks[block] = expiry
                else:
                    os.ftruncate(block.number, size)
                    return block
        return Descriptor(_create_file())

    def lend(self, block: Descriptor) -> Descriptor:
        lent = Descriptor(os.open(f"/proc/self/fd/{block.number}", os.O_RDWR))
        fcntl.flock(block.number, fcntl.LOCK_UN)
        fcntl.flock(lent.number, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with self._lock:
            self._blocks[block] = time.monotonic() + SPARE_SECONDS
            if len(self._blocks) > MAX_SPARE_BLOCKS:
                self._blocks.pop(next(iter(self._blocks.copy())), None)
            if not self._has_thread:
                with suppress(RuntimeError):  # The program is ending.
                    threading.Thread(target=self._expire, name="anyworker-memory", daemon=True).start()
                    self._has_thread = True
        return lent

    def _expire(self) -> None:
        while True:
            time.sleep(SPARE_SECONDS / 2)
            with self._lock:
                self._blocks = {
                    block: end for block, end in self._blocks.copy().items() if end > time.monotonic()
                }
                if not self._blocks:
                    self._has_thread = False
                    return


_spares = SpareBlocks()
if sys.platform == "linux":
    import fcntl
    import resource

    os.register_at_fork(after_in_child=_spares.reset)


def _can_keep_open(descriptor: int) -> bool:
    """Shared values may use half of the limit. A new descriptor has the lowest number that is free."""
    os.close(next_number := os.dup(descriptor))
    return sys.platform == "linux" and next_number < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def _is_read_only(descriptor: int) -> bool:
    return sys.platform == "linux" and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def _write_block(block: Descriptor, pieces: Sequence[Received]) -> None:
    with open(block.number, "wb", closefd=False) as file:
        file.seek(0)
        file.writelines(pieces)


def _attach_read_only(pieces: Sequence[Received]) -> Body:
    """The descriptor's access mode tells receivers to map the block, however many others they have."""
    with suppress(OSError):
        block = Descriptor(_create_file())
        if _can_keep_open(block.number):
            _write_block(block, pieces)
            reader = Descriptor(os.open(f"/proc/self/fd/{block.number}", os.O_RDONLY))
            reader.size = sum(map(len, pieces))
            return reader
    return b"".join(pieces)


def attach(pieces: Sequence[Received]) -> Body:
    if sys.platform == "linux" and type(pieces) is ReadOnlyPieces:
        return _attach_read_only(pieces)
    if sys.platform == "linux" and len(_blocks) < MAX_OPEN_BLOCKS:
        try:
            size = sum(map(len, pieces))
            block = _spares.take(size) if size >= MIN_MAPPED_BYTES else Descriptor(_create_file())
            _write_block(block, pieces)
            block = _spares.lend(block) if size >= MIN_MAPPED_BYTES else block
            block.size = size
        except OSError:
            pass  # Out of descriptors or of shared memory. The socket is slower, but needs neither.
        else:
            _blocks.add(block)
            return block
    return b"".join(pieces)


def map_descriptor(descriptor: int) -> memoryview:
    """Takes over the descriptor. Writes to the view are seen by nobody else."""
    if descriptor == LOST:
        return memoryview(b"")
    try:
        size = os.fstat(descriptor).st_size
        with suppress(OSError):
            if size and _is_read_only(descriptor) and _can_keep_open(descriptor):
                return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
        if size >= MIN_MAPPED_BYTES and len(_maps) < MAX_OPEN_BLOCKS:
            with suppress(OSError):  # A copy needs no descriptor.
                mapped = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
                _maps.add(mapped)
                return memoryview(mapped)
        copy, done = memoryview(bytearray(size)), 0
        while done < size:
            done += os.preadv(descriptor, [copy[done:]], done)
        return copy
    finally:
        os.close(descriptor)
