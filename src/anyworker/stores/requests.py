"""The contract of every store: its operations, as typed requests.

Each request is atomic and durable, and the requests for one queue take effect in submission order. No request
takes time in proportion to the jobs that it does not touch. A damaged record harms no other: a store returns
what it can read of it, with `data` of None, so that the consumer fails that job.

**Replies.** A reply with job records ends with the first record that takes the total size of their parts past
`MAX_REPLY_BYTES`. It always has at least one.

**Concurrency keys.** Each key has at most one owner, and only an owner can be claimed. A job that is added or
retried becomes the owner if there is none. It remains so until it is removed, or is finished and has no
lease. The unfinished job of that key with the lowest `sequence` then takes over, with a `RELEASED` event.

**Leases.** A lease lasts `lease_ms * 2 ** min(expiry_count, MAX_LEASE_DOUBLINGS)` from its claim or renewal.
It stays valid past that time, until a claim expires it. A lease is *revoked* by `CancelJob`. Whatever then
ends a revoked lease, a settlement or expiry, changes nothing else about a job that is still cancelled. If the
job has been retried or replaced meanwhile, it is "running" until then, and becomes "waiting" (`RELEASED`).

**Children.** Only `SyncHistory` adds them, with `parent_id` set. The *parent* of a job is the job with that
id, provided that its `sequence` is the lower; otherwise the id has been reused, and there is no parent.

- When a child becomes completed, failed or cancelled, a "child" entry is appended to its parent's history,
  unless the parent is completed. A child that is deleted while unfinished counts as cancelled.
- When a job with a history becomes failed or cancelled, a "stop" entry is appended to that history. When it
  is retried, a "retry" entry is.
- When a job is cancelled, dropped or removed, its unfinished descendants are then cancelled, as by
  `CancelJob`, each before its own children and also below finished ones. A purge leaves them alone.

**Suspension.** Signals, and "child" entries with a state other than completed, are *urgent*. A suspended job
is "delayed" until its timer ends, its history has `wake_length` entries, or it has an urgent entry at index
`read_length` or later. For the last two, `due_at` becomes the present, and the event is `RELEASED`.
A "child" or "signal" entry for a running job has the event `APPENDED`.

**Progress.** A job's *permille* is 1000 if it has finished or been deleted. Otherwise it is
`child_permille // child_count`, or with no children, the last `UpdateJob.permille`, at first 0. Each change
is added to its parent's `child_permille`. If a change to `child_permille` or `child_count` changes a job's
permille, that job has a "progress" event with no detail. A request may emit such an event, and `APPENDED`,
once for several changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, Self, TypeVar

from anyworker.stores.records import (
    Claim,
    Event,
    HistoryEntry,
    JobOptions,
    JobRecord,
    Lease,
    LeaseStatus,
    Part,
    Position,
    Settlement,
    State,
)

T = TypeVar("T")

MAX_REPLY_BYTES = 4 * 2**20
MAX_HISTORY_PAGE_LENGTH = 2000
MAX_TIMER_COUNT = 1000  # The most delays, and the most leases, that one request ends.


@dataclass(slots=True)
class Request(Generic[T]):
    """`T` is the type of the result."""

    queue: str

    def get_repeat(self) -> Self | None:
        """The request to send if this one may already have taken effect. None if that is unsafe."""
        return self


class AddResult(NamedTuple):
    created_at: int
    existing_ids: Sequence[str]  # Those that were not added.


@dataclass(slots=True)
class AddJobs(Request[AddResult]):
    """Store a job, "delayed" or "waiting", for each id that is unused. Event: "created".

    With `may_replace`, a failed or cancelled job is replaced by a new one. If the old one has a lease, the
    new one takes over that revoked lease, and the ownership of their concurrency key if it is the same.
    """

    options: JobOptions
    data_by_id: dict[str, str]
    may_replace: bool = False


class ClaimResult(NamedTuple):
    refused_ids: Sequence[str]  # Of the settlements that matched no lease.
    jobs: Sequence[JobRecord]  # In claim order, as they are after the claim, with data and errors.
    # If there are fewer jobs than the limit: the time until a delay, a lease or a rate's wait next ends,
    # or 0 if the reply or `MAX_TIMER_COUNT` left work undone. Otherwise, or if paused, None.
    wait_ms: int | None = None
    is_rate_limited: bool = False  # Whether, with fewer jobs than the limit, a rate holds back a waiting job.


@dataclass(slots=True)
class SettleAndClaim(Request[ClaimResult]):
    """End attempts, and then start others.

    A settlement applies only if the job has a lease with its token, and ends that lease. Its `error` is
    appended to the last `MAX_ERROR_COUNT` errors, and `clears_history` deletes the history.

    outcome   state                      event        other effects
    complete  completed                  completed    stores `result`
    fail      failed, if `delay_ms` is   failed
              None or attempts have
              reached `max_attempts`;
              otherwise as for retry     retrying
    drop      cancelled                  cancelled
    retry     delayed by `delay_ms`, or  retrying     attempts - 1
              waiting if that is 0/None
    release   waiting                    released     attempts - 1
    unclaim   waiting                    released     attempts - 1, run_count - 1
    suspend   delayed by `delay_ms`, or  released,    attempts - 1. If it is to wake already, or if
              with None, until `NEVER`   unless NEVER `delay_ms` is 0, it is waiting and due now.

    All but release and unclaim reset `expiry_count`. A finished state sets `finished_at`.

    The claim does nothing while the queue is paused. With `is_repeat`, if any jobs are running under its
    token, it returns those unchanged. Otherwise:

    1. Delayed jobs that are due become waiting.
    2. Overdue leases expire, for all types, which increments `expiry_count` unless the lease was revoked.
       - If the run was not isolated (`UpdateJob`): as for release.
       - If it was, `EXPIRY_ERROR` is appended. If attempts have reached `max_attempts` or `expiry_count`
         exceeds it, the job fails ("failed") with `attempts = max_attempts`. Otherwise it waits ("retrying").
    3. Up to `limit` waiting jobs of `types` are taken, by highest priority and then lowest `sequence`,
       skipping those past their type's rate. Each becomes running and not isolated, under the token, with
       attempts + 1, run_count + 1 and `started_at`. Event: "started".
    """

    settlements: Sequence[Settlement] = ()
    claim: Claim | None = None

    def get_repeat(self) -> Self:
        return replace(self, claim=self.claim and self.claim._replace(is_repeat=True))


@dataclass(slots=True)
class UpdateJob(Request[bool]):
    """Record the course of an attempt. Returns False, with no effect, unless the lease is valid."""

    lease: Lease
    # It replaces the previous one. Event: "progress", with it as the detail unless the job has children.
    progress: str | None = None
    permille: int | None = None  # From 0 to 1000: how much of its total that `progress` is.
    is_isolated: bool = False  # True marks the run as having no other job beside it.


class Children(NamedTuple):
    options: JobOptions
    data_by_id: dict[str, str]


class HistoryPage(NamedTuple):
    # At most `MAX_HISTORY_PAGE_LENGTH`, up to the first that takes their size past `MAX_REPLY_BYTES`.
    entries: Sequence[HistoryEntry]
    length: int  # Of the whole history.


@dataclass(slots=True)
class SyncHistory(Request[HistoryPage | None]):
    """Append `step` and add `children`, and then read the history from index `start`.

    Returns None, with no effect, unless the lease is valid. It only reads if `step` is None, or if the
    history does not have exactly `step_count` "step" entries, so a repeat writes nothing.

    A write resets `expiry_count` and ends isolation, since the job has advanced. After the step, each child:

    - whose id is unused, or is that of a failed or cancelled job that is not this one's child, is added as
      by `AddJobs` with `may_replace`, and increments `child_count`;
    - that is this job's child already is retried as by `RetryJob`, which may do nothing;
    - whose id is that of any other job gets a "child" entry at once: with that job's result if it is
      completed, and otherwise with the state "taken".
    """

    lease: Lease
    start: int
    step: str | None = None
    step_count: int = 0
    children: Sequence[Children] = ()


SignalStatus = Literal["sent", "missing", "finished", "full"]


@dataclass(slots=True)
class SendSignal(Request[SignalStatus]):
    """Append a "signal" entry to an unfinished job that has fewer than `MAX_HISTORY_LENGTH` entries.

    The text has an id, by which the job's consumer ignores a repeat.
    """

    id: str
    text: str


@dataclass(slots=True)
class RenewLeases(Request[Sequence[LeaseStatus]]):
    """Restart each lease that is not lost. A `lease_ms` of 0 makes it overdue at once."""

    leases: Sequence[Lease]
    lease_ms: int


@dataclass(slots=True)
class GetJobs(Request[Sequence[JobRecord | None]]):
    """A record, or None, for each id. A reply that reaches its size limit covers a prefix of `ids`."""

    ids: Sequence[str]
    parts: Sequence[Part] = ()


class JobPage(NamedTuple):
    jobs: Sequence[JobRecord]
    is_truncated: bool  # Whether `MAX_REPLY_BYTES` left out a job.


@dataclass(slots=True)
class ListJobs(Request[JobPage]):
    """Up to `limit` jobs in `state`, ordered by `JobRecord.position`, that follow `after` in that order."""

    state: State
    limit: int
    after: Position | None = None
    type: str | None = None
    is_descending: bool = False
    parts: Sequence[Part] = ()


class QueueStatus(NamedTuple):
    counts: dict[str, int]  # For each of `STATES`.
    is_paused: bool


@dataclass(slots=True)
class CountJobs(Request[QueueStatus]):
    """Delayed jobs that are due first become waiting."""


@dataclass(slots=True)
class CancelJob(Request[bool]):
    """Cancel an unfinished job, and revoke its lease. Returns False for any other. Event: "cancelled"."""

    id: str


@dataclass(slots=True)
class RetryJob(Request[bool]):
    """Make a failed or cancelled job waiting. Returns False for any other. Event: "retrying".

    It resets `attempts`, `expiry_count` and `finished_at`, and keeps the errors and the history.
    """

    id: str


@dataclass(slots=True)
class RemoveJob(Request[bool]):
    """Delete a job in any state, with its lease. Returns False if there is none. Event: "cancelled"."""

    id: str


@dataclass(slots=True)
class PurgeJobs(Request[int]):
    """Delete any `limit` jobs in `state`, or all if there are fewer, with no event. Returns the count."""

    state: State
    limit: int


@dataclass(slots=True)
class PruneJobs(Request[int]):
    """Delete up to `limit` completed or cancelled jobs that have no lease. Returns the count. No event.

    First those whose own `keep_ms`, or else this request's, has elapsed since `finished_at`. Then, in each of
    the two states, all but the last `keep_count` by position among those that are not `is_count_exempt`.
    A cancelled job that has a lease is not counted. None means no limit.
    """

    keep_ms: int | None
    keep_count: int | None
    limit: int


@dataclass(slots=True)
class SetPaused(Request[None]):
    """Event: `RELEASED`, with an empty id and type."""

    is_paused: bool


@dataclass(slots=True)
class ListQueues(Request[Sequence[str]]):
    """The queues that have jobs or are paused, and possibly others that once did. `queue` is empty."""


MetadataKind = Literal["schedule", "worker"]


@dataclass(slots=True)
class SwapMetadata(Request[str | None]):
    """Set a named text of the queue to `value` if it equals `expected`. Returns the text that it then has.

    None means absent, so with None for both this only reads.
    """

    kind: MetadataKind
    name: str
    expected: str | None
    value: str | None


TransactionStatus = Literal["in progress", "committed", "aborted"]


@dataclass(slots=True)
class GetTransactionStatus(Request[TransactionStatus]):
    """For a store that takes jobs inside a caller's transaction. One too old to be known counts as committed.

    Once this has returned "committed", later requests see that transaction's jobs.
    """

    transaction_id: str


@dataclass(slots=True)
class Publish(Request[None]):
    """Deliver a `MESSAGE` event to the bus's current listeners, and store nothing. `queue` is empty."""

    message: Event

    def get_repeat(self) -> None:
        return None
