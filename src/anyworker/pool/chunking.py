"""How many items of a map go in one job, and how many may be under way, from what the last ones took."""

from math import inf

CHUNK_SECONDS = 0.01
CHUNK_BYTES = 2**20
CHUNK_ITEMS = 2**15
GROWTH = 16  # A browser's clock is coarse, so a small chunk may seem to take no time.
CHUNKS_PER_WORKER = 4
JOBS_PER_WORKER = 1024
MAX_PENDING_BYTES = 64 * 2**20


class ChunkSizer:
    def __init__(self, worker_count: int, is_per_item: bool) -> None:
        self._worker_count = worker_count
        self._is_per_item = is_per_item
        self._capacity = 1  # How many items fit in a chunk's time and bytes.
        self._item_bytes = 0.0

    @property
    def size(self) -> int:
        return 1 if self._is_per_item else self._capacity

    def record_chunk(self, items: int, seconds: float, size: int) -> None:
        self._item_bytes = size / items
        by_time = CHUNK_SECONDS * items / seconds if seconds else inf
        max_size = JOBS_PER_WORKER // CHUNKS_PER_WORKER if self._is_per_item else CHUNK_ITEMS
        grown = max(items, self._capacity // (1 if self._is_per_item else GROWTH)) * GROWTH
        self._capacity = max(1, int(min(by_time, CHUNK_BYTES / self._item_bytes, grown, max_size)))

    def record_overrun(self) -> None:
        self._capacity = 1

    def has_room(self, pending_items: int, pending_bytes: int) -> bool:
        """`pending_items` have been sent, and their results not yet passed on."""
        if pending_items <= self._worker_count:
            return True
        if max(pending_bytes, pending_items * self._item_bytes) > MAX_PENDING_BYTES:
            return False
        return pending_items < self._capacity * CHUNKS_PER_WORKER * self._worker_count
