"""The state scheduler, with simulated workers and a model to compare them with.

A state is the tuple of the indexes of the commands that made it. The model is one list, to which each
command that succeeds is appended.
"""

from collections import deque
from dataclasses import dataclass
from itertools import count
from math import inf
from weakref import WeakSet

from simulated_pool import JOB_SECONDS, OUTCOMES, TOKEN_PIPE, SimulatedJob, SimulatedPool, SimulatedWorker

from anyworker.errors import StartupError, Superseded, WorkerLost
from anyworker.pool.supervisor import MAX_START_ATTEMPTS, Outcome, StartWorker
from anyworker.state.history import MIN_LOG_BYTES, Divergence, Encoded, History
from anyworker.state.scheduler import (
    CLEANUP_GRACE_SECONDS,
    MAINTENANCE_STEPS,
    MAX_RESTORE_ATTEMPTS,
    ScheduledCall,
    StateScheduler,
    Step,
)

HALF_CHANGED = ("half changed",)


class SimulatedCall(SimulatedJob, ScheduledCall):
    is_command = False
    mutates_state = False  # Of a query.
    release_seconds = ()  # How long each of its releases takes.
    hangs_in_cleanup = False
    payload = None
    divergent_offset = None  # Of a replay: the offset of the first command that diverges.
    end_time = 0.0
    failed_restore_count = 0

    def __init__(self, call_index, behavior, estimate):
        # Threads draw sequence numbers outside the lock, so these do not give the order of submission.
        super().__init__(call_index ^ 1, behavior, estimate)
        self.name, self.call_index = f"call {call_index}", call_index


@dataclass
class LiveQuery:
    call: SimulatedCall
    handle: int
    release_seconds: deque
    wake_time: float = inf


class SimulatedReplica(SimulatedWorker):
    def __init__(self, *args):
        super().__init__(*args)
        self.state, self.backup = (), None
        self.is_dirty = False
        self.query = None
        self.released = {}
        self._handles = count(1)
        # The caller's side: what it has been told.
        self.reported_released = {}
        self.reported_resumable = set()

    def _advance(self):
        return super()._advance() | (not self.is_dead and self._wake_queries())

    def _wake_queries(self):
        woken = [query for query in self.released.values() if query.wake_time <= self.now]
        for query in reversed(woken):
            query.wake_time = inf
            self._send("resumable", query.handle)
        return bool(woken)

    def _start_job(self, call):
        if self.is_stopped:  # The caller may have reused the call, and ignores this worker.
            self.is_dead = True
        elif call.step is Step.QUERY:
            self.query = LiveQuery(call, next(self._handles), deque(call.release_seconds))
        elif call.step in (Step.RESUME, Step.CANCEL):
            self.query = self.released.pop(call.handle)
            assert self.query.call is call
        else:
            assert not self.released, "the state changed under a live query"
            assert call.run_count == 1, "a command ran twice"

    def _finish_job(self):
        call, query, observed_state = self.running, self.query, self.state
        if self.now < call.end_time or (call.step is Step.CANCEL and call.hangs_in_cleanup):
            return False
        self.is_dirty |= call.mutates_state
        if call.step is Step.CANCEL:
            outcome = Outcome.RAISED
        elif query and query.release_seconds:
            outcome = Outcome.SUSPENDED
            query.wake_time = self.now + query.release_seconds.popleft()
            self.released[query.handle] = query
            self._wake_queries()
        elif call.behavior in OUTCOMES:
            outcome = OUTCOMES[call.behavior]
            if not query:
                self._change_state(call)
        else:
            return super()._finish_job()
        self._send_result(outcome, observed_state, query and query.handle)
        self.query = None
        return True

    def _change_state(self, call):
        if call.behavior == "raises":
            if call.divergent_offset is not None:
                self._send("diverged", len(self.state) + call.divergent_offset + 1)
            self.state = HALF_CHANGED
            return
        backup, self.backup = self.backup, self.state if call.step is Step.RELOAD else None
        if call.step is Step.RECOVER:
            self.state, self.is_dirty = backup if call.payload else self.state, False
        elif call.step in (Step.LOAD, Step.RELOAD):
            self.state, self.is_dirty = call.payload, False
        elif call.step is Step.REPLAY:
            self.state += tuple(call.payload)
        elif call.step is Step.COMMAND:
            self.state += (call.call_index,)
        if call.step in (Step.CHECKPOINT, Step.RECOVER) or (call.is_command and not call.log_entry):
            assert not self.is_dirty, "a query's mutation was encoded"
            self._send("state", Encoded(self.state, 1, 0))


class SimulatedStateWorker(SimulatedPool):
    worker_class = SimulatedReplica

    def __init__(self, limit, capabilities=TOKEN_PIPE, is_graceful=True, random=None):
        super().__init__(limit, capabilities, random=random)
        self.scheduler = StateScheduler(limit, capabilities, is_graceful, History(), self._create_maintenance)
        self.is_graceful = is_graceful
        self.model = []
        self.segments = WeakSet()
        self.maintenance_steps = []  # Of every maintenance job so far.
        self.maintenance_behaviors = deque()  # Of the next ones.
        self.maintenance_seconds = {}  # By step.
        self.can_checkpoint = True
        self.divergent_indexes = set()  # Of the commands whose every replay fails.
        self._has_checkpoint_failed = False
        self._logged_command_count = 0
        self.command()  # The one that builds the state.
        self.drain()

    def get_commands(self):
        return [call for call in self.jobs if call.is_command]

    # The caller

    def query(self, behavior="returns", **attributes):
        call = SimulatedCall(self.submitted_count, behavior, self.short_estimate)
        vars(call).update(attributes)
        return self._submit(call)

    def command(self, behavior="returns", logged_bytes=None, diverges=False):
        """With "not serializable", it runs to its end, but its result cannot be encoded."""
        call = SimulatedCall(self.submitted_count, behavior, self.short_estimate)
        call.is_command, call.step, call.is_supersedable = True, Step.COMMAND, False
        if logged_bytes:
            call.log_entry = Encoded(call.call_index, logged_bytes, 0)
        if diverges:
            self.divergent_indexes.add(call.call_index)
        for query in self.jobs:
            if query.is_supersedable:
                query.is_cancelled, query.expected_error = True, Superseded
                query.stop_time = inf if self.is_graceful else self.now
        self._submit(call)
        assert not any(each.is_supersedable for each in self.jobs), "a query outlived a command"
        return call

    def cancel(self, call, grace=0):
        if call.outcome is None and not (call.is_command and call.worker_id is not None):
            call.is_settled |= call.is_command  # As `StateCall.try_cancel` does.
            super().cancel(call, grace)

    def _create_maintenance(self, step, payload):
        behavior = self.maintenance_behaviors.popleft() if self.maintenance_behaviors else "returns"
        self.maintenance_steps.append(step)
        if step is Step.CHECKPOINT:
            assert self.maintenance_steps.count(step) <= self._logged_command_count, "checkpoints never end"
            behavior = behavior if self.can_checkpoint else "raises"
        job = SimulatedCall(-1, behavior, self.short_estimate)
        if step is Step.REPLAY and (divergent := self.divergent_indexes.intersection(payload)):
            job.behavior, job.divergent_offset = "raises", payload.index(min(divergent))
        job.payload, job.end_time = payload, self.now + self.maintenance_seconds.get(step, 0)
        return job

    # The backend

    def _deliver_message(self, worker, record, kind, delivery_id, *details):
        if kind == "resumable":
            worker.reported_resumable.add(*details)
            self.scheduler.handle_resumable(worker.id, *details)
        elif kind == "diverged":
            record.jobs[0].divergence = Divergence(*details, "diverged")
        elif kind == "state":
            (record.jobs[0].new_state,) = details
        else:
            super()._deliver_message(worker, record, kind, delivery_id, *details)

    def _deliver_result(self, record, delivery_id, call, outcome, observed_state, handle):
        assert call is record.jobs[0], "a result is misassigned"
        if outcome is Outcome.SUSPENDED:
            call.handle = handle
            self.workers[record.id].reported_released[handle] = call
        elif outcome is not Outcome.RETURNED:
            self._count_maintenance_failure(call)
        settled = self.supervisor.handle_result(record, delivery_id, outcome, JOB_SECONDS, self.now)
        if call.step in MAINTENANCE_STEPS:
            if settled and settled is not call:
                assert settled.failed_restore_count >= MAX_RESTORE_ATTEMPTS
                self._settle(settled, "no state")
            return
        assert settled is (None if call.is_cancelled or outcome is Outcome.SUSPENDED else call)
        if settled:
            expected_state = tuple(index for index in self.model if index < call.call_index)
            assert observed_state == expected_state, "a call saw the wrong version"
            if call.is_command and outcome is Outcome.RETURNED:
                self.model.append(call.call_index)
                self._logged_command_count += bool(call.log_entry)
            self._settle(call, call.behavior)

    def _deliver_death(self, worker, record):
        if not worker.assigned:  # Then only a released query can have killed it.
            for call in worker.reported_released.values():
                self._expect_failure(call, WorkerLost)
        super()._deliver_death(worker, record)

    def _expect_failure(self, call, error_type):
        super()._expect_failure(call, error_type)
        self._count_maintenance_failure(call)

    def _count_maintenance_failure(self, job):
        if job.divergence and job.divergence.version_number > self.scheduler.history.segment.base:
            return
        if call := job.needed_by:
            call.failed_restore_count += 1
            assert call.failed_restore_count < MAX_RESTORE_ATTEMPTS + 2 * self.supervisor.limit
        elif job.step in MAINTENANCE_STEPS:
            self._has_checkpoint_failed = True

    # The supervisor's actions

    def _check_plan(self, actions):
        self.segments.add(self.scheduler.history.segment)
        worker_count = len(self.supervisor.workers)
        if worker_count > 1 and any(type(action) is StartWorker for action in actions):
            assert all(call.is_settled for call in self.get_commands()), "a worker started during a command"
            # A cancelled query counts while it occupies a worker.
            calls = {
                *self.jobs,
                *(job for job in self._get_placed_jobs() if job.step not in MAINTENANCE_STEPS),
            }
            assert worker_count <= len(calls), "a worker started with no call for it"

    def _check_batch(self, worker, calls):
        first = calls[0]
        if handles := self._get_resumable_handles(worker):
            assert calls == [worker.reported_released.pop(handles[0])], "the earliest resume did not go first"
            assert first.step is (Step.CANCEL if first.is_cancelled else Step.RESUME)
            first.stop_time = max(first.stop_time, self.now + CLEANUP_GRACE_SECONDS)
        elif first.step not in MAINTENANCE_STEPS:
            assert first.step in (Step.QUERY, Step.COMMAND), "a query was resumed too early"
            assert not any(call.outcome for call in calls), "a settled call was sent"
            earlier = [call for call in self.get_commands() if call.call_index < calls[-1].call_index]
            assert not earlier, "a call did not wait for a command"
        if len(calls) > 1:
            assert self.capabilities.can_prefetch
            assert not worker.reported_released
            assert all(call.step is Step.QUERY for call in calls)
        if first.is_command:
            self._check_log_size()
        worker.reported_resumable.difference_update(handles[:1])

    def _get_placed_jobs(self):
        """Those that are assigned to a worker, or released on one."""
        jobs = [job for record in self.supervisor.workers.values() for job in record.jobs]
        for worker_id in self.supervisor.workers:
            jobs += self.scheduler.get_replica(worker_id).released.values()
        return jobs

    def _get_resumable_handles(self, worker):
        released = worker.reported_released.items()
        return sorted(key for key, call in released if call.is_cancelled or key in worker.reported_resumable)

    def _check_log_size(self):
        jobs = self._get_placed_jobs()
        is_checkpoint_running = any(job.step in MAINTENANCE_STEPS and not job.needed_by for job in jobs)
        if not (self._has_checkpoint_failed or is_checkpoint_running):
            assert sum(entry.size for entry in self.scheduler.history.segment.log) <= MIN_LOG_BYTES

    def _fail(self, call, error):
        if call.step in MAINTENANCE_STEPS:
            assert type(error) is call.expected_error
        elif call.expected_error is Superseded:
            assert type(error) is Superseded
            self._settle(call, Superseded)
        elif type(error) is WorkerLost and call.failed_restore_count >= MAX_RESTORE_ATTEMPTS:
            self._settle(call, WorkerLost)
        elif type(error) is StartupError and str(error).startswith("diverged"):
            self._settle(call, "state lost")
        else:
            super()._fail(call, error)

    def _settle(self, call, outcome):
        assert call.is_cancelled or call.worker_id is None, "a call failed while a worker had it"
        super()._settle(call, outcome)

    # Invariants

    def _check_scheduler(self):
        supervisor, history = self.supervisor, self.scheduler.history
        records = supervisor.workers.values()
        assert history.newest.number == len(self.model)
        needed_count = 1 if self.get_commands() else min(supervisor.limit, len(self.jobs))
        assert len(records) >= needed_count or self.failed_start_count >= MAX_START_ATTEMPTS

        placed = self._get_placed_jobs()
        idle_workers = [self.workers[each.id] for each in records if each.is_ready and not each.jobs]
        if records and len(idle_workers) == len(records) and not (placed or self.jobs):
            self._check_segments()
        placed_count = sum(job.step not in MAINTENANCE_STEPS and not job.is_settled for job in placed)
        assert placed_count + supervisor.queue.count_runnable() == len(self.jobs), (
            "a call is lost or duplicated"
        )
        assert not any(map(self._get_resumable_handles, idle_workers)), (
            "a resume waits while its worker idles"
        )
        if self.divergent_indexes:  # Calls may wait for a recovery.
            return
        if supervisor.queue.count_runnable(1) and not all(each.reported_released for each in idle_workers):
            assert any(job.is_command or job.needed_by for job in placed), "a call waits while a worker idles"

    def _check_segments(self):
        """Simulated workers refer to the caller's calls, so those with stale batches are not counted."""
        if not self.stopped_workers and not any(each.inbox or each.batch for each in self.workers.values()):
            assert list(self.segments) == [self.scheduler.history.segment], "an old version is retained"
