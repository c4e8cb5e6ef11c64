"""A reference model of one queue in a store, written from the docstrings of `stores/requests.py`.

Where the contract leaves a choice to the store (timestamps, sequence numbers, the jobs that a purge deletes,
the order of the jobs in an expiry, a purge or a cascading cancellation), the model adopts the choice in the
store's records if it is a legal one.
"""

import re
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

from anyworker.stores.records import (
    EXPIRY_ERROR,
    MAX_ERROR_COUNT,
    MAX_LEASE_DOUBLINGS,
    NEVER,
    STATES,
    UNFINISHED_STATES,
    HistoryEntry,
    JobRecord,
    Settlement,
)
from anyworker.stores.requests import AddResult, ClaimResult, HistoryPage, JobPage, QueueStatus

# A run is shorter than this. Every duration is either far longer, or has elapsed by the next request.
TOLERANCE_MS = 60_000
ALL_PARTS = ("data", "result", "errors", "history")
CLAIMED_PARTS = ("data", "errors")


@dataclass
class ModelLease:
    token: str
    expires_at: int
    is_revoked: bool = False
    is_isolated: bool = False


@dataclass
class ModelJob:
    id: str
    type: str
    priority: int
    sequence: int
    max_attempts: int
    timeout_ms: int | None
    keep_ms: int | None
    is_count_exempt: bool
    concurrency_key: str | None
    headers: str | None
    parent_id: str | None
    created_at: int
    due_at: int
    data: str
    state: str = "waiting"
    attempts: int = 0
    run_count: int = 0
    expiry_count: int = 0
    started_at: int | None = None
    finished_at: int | None = None
    progress: str | None = None
    result: str | None = None
    errors: tuple = ()
    history: tuple = ()
    lease: ModelLease | None = None
    child_count: int = 0
    child_permille: int = 0
    own_permille: int = 0
    reported_permille: int = 0  # Its share of its parent's `child_permille`.
    suspension: Settlement | None = None

    def to_record(self, parts=()):
        omitted = set(ALL_PARTS) - set(parts)
        values = vars(self) | {"is_leased": self.lease is not None, "history_length": len(self.history)}
        return JobRecord(**{name: values[name] for name in JobRecord._fields if name not in omitted})

    def append_error(self, error):
        self.errors = (*self.errors, error)[-MAX_ERROR_COUNT:]

    def get_permille(self):
        if self.state not in UNFINISHED_STATES:
            return 1000
        return self.child_permille // self.child_count if self.child_count else self.own_permille

    def count_steps(self):
        return sum(entry.kind == "step" for entry in self.history)

    def should_wake(self):
        read_length, wake_length = self.suspension.read_length, self.suspension.wake_length
        if wake_length is not None and len(self.history) >= wake_length:
            return True
        return any(
            kind == "signal" or (kind == "child" and text.split(" ")[1] != "completed")
            for kind, text in self.history[read_length:]
        )


def get_position(job):
    return job.to_record().position


class QueueModel:
    def __init__(self):
        self.jobs = {}
        self.owners = {}  # Job ids by concurrency key.
        self.metadata = {}
        self.rate_starts = defaultdict(list)
        self.is_paused = False
        self.now = int(time.time() * 1000) - 1000  # The latest time in any record.
        self._store_records = {}

    def apply(self, request, store_records):
        """Returns the expected result. `store_records` has the store's jobs after the request, by id."""
        self._store_records = store_records
        result = getattr(self, re.sub("[A-Z]", r"_\g<0>", type(request).__name__).lower())(request)
        for job in self.jobs.values():
            self.now = max(self.now, job.created_at, job.started_at or 0, job.finished_at or 0)
        return result

    # The store's choices

    def _adopt(self, job_id, field_name, minimum, maximum=float("inf")):
        value = getattr(self._store_records.get(job_id), field_name, None)
        return value if value is not None and minimum <= value <= maximum else minimum

    def _adopt_time(self, job_id, field_name, delay_ms=0):
        return self._adopt(job_id, field_name, self.now + delay_ms, self.now + delay_ms + TOLERANCE_MS)

    def _delete_any(self, candidates, limit):
        chosen = sorted(candidates, key=lambda job: job.id in self._store_records)[:limit]
        for job in chosen:
            del self.jobs[job.id]
        with self._adopt_entry_order(*self.jobs.values()):
            for job in chosen:
                if job.state in UNFINISHED_STATES:
                    job.state = "cancelled"
                    self._report_outcome(job)
        self._update_owners()
        return len(chosen)

    @contextmanager
    def _adopt_entry_order(self, *jobs):
        """The entries that the block appends to the histories of `jobs` may be in any order."""
        starts = [len(job.history) for job in jobs]
        yield
        for job, start in zip(jobs, starts, strict=True):
            stored = getattr(self._store_records.get(job.id), "history", ())[start : len(job.history)]
            if sorted(stored) == sorted(job.history[start:]):
                job.history = (*job.history[:start], *stored)

    # Parents and children

    def get_parent(self, job):
        parent = self.jobs.get(job.parent_id)
        return parent if parent and parent.sequence < job.sequence else None

    def _append_entry(self, job, kind, text=""):
        job.history = (*job.history, HistoryEntry(kind, text))
        if job.state == "delayed" and job.suspension and job.should_wake():
            self._wake(job)

    def _wake(self, job):
        job.state, job.due_at = "waiting", self._adopt_time(job.id, "due_at")

    def _report_permille(self, job):
        if parent := self.get_parent(job):
            parent.child_permille += job.get_permille() - job.reported_permille
            job.reported_permille = job.get_permille()
            self._report_permille(parent)

    def _report_outcome(self, job, detail=None):
        if (parent := self.get_parent(job)) and parent.state != "completed":
            self._append_entry(parent, "child", f"{job.id} {job.state} {detail or ''}")
        self._report_permille(job)

    def _cancel(self, job):
        self._finish(job, "cancelled")
        if job.lease:
            job.lease.is_revoked = True

    def _cancel_descendants(self, job):
        with self._adopt_entry_order(job):
            for child in self.jobs.values():
                if child.parent_id == job.id and child.sequence > job.sequence:
                    if child.state in UNFINISHED_STATES:
                        self._cancel(child)
                    self._cancel_descendants(child)

    def _retry(self, job):
        if job.state not in ("failed", "cancelled"):
            return False
        job.state = "running" if job.lease else "waiting"
        job.attempts, job.expiry_count, job.finished_at = 0, 0, None
        if job.history:
            self._append_entry(job, "retry")
        self._report_permille(job)
        self._update_owners()
        return True

    def _add_child(self, parent, options, job_id, data):
        old = self.jobs.get(job_id)
        if old and self.get_parent(old) is parent:
            self._retry(old)
        elif not old or old.state in ("failed", "cancelled"):
            self._add(options, job_id, data, self._adopt_time(job_id, "created_at"), parent.id)
            parent.child_count += 1
            self._report_permille(parent)
        elif old.state == "completed":
            self._append_entry(parent, "child", f"{job_id} completed {old.result or ''}")
        else:
            self._append_entry(parent, "child", f"{job_id} taken ")

    # Shared rules

    def _add(self, options, job_id, data, created_at, parent_id=None):
        old, values = self.jobs.get(job_id), options._asdict()
        delay_ms = values.pop("delay_ms")
        sequences = [job.sequence for job in self.jobs.values() if job is not old]
        job = self.jobs[job_id] = ModelJob(
            job_id,
            sequence=self._adopt(job_id, "sequence", max(sequences, default=-1) + 1),
            parent_id=parent_id,
            created_at=created_at,
            due_at=created_at + delay_ms,
            data=data,
            state="delayed" if delay_ms else "waiting",
            **values,
        )
        if old and old.lease:
            job.state, job.lease = "running", old.lease
        self._update_owners()

    def _has_elapsed(self, timestamp):
        return timestamp <= self.now + TOLERANCE_MS

    def _get_jobs_in(self, *states):
        return sorted((job for job in self.jobs.values() if job.state in states), key=get_position)

    def _get_leased_job(self, job_id, token):
        job = self.jobs.get(job_id)
        return job if job and job.lease and job.lease.token == token else None

    def _get_validly_leased_job(self, lease):
        job = self._get_leased_job(*lease)
        return job if job and not job.lease.is_revoked else None

    def _get_lease_end(self, job, lease_ms):
        return self.now + lease_ms * 2 ** min(job.expiry_count, MAX_LEASE_DOUBLINGS)

    def _update_owners(self):
        for key, job_id in list(self.owners.items()):
            job = self.jobs.get(job_id)
            if not job or job.concurrency_key != key or not (job.state in UNFINISHED_STATES or job.lease):
                del self.owners[key]
        for job in sorted(self._get_jobs_in(*UNFINISHED_STATES), key=lambda job: job.sequence):
            if job.concurrency_key is not None:
                self.owners.setdefault(job.concurrency_key, job.id)

    def _finish(self, job, state, detail=None):
        job.state, job.finished_at = state, self._adopt_time(job.id, "finished_at")
        if job.history and state != "completed":
            self._append_entry(job, "stop")
        self._report_outcome(job, detail)

    def _enqueue(self, job, delay_ms):
        job.state = "delayed" if delay_ms else "waiting"
        if delay_ms:
            job.due_at = self._adopt_time(job.id, "due_at", delay_ms)

    def _end_delays(self):
        for job in self._get_jobs_in("delayed"):
            if self._has_elapsed(job.due_at):
                job.state = "waiting"

    def _end_lease(self, job):
        """Returns False if the lease was revoked, in which case nothing else happens to the job."""
        lease, job.lease, job.suspension = job.lease, None, None
        if lease.is_revoked and job.state == "running":
            job.state = "waiting"
        return not lease.is_revoked

    # Settlements and claims

    def _settle(self, job, settlement):
        outcome = settlement.outcome
        if settlement.error is not None:
            job.append_error(settlement.error)
        if settlement.clears_history:
            job.history = ()
        if outcome in ("retry", "release", "unclaim", "suspend"):
            job.attempts -= 1
        if outcome in ("release", "unclaim"):
            job.state = "waiting"
            job.run_count -= outcome == "unclaim"
            return
        job.expiry_count = 0
        if outcome == "complete":
            job.result = settlement.result
            self._finish(job, "completed", settlement.result)
        elif outcome == "drop":
            self._finish(job, "cancelled")
            self._cancel_descendants(job)
        elif outcome == "suspend":
            self._suspend(job, settlement)
        elif outcome == "fail" and (settlement.delay_ms is None or job.attempts >= job.max_attempts):
            self._finish(job, "failed", settlement.error)
        else:
            self._enqueue(job, settlement.delay_ms)

    def _suspend(self, job, settlement):
        job.suspension = settlement
        if settlement.delay_ms == 0 or job.should_wake():
            self._wake(job)
        elif settlement.delay_ms is None:
            job.state, job.due_at = "delayed", NEVER
        else:
            self._enqueue(job, settlement.delay_ms)

    def _expire_lease(self, job):
        is_isolated = job.lease.is_isolated
        if not self._end_lease(job):
            return
        job.expiry_count += 1
        job.state = "waiting"
        if not is_isolated:
            job.attempts -= 1
            return
        job.append_error(EXPIRY_ERROR)
        if job.attempts >= job.max_attempts or job.expiry_count > job.max_attempts:
            job.attempts = job.max_attempts
            self._finish(job, "failed", EXPIRY_ERROR)

    def _get_claimable_jobs(self, claim):
        return [
            job
            for job in self._get_jobs_in("waiting")
            if claim.types is None or job.type in claim.types
            if job.concurrency_key is None or self.owners[job.concurrency_key] == job.id
        ]

    def _get_exhausted_rates(self, claim, job):
        rates = [rate for rate in claim.rates if rate.type == job.type]
        return [rate for rate in rates if len(self.rate_starts[rate.name]) >= rate.limit]

    def _start(self, job, claim):
        job.state, job.started_at = "running", self._adopt_time(job.id, "started_at")
        job.attempts += 1
        job.run_count += 1
        job.lease = ModelLease(claim.token, self._get_lease_end(job, claim.lease_ms))
        for rate in claim.rates:
            if rate.type == job.type:
                self.rate_starts[rate.name].append(job.started_at)

    def _claim(self, claim):
        self._end_delays()
        with self._adopt_entry_order(*self.jobs.values()):
            for job in self.jobs.values():
                if job.lease and self._has_elapsed(job.lease.expires_at):
                    self._expire_lease(job)
        self._update_owners()
        started = []
        for job in self._get_claimable_jobs(claim):
            if len(started) < claim.limit and not self._get_exhausted_rates(claim, job):
                self._start(job, claim)
                started.append(job.to_record(CLAIMED_PARTS))
        if len(started) == claim.limit:
            return ClaimResult([], started)
        rate_ends = [
            self.rate_starts[rate.name][-rate.limit] + rate.period_ms
            for job in self._get_claimable_jobs(claim)
            for rate in self._get_exhausted_rates(claim, job)
        ]
        delay_ends = [job.due_at for job in self._get_jobs_in("delayed")]
        lease_ends = [job.lease.expires_at for job in self.jobs.values() if job.lease]
        ends = [*rate_ends, *delay_ends, *lease_ends]
        return ClaimResult([], started, min(ends) - self.now if ends else None, bool(rate_ends))

    def _get_repeated_jobs(self, claim):
        jobs = [job for job in self.jobs.values() if self._get_leased_job(job.id, claim.token)]
        jobs.sort(key=lambda job: (-job.priority, job.sequence))
        return [job.to_record(CLAIMED_PARTS) for job in jobs if not job.lease.is_revoked]

    # One method for each request

    def _add_jobs(self, request):
        created_at, existing_ids = None, []
        for job_id, data in request.data_by_id.items():
            old = self.jobs.get(job_id)
            if old and not (request.may_replace and old.state in ("failed", "cancelled")):
                existing_ids.append(job_id)
            else:
                created_at = created_at or self._adopt_time(job_id, "created_at")
                self._add(request.options, job_id, data, created_at)
        return AddResult(created_at, existing_ids)

    def _settle_and_claim(self, request):
        refused_ids, claim = [], request.claim
        for settlement in request.settlements:
            if not (job := self._get_leased_job(settlement.id, settlement.token)):
                refused_ids.append(settlement.id)
            elif self._end_lease(job):
                self._settle(job, settlement)
            self._update_owners()
        if claim is None or self.is_paused:
            return ClaimResult(refused_ids, [])
        if claim.is_repeat and (jobs := self._get_repeated_jobs(claim)):
            return ClaimResult(refused_ids, jobs, 0 if len(jobs) < claim.limit else None)
        return self._claim(claim)._replace(refused_ids=refused_ids)

    def _update_job(self, request):
        if not (job := self._get_validly_leased_job(request.lease)):
            return False
        if request.progress is not None:
            job.progress = request.progress
        if request.permille is not None:
            job.own_permille = request.permille
            self._report_permille(job)
        job.lease.is_isolated |= request.is_isolated
        return True

    def _sync_history(self, request):
        if not (job := self._get_validly_leased_job(request.lease)):
            return None
        if request.step is not None and request.step_count == job.count_steps():
            job.expiry_count, job.lease.is_isolated = 0, False
            self._append_entry(job, "step", request.step)
            for options, data_by_id in request.children:
                for job_id, data in data_by_id.items():
                    self._add_child(job, options, job_id, data)
        return HistoryPage(job.history[request.start :], len(job.history))

    def _send_signal(self, request):
        if not (job := self.jobs.get(request.id)):
            return "missing"
        if job.state not in UNFINISHED_STATES:
            return "finished"
        self._append_entry(job, "signal", request.text)
        return "sent"

    def _renew_leases(self, request):
        statuses = []
        for lease in request.leases:
            if job := self._get_leased_job(*lease):
                job.lease.expires_at = self._get_lease_end(job, request.lease_ms)
            statuses.append("lost" if not job else "revoked" if job.lease.is_revoked else "valid")
        return statuses

    def _get_jobs(self, request):
        return [job and job.to_record(request.parts) for job in map(self.jobs.get, request.ids)]

    def _list_jobs(self, request):
        jobs = [job for job in self._get_jobs_in(request.state) if request.type in (None, job.type)]
        if request.is_descending:
            jobs = [job for job in jobs[::-1] if not request.after or get_position(job) < request.after]
        elif request.after:
            jobs = [job for job in jobs if get_position(job) > request.after]
        return JobPage([job.to_record(request.parts) for job in jobs[: request.limit]], False)

    def _count_jobs(self, request):
        self._end_delays()
        return QueueStatus({state: len(self._get_jobs_in(state)) for state in STATES}, self.is_paused)

    def _cancel_job(self, request):
        job = self.jobs.get(request.id)
        if not job or job.state not in UNFINISHED_STATES:
            return False
        self._cancel(job)
        self._cancel_descendants(job)
        self._update_owners()
        return True

    def _retry_job(self, request):
        return request.id in self.jobs and self._retry(self.jobs[request.id])

    def _remove_job(self, request):
        if job := self.jobs.get(request.id):
            self._delete_any([job], 1)
            self._cancel_descendants(job)
            self._update_owners()
        return job is not None

    def _purge_jobs(self, request):
        return self._delete_any(self._get_jobs_in(request.state), request.limit)

    def _prune_jobs(self, request):
        def is_expired(job):
            keep_ms = request.keep_ms if job.keep_ms is None else job.keep_ms
            return not job.lease and keep_ms is not None and self._has_elapsed(job.finished_at + keep_ms)

        states = ("completed", "cancelled")
        count = self._delete_any(filter(is_expired, self._get_jobs_in(*states)), request.limit)
        if request.keep_count is None:
            return count
        excess = []
        for state in states:
            counted = [job for job in self._get_jobs_in(state) if not job.lease and not job.is_count_exempt]
            excess += counted[::-1][request.keep_count :]
        return count + self._delete_any(excess, request.limit - count)

    def _set_paused(self, request):
        self.is_paused = request.is_paused

    def _swap_metadata(self, request):
        key = request.kind, request.name
        if self.metadata.get(key) == request.expected:
            self.metadata[key] = request.value
        return self.metadata.get(key)
