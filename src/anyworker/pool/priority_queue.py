"""What a scheduler knows about a job, and the queue in which jobs wait."""

from collections import deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import chain
from math import inf
from operator import attrgetter, itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

from anyworker.duration import DurationEstimate

# A job with this index never runs. It keeps a map's position in the queue while the map has more to add.
PLACEHOLDER_INDEX = inf


class JobOptions(NamedTuple):
    timeout: float | None = None
    retries: int = 0
    priority: float = 0
    has_key: bool = False


class ScheduledJob:
    """The defaults are on the class, so that a job stores only what differs."""

    name: str
    sequence_number: int  # The order of submission.
    estimate: DurationEstimate
    size: float  # In bytes. A job of infinite size is sent alone.
    options = JobOptions()
    index: float = 0  # Orders the jobs of a map, which share one sequence number.
    group: Any = None  # Only jobs of one group go in one batch.
    is_revocable = True  # False for a job that is meaningful only on the worker that it was sent to.
    failure_count = 0
    was_undelivered = False  # Whether a worker has already died before claiming it.
    is_settled = False  # A cancelled job is settled while it still runs.
    worker_id: int | None = None


J = TypeVar("J", bound=ScheduledJob)


class PriorityQueue(Generic[J]):
    """Jobs by priority, then by submission. A settled job stays until it reaches the front or is swept out.

    Most jobs arrive in the order in which they will leave. Those go in a deque, and the others in a heap.
    """

    def __init__(self) -> None:
        self.ordered: deque[J] = deque()
        self.heap: list[tuple[float, int, float, int, J]] = []
        self._sweep_size = 64

    def __len__(self) -> int:
        return len(self.ordered) + len(self.heap)

    def add(self, job: J) -> None:
        ordered, heap = self.ordered, self.heap
        is_plain = not job.options.priority and not job.index
        if is_plain and (not ordered or ordered[-1].sequence_number < job.sequence_number):
            ordered.append(job)
        elif is_plain and job.sequence_number < ordered[0].sequence_number:  # It came back from a worker.
            ordered.appendleft(job)
        else:
            heappush(heap, (-job.options.priority, job.sequence_number, job.index, id(job), job))
        if len(ordered) + len(heap) > self._sweep_size:
            self.ordered = deque([each for each in ordered if not each.is_settled])
            heap[:] = [entry for entry in heap if not entry[-1].is_settled]
            heapify(heap)
            self._sweep_size = 4 * len(self) + 64

    def peek(self) -> J | None:
        """The job to run next, if one may run."""
        ordered, heap = self.ordered, self.heap
        while ordered and ordered[0].is_settled:
            ordered.popleft()
        while heap and heap[0][-1].is_settled:
            heappop(heap)
        if heap and (not ordered or heap[0] < (0, ordered[0].sequence_number, 0)):
            return None if heap[0][-1].index == PLACEHOLDER_INDEX else heap[0][-1]
        return ordered[0] if ordered else None

    def remove_first(self, job: J) -> None:
        """`job` is what `peek` returned."""
        if self.ordered and self.ordered[0] is job:
            self.ordered.popleft()
        else:
            heappop(self.heap)

    def count_runnable(self, limit: float = inf) -> int:
        """Counts no further than `limit`."""
        count = 0
        for job in self._iterate():
            if count >= limit:
                break
            count += not job.is_settled and job.index != PLACEHOLDER_INDEX
        return count

    def remove_all(self) -> list[J]:
        jobs = sorted(
            [job for job in self._iterate() if not job.is_settled], key=attrgetter("sequence_number")
        )
        self.ordered.clear()
        self.heap.clear()
        return jobs

    def _iterate(self) -> Iterator[J]:
        return chain(self.ordered, map(itemgetter(-1), self.heap))
