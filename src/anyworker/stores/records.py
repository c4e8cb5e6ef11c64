"""The values that stores hold, take and return.

Queue names, types, ids, concurrency keys and tokens contain only letters, digits and `_.-~%`
(`codec.encode_name`). Data, results, headers, progress, errors and history texts are ASCII that a store never
parses. Times and durations are integer milliseconds, and times come from the store's clock.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

FORMAT = 2

State = Literal["delayed", "waiting", "running", "completed", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
UNFINISHED_STATES = STATES[:3]

# The parts of a job that can be large, and are read only on request.
Part = Literal["data", "result", "errors", "history"]

MAX_PRIORITY = 2**31 - 1
MAX_DURATION_MS = 10**13  # As `keep_ms`, it means for ever.
DEFAULT_KEEP_MS = 24 * 3600 * 1000
MAX_ERROR_COUNT = 100
MAX_LEASE_DOUBLINGS = 6
MAX_HISTORY_LENGTH = 1_000_000
NEVER = 2 * 10**14  # The `due_at` of a job that is suspended with no timer.
EXPIRY_ERROR = '{"message":"WorkerLost: The job\'s consumer died, or lost its lease, while it ran this job"}'


class JobOptions(NamedTuple):
    type: str
    priority: int = 0
    delay_ms: int = 0
    max_attempts: int = 3
    timeout_ms: int | None = None
    keep_ms: int | None = None  # None: each consumer's own setting applies.
    is_count_exempt: bool = False  # Whether `keep_count` ignores the job. It requires `keep_ms`.
    concurrency_key: str | None = None
    headers: str | None = None


class HistoryEntry(NamedTuple):
    """An entry of a job's append-only log.

    step    what its consumer has recorded (`SyncHistory`)
    signal  from `SendSignal`
    child   "{id} {state} {detail}": the detail is the result, the error that failed the child, or empty
    stop    the job has failed or been cancelled; the text is empty
    retry   the job has been retried after a stop; the text is empty
    """

    kind: Literal["step", "signal", "child", "stop", "retry"]
    text: str


class Position(NamedTuple):
    """The sort key of a job among those of its state."""

    rank: int
    sequence: int


class JobRecord(NamedTuple):
    """A job as it is stored. It never includes the lease token."""

    id: str
    type: str
    state: State
    priority: int
    sequence: int  # Greater than that of every job that was in the queue when this one was added.
    attempts: int  # The runs that count against `max_attempts`, including the current one.
    max_attempts: int
    run_count: int  # All runs.
    expiry_count: int  # The leases that have expired since a handler last returned or raised.
    timeout_ms: int | None
    concurrency_key: str | None
    headers: str | None
    parent_id: str | None
    created_at: int | None  # None if the job was migrated from format 1.
    due_at: int | None  # The end of its latest delay, or else `created_at`.
    started_at: int | None  # Its latest claim.
    finished_at: int | None
    is_leased: bool  # True for a running job, and for a cancelled one whose handler has not returned.
    progress: str | None
    history_length: int = 0
    child_count: int = 0  # The children that it has ever added.
    child_permille: int = 0  # The sum of their progress, at 1000 for each that has finished.
    # These are None or empty unless their part was requested.
    data: str | None = None
    result: str | None = None
    errors: Sequence[str] = ()
    history: Sequence[HistoryEntry] = ()

    @property
    def position(self) -> Position:
        if self.state == "waiting":
            return Position(MAX_PRIORITY - self.priority, self.sequence)
        time = {"delayed": self.due_at, "running": self.started_at}.get(self.state, self.finished_at)
        return Position(time or 0, self.sequence)


class Lease(NamedTuple):
    id: str
    token: str


# "revoked": the lease is valid, but the job was cancelled after the claim, so its handler should stop.
LeaseStatus = Literal["valid", "revoked", "lost"]

Outcome = Literal["complete", "fail", "drop", "retry", "release", "unclaim", "suspend"]


class Settlement(NamedTuple):
    """A consumer's report that an attempt has ended. `SettleAndClaim` defines the effect of each outcome."""

    id: str
    token: str
    outcome: Outcome
    result: str | None = None
    error: str | None = None
    delay_ms: int | None = None
    clears_history: bool = False
    # For "suspend": how many history entries the consumer has read, and the length at which to resume.
    read_length: int | None = None
    wake_length: int | None = None


class Rate(NamedTuple):
    """At most `limit` jobs of `type` start in any `period_ms`, among the claims that give this `name`."""

    name: str
    type: str
    limit: int
    period_ms: int


class Claim(NamedTuple):
    token: str  # Random, and new for each claim.
    types: Sequence[str] | None  # None: all types.
    limit: int
    lease_ms: int
    rates: Sequence[Rate] = ()
    is_repeat: bool = False  # The reply to an earlier claim with this token may have been lost.
    auto_renew: bool = True  # Whether the `Store` object renews the leases.


# Events

JOB_EVENTS = ("created", "started", "progress", "retrying", "completed", "failed", "cancelled")
RELEASED = "released"  # A job has become claimable. With an empty id and type, any job may have.
APPENDED = "appended"  # The history of a running job has a new "child" or "signal" entry.
MESSAGE = "message"  # `id` is the channel, and `detail` the data.
# A `Store` object emits these three to its own listeners only.
LEASE_ENDED = "lease ended"  # A renewal has returned "revoked" or "lost". `detail` is the token.
GAP = "gap"  # Events have been missed.
UNAUTHORIZED = "unauthorized"  # A manager no longer accepts the token. `detail` is the reason.

# What a consumer needs: to wake up, and to stop or inform a job that it is running.
WAKING_EVENTS = frozenset({"created", "retrying", RELEASED, GAP})
WORK_EVENTS = WAKING_EVENTS | {"cancelled", LEASE_ENDED, APPENDED}


class Event(NamedTuple):
    """Delivered after the commit, to every process or tab. Events are hints, and may be lost."""

    name: str
    id: str = ""
    type: str = ""
    detail: str | None = None


class Feed(NamedTuple):
    """A stream of events: "jobs" has all those of a queue, "work" at least its `WORK_EVENTS`."""

    kind: Literal["jobs", "work", "bus"]
    name: str  # The queue. For "bus", a pattern, which is empty in any store but a manager's client.


BUS_FEED = Feed("bus", "")


def split_by_feed(queue: str, events: Sequence[Event]) -> list[tuple[Feed, Sequence[Event]]]:
    """The work feed is last, so that the events that consumers then cause do not overtake these."""
    feeds = [(Feed("jobs", queue), events)]
    if work_events := [event for event in events if event.name in WORK_EVENTS]:
        feeds.append((Feed("work", queue), work_events))
    return feeds
