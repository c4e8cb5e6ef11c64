"""Reading a stream's input a chunk at a time, without holding back or mixing up its items."""

from collections.abc import Iterable, Iterator, Sequence
from sys import getsizeof
from time import perf_counter
from types import NoneType
from typing import Any

from anyworker.pool.chunking import CHUNK_BYTES
from anyworker.serialization.buffers import ATOMS

READ_SECONDS = 0.005
SCALARS = frozenset({NoneType, bool, int, float})


class ZippedSequences:
    """Like `zip`, but it can be sliced, so that mutable items still travel in chunks."""

    def __init__(self, sequences: Sequence[Any]) -> None:
        self._sequences = sequences

    def __len__(self) -> int:
        return min(map(len, self._sequences))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return zip(*self._sequences, strict=False)

    def __getitem__(self, index: int | slice) -> Any:
        parts = [sequence[index] for sequence in self._sequences]
        return list(zip(*parts, strict=False)) if isinstance(index, slice) else tuple(parts)


SEQUENCE_TYPES = frozenset({range, tuple, list, ZippedSequences})


def zip_inputs(iterables: Sequence[Iterable[Any]]) -> Iterable[tuple[Any, ...]]:
    if SEQUENCE_TYPES.issuperset(map(type, iterables)):
        return ZippedSequences(iterables)
    return zip(*iterables, strict=False)


class InputReader:
    def __init__(self, items: Iterable[Any]) -> None:
        self.is_exhausted = False
        self.error: Exception | None = None
        self.is_slow = False
        self._sequence: Any = items if type(items) in SEQUENCE_TYPES else None
        self._iterator = iter(items)

    def read(self, start: int, max_count: int) -> Sequence[Any]:
        """Items from `start` on. Capture them before the next read."""
        if self._sequence is not None:
            items = self._sequence[start : start + max_count]
            self.is_exhausted = not items
            return items  # type: ignore[no-any-return]
        items, size, deadline = [], 0, perf_counter() + READ_SECONDS
        try:
            for item in self._iterator:
                items.append(item)
                if type(item) not in SCALARS:
                    size += _measure_immutable(item)
                if len(items) >= max_count or size >= CHUNK_BYTES or perf_counter() > deadline:
                    break
            else:
                self.is_exhausted = True
        except Exception as error:
            self.is_exhausted, self.error = True, error
        self.is_slow = perf_counter() > deadline
        return items


def _measure_immutable(item: Any) -> int:
    """An item that can change ends its chunk, since the iterator may fill it again for the next."""
    if type(item) in ATOMS:
        return getsizeof(item)
    if type(item) is tuple and ATOMS.issuperset(map(type, item)):
        return sum(map(getsizeof, item))
    return CHUNK_BYTES
