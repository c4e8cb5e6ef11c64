"""A workflow's operations as a state machine: calls and history entries go in; deliveries and plans come out.

Invariants:

- The workflow learns of an outcome only from the history, in the history's order. So a replay sees what the
  first run saw, and a race has the same winner.
- What is stored changes an operation only once it has been read back. So a failed commit has no effect.
- A call is matched to its record by key: a digest of its name, its arguments and the delivery that caused it.
  The order among the calls that one delivery causes is therefore free.
- A retry *reopens* the entries from the failure that ended the job up to the retry. Failures in that range
  are undone. The calls that they caused do not recur, and their keys match no later call.
"""

import json
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from heapq import heappop, heappush
from itertools import islice
from typing import Literal, NamedTuple

from anyworker.errors import WorkflowError
from anyworker.queue.steps import Addition, Call, Outcome, StepRecord, decode_record, decode_signal

MAX_RECORD_COUNT = 1000  # The most calls, outcomes and children, each, in one commit.
MAX_RECORD_BYTES = 2 * 2**20
KEY_LENGTH = 16
MAX_WAKE_SCAN = 16
WAKE_COUNT_LIMIT = 5000  # A parent reads its children's results in batches of at most this many.

Entry = tuple[str, str]  # The kind and the text.
Kind = Literal["step", "sleep", "signal", "children"]


class Failure(NamedTuple):
    state: str  # "failed", "cancelled", "taken" or "timeout".
    errors: Sequence[str]
    position: int  # The index of its history entry.
    child_id: str = ""


@dataclass(slots=True, eq=False)
class Operation:
    key: str
    name: str = ""
    # From the workflow's call. `kind` is None until then.
    kind: Kind | None = None
    called_at: int = 0  # The number of entries that had been applied.
    duration_ms: int | None = None
    child_sizes: Sequence[int] = ()
    stops_at_failure: bool = True
    # From the history.
    is_recorded: bool = False
    due_at: int | None = None
    child_id: str | None = None
    errors: list[str] = field(default_factory=list)  # Of a step's attempts.
    results: dict[int, str | Failure | None] = field(default_factory=dict)  # By child index, or else at 0.
    added_indexes: set[int] = field(default_factory=set)
    failure: Failure | None = None  # The first.
    is_delivered: bool = False
    next_child_index: int = 0  # All children before it have been added.

    @property
    def remaining_count(self) -> int:
        """How many more results it needs."""
        if self.failure and self.stops_at_failure:
            return 0
        return (len(self.child_sizes) if self.kind == "children" else 1) - len(self.results)


class Delivery(NamedTuple):
    operation: Operation
    is_final: bool  # False: its children have been added.


class Reopening(NamedTuple):
    positions: range  # It ends at the retry.
    keys: Collection[
        str
    ]  # These operations' outcomes are undone also if they are earlier, or are no failure.
    restarts_timers: bool  # A deadline around what failed must not have passed while the job was failed.


class Replay:
    def __init__(self, reopenings: Sequence[Reopening]) -> None:
        self.position = 0  # The number of entries that have been applied.
        self.has_recorded_failure = False
        self.pending: dict[str, Operation] = {}  # Called, and neither delivered nor abandoned.
        self.runnable_steps: dict[str, Operation] = {}
        self._reopenings = reopenings
        self._operations: dict[str, Operation] = {}
        self._cause = ""  # The latest delivery.
        self._call_counts: dict[str, int] = {}  # Since then.
        self._unrecorded: dict[str, Operation] = {}
        self._unadded: dict[str, Operation] = {}  # Those that may have children to add.
        self._parents: dict[str, Operation] = {}  # By `child_id`.
        self._awaiting_children: dict[str, Operation] = {}
        self._timers: list[tuple[int, int, str]] = []  # A heap of due_at, position and key.
        self._signal_ids: set[str] = set()
        self._signals: dict[str, deque[str]] = {}  # The values that no wait has taken, by name.
        self._waits: dict[str, dict[str, Operation]] = {}  # By the signal's name.
        self._deliveries: deque[Delivery] = deque()

    # From the workflow

    def create_key(self, digest: str) -> str:
        """It is unique within the job, and the same in every replay."""
        count = self._call_counts[digest] = self._call_counts.get(digest, 0) + 1
        return sha256(f"{self._cause} {digest} {count}".encode()).hexdigest()[:KEY_LENGTH]

    def call(
        self,
        kind: Kind,
        name: str,
        digest: str,
        duration_ms: int | None = None,
        child_sizes: Sequence[int] = (),
        stops_at_failure: bool = True,
    ) -> Operation:
        """`digest` covers the kind, the name and the arguments."""
        operation = self._get_operation(self.create_key(digest))
        operation.kind, operation.name, operation.called_at = kind, name, self.position
        operation.duration_ms, operation.child_sizes = duration_ms, child_sizes
        operation.stops_at_failure = stops_at_failure
        key = operation.key
        self.pending[key] = operation
        if not operation.is_recorded:
            self._unrecorded[key] = operation
        if kind == "children":
            self._unadded[key] = self._awaiting_children[key] = operation
        elif kind == "signal":
            self._waits.setdefault(name, {})[key] = operation
        self._schedule(operation)
        return operation

    def abandon(self, operation: Operation) -> None:
        """Nothing more is delivered for it. Its children are still added."""
        operation.is_delivered = True
        for operations in self.pending, self.runnable_steps, self._awaiting_children:
            operations.pop(operation.key, None)
        if operation.kind == "signal":
            self._waits[operation.name].pop(operation.key, None)

    def take_delivery(self, is_awaited: Callable[[Operation], bool]) -> Delivery | None:
        """Call it only while the workflow is idle. A signal passes over a wait that has lost a race."""
        if delivery := self._find_delivery(is_awaited):
            operation, is_final = delivery
            outcome = operation.failure.position if operation.failure else "value"
            self._cause, self._call_counts = f"{operation.key} {outcome if is_final else 'added'}", {}
        return delivery

    def _find_delivery(self, is_awaited: Callable[[Operation], bool]) -> Delivery | None:
        while self._deliveries:
            operation, is_final = delivery = self._deliveries.popleft()
            if not operation.is_delivered:
                if is_final:
                    self.abandon(operation)
                return delivery
        for name, values in self._signals.items():
            for operation in filter(is_awaited, self._waits.get(name, {}).values()):
                operation.results[0] = values.popleft()
                if not values:
                    del self._signals[name]
                self.abandon(operation)
                return Delivery(operation, True)
        return None

    # From the history

    def apply(self, entry: Entry) -> None:
        """Raises `WorkflowError`."""
        kind, text = entry
        is_reopened = any(self.position in each.positions for each in self._reopenings)
        try:
            if kind == "step":
                self._apply_record(decode_record(text), is_reopened)
            elif kind == "child":
                self._apply_child(text, is_reopened)
            elif kind == "signal":
                self._apply_signal(text)
            elif kind == "retry":
                self._apply_retry()
        except (RecursionError, TypeError, ValueError) as error:
            raise WorkflowError(f"Entry {self.position} of its history is damaged: {error!r:.200}") from None
        self.position += 1

    def _apply_retry(self) -> None:
        self.has_recorded_failure = False
        if any(each.restarts_timers and each.positions.stop == self.position for each in self._reopenings):
            for operation in self.pending.values():
                if operation.duration_ms is not None:
                    operation.is_recorded, operation.due_at = False, None
                    self._unrecorded[operation.key] = operation

    def _is_undone_by_key(self, key: str) -> bool:
        return any(key in each.keys and self.position < each.positions.stop for each in self._reopenings)

    def _get_operation(self, key: str) -> Operation:
        return self._operations.get(key) or self._operations.setdefault(key, Operation(key))

    def _apply_record(self, record: StepRecord, is_reopened: bool) -> None:
        operations = [self._apply_call(call) for call in record.calls]
        if not is_reopened:
            self._check_calls(operations, record.position)
        self.has_recorded_failure |= record.failed_from is not None
        for key, start, stop in record.additions:
            operation = self._get_operation(key)
            operation.added_indexes.update(range(start, stop))
            if key in self.pending:
                self._deliveries.append(Delivery(operation, False))
        for outcome in record.outcomes:
            self._apply_outcome(self._get_operation(outcome.key), outcome, is_reopened)

    def _apply_call(self, call: Call) -> Operation:
        operation = self._get_operation(call.key)
        operation.is_recorded, operation.name = True, call.name
        self._unrecorded.pop(call.key, None)
        if call.child_id is not None:
            operation.child_id = call.child_id
            self._parents[call.child_id] = operation
        if call.due_at is not None:
            operation.due_at = call.due_at
            self._schedule(operation)
        return operation

    def _check_calls(self, recorded: list[Operation], position: int | None) -> None:
        missing = next((operation for operation in recorded if not operation.kind), None)
        extra = next(iter(self._unrecorded.values()), None)
        if missing or (extra and position is not None and extra.called_at <= position):
            raise WorkflowError(
                f"The workflow has made {_describe_call(extra)} where its history has "
                f"{_describe_call(missing)}. Either its code has changed, or it uses time, randomness or I/O "
                "outside a step. Restore the code and retry the job, or enqueue a new one."
            )

    def _apply_outcome(self, operation: Operation, outcome: Outcome, is_reopened: bool) -> None:
        if operation.results:
            return
        self.runnable_steps.pop(operation.key, None)
        if outcome.error:
            operation.errors.append(outcome.error)
        if outcome.retry_at is not None:
            operation.due_at = outcome.retry_at
        elif (is_reopened and outcome.error is not None) or self._is_undone_by_key(operation.key):
            operation.errors, operation.due_at = [], None  # The retry's entry restarts a timer.
        elif outcome.error is None:
            operation.results[0] = outcome.value
        else:
            state = "failed" if outcome.error else "timeout"
            operation.results[0] = operation.failure = Failure(state, operation.errors, self.position)
        self._schedule(operation)

    def _apply_child(self, text: str, is_reopened: bool) -> None:
        child_id, state, detail = text.split(" ", 2)
        prefix, _, suffix = child_id.rpartition(".")
        operation, index = self._parents.get(child_id), 0
        if operation is None and prefix in self._parents:
            operation, index = self._parents[prefix], int(suffix)
        if operation is None or index in operation.results:
            return
        if state == "completed":
            operation.results[index] = detail or None
            operation.added_indexes.add(index)
        elif is_reopened or self._is_undone_by_key(operation.key):
            operation.added_indexes.discard(index)
            operation.next_child_index = min(operation.next_child_index, index)
            if operation.kind:
                self._unadded[operation.key] = operation
        else:
            errors = [str(json.loads(detail)["message"])] if detail else []
            operation.results[index] = failure = Failure(state, errors, self.position, child_id)
            operation.failure = operation.failure or failure
        self._schedule(operation)

    def _apply_signal(self, text: str) -> None:
        try:
            signal = decode_signal(text)
        except (RecursionError, TypeError, ValueError):
            return  # Anyone who may send a signal could otherwise fail the job for good.
        if signal.id not in self._signal_ids:
            self._signal_ids.add(signal.id)
            self._signals.setdefault(signal.name, deque()).append(signal.value)

    def _schedule(self, operation: Operation) -> None:
        if operation.key not in self.pending:
            return
        if operation.remaining_count <= 0:
            self._deliveries.append(Delivery(operation, True))
        elif operation.due_at is not None:
            heappush(self._timers, (operation.due_at, self.position, operation.key))
        elif operation.kind == "step":
            self.runnable_steps[operation.key] = operation

    # Plans

    def get_child_id(self, key: str) -> str:
        return self._operations[key].child_id or ""

    def get_next_due_time(self) -> int | None:
        while self._timers:
            due_at, _, key = self._timers[0]
            if key in self.pending and self.pending[key].due_at == due_at:
                return due_at
            heappop(self._timers)
        return None

    def fire_timers(self, now: int) -> Iterator[Outcome]:
        """Yields the outcomes to record. A timeout is an empty error."""
        while (due_at := self.get_next_due_time()) is not None and due_at <= now:
            operation = self.pending[heappop(self._timers)[-1]]
            if operation.kind == "step":
                self.runnable_steps[operation.key] = operation
            else:
                yield Outcome(operation.key, error="" if operation.kind == "signal" else None)

    def get_wake_length(self) -> int:
        """The length that the history must reach, without urgent entries, before anything is delivered."""
        counts = [each.remaining_count for each in islice(self._awaiting_children.values(), MAX_WAKE_SCAN)]
        return self.position + (1 if len(counts) == MAX_WAKE_SCAN else min([*counts, WAKE_COUNT_LIMIT]))

    def plan_record(
        self, outcomes: deque[Outcome], now: int, create_child_id: Callable[[Operation], str]
    ) -> StepRecord | None:
        """The next record to commit, which takes from `outcomes`. A step's call waits for a later commit."""
        taken: list[Outcome] = []
        size = 0
        while outcomes and len(taken) < MAX_RECORD_COUNT:
            size += len(outcomes[0].value or outcomes[0].traceback or "")
            if taken and size > MAX_RECORD_BYTES:
                break
            taken.append(outcomes.popleft())
        calls = []
        for operation in islice(self._unrecorded.values(), MAX_RECORD_COUNT):
            due_at = None if operation.duration_ms is None else now + operation.duration_ms
            child_id = create_child_id(operation) if operation.kind == "children" else None
            calls.append(Call(operation.key, operation.name, due_at, child_id))
        additions = self._plan_additions({call.key for call in calls}, size) if self._unadded else []
        if not taken and not additions and all(each.kind == "step" for each in self._unrecorded.values()):
            return None
        position = self.position if len(calls) == len(self._unrecorded) else None
        return StepRecord(calls, taken, additions, position)

    def _plan_additions(self, recording_keys: set[str], size: int) -> list[Addition]:
        additions: list[Addition] = []
        finished_keys = []
        child_count = 0
        for key, operation in self._unadded.items():
            if not operation.is_recorded and key not in recording_keys:
                break
            for index in range(operation.next_child_index, len(operation.child_sizes)):
                if index in operation.added_indexes:
                    operation.next_child_index += index == operation.next_child_index
                    continue
                is_first = size == 0
                size, child_count = size + operation.child_sizes[index], child_count + 1
                if not is_first and (size > MAX_RECORD_BYTES or child_count > MAX_RECORD_COUNT):
                    break
                if additions and additions[-1].key == key and additions[-1].stop == index:
                    additions[-1] = Addition(key, additions[-1].start, index + 1)
                else:
                    additions.append(Addition(key, index, index + 1))
            else:
                if operation.next_child_index == len(operation.child_sizes):
                    finished_keys.append(key)
                continue
            break
        for key in finished_keys:
            del self._unadded[key]
        return additions


def find_reopenings(entries: Sequence[Entry]) -> list[Reopening]:
    reopenings = []
    failure, stop_index = StepRecord(), 0
    for index, (kind, text) in enumerate(entries):
        if kind == "step" and '"failed_from":' in text:
            failure = decode_record(text)
        elif kind == "stop":
            stop_index = index
        elif kind == "retry":
            start = stop_index if failure.failed_from is None else failure.failed_from
            reopenings.append(
                Reopening(range(start, index), set(failure.failed_keys), failure.failed_from is not None)
            )
            failure = StepRecord()
    return reopenings


def _describe_call(operation: Operation | None) -> str:
    if operation is None:
        return "no such call"
    return f"the call {operation.name!r} (key {operation.key}, a digest of its arguments and its cause)"
