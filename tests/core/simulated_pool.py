"""The pool's scheduler, with models of the engine, the backends and the workers' runner.

Nothing advances until a test calls it, so the test decides every delay. The model keeps its own record of
deliveries and failures, and asserts that each of the supervisor's actions is justified by that record.
"""

from collections import deque
from math import inf
from random import Random

from anyworker.duration import DurationEstimate
from anyworker.errors import JobTimeout, StartupError, WorkerLost
from anyworker.pool.priority_queue import JobOptions, ScheduledJob
from anyworker.pool.scheduler import PoolScheduler
from anyworker.pool.supervisor import (
    BYSTANDER_GRACE_SECONDS,
    MAX_BATCH_BYTES,
    MAX_START_ATTEMPTS,
    FailJob,
    KillWorker,
    Outcome,
    RevokeJobs,
    SendJobs,
    StartWorker,
    StopWorker,
)
from anyworker.worker.protocol import MAX_BATCH_OVERRUN_SECONDS, Capabilities

TOKEN_PIPE = Capabilities(True, True, True)
ATOMICS = Capabilities(True, True, False)
PLAIN_PAGE = Capabilities(True, False, False)
NO_PREFETCH = Capabilities(False, False, False)
BACKENDS = {"pipe": TOKEN_PIPE, "atomics": ATOMICS, "plain_page": PLAIN_PAGE, "no_prefetch": NO_PREFETCH}

JOB_SECONDS = 0.0001
OUTCOMES = {
    "returns": Outcome.RETURNED,
    "raises": Outcome.RAISED,
    "not serializable": Outcome.NOT_SERIALIZABLE,
}


class SimulatedJob(ScheduledJob):
    """`behavior` is how each run ends: "hangs", "crashes", or a key of `OUTCOMES`."""

    reports_progress = False
    run_count = 0
    expected_failure_count = 0
    expected_error = None  # The type of the only error that it may fail with now.
    is_redelivered = False
    is_cancelled = False
    stop_time = inf  # From when a kill may stop it.
    outcome = None

    def __init__(self, sequence_number, behavior="returns", estimate=None, size=1, **options):
        self.name = f"job {sequence_number}"
        self.sequence_number = sequence_number
        self.behavior = behavior
        self.estimate = estimate or DurationEstimate()
        self.size = size
        self.options = JobOptions(**options)

    @property
    def sort_key(self):
        return -self.options.priority, self.sequence_number


class SimulatedWorker:
    def __init__(self, worker_id, capabilities, random):
        self.id = worker_id
        self.capabilities = capabilities
        self.is_booted = self.is_dead = self.is_stopped = False
        self.steps_until_death = inf  # Finite once it has been killed.
        self.inbox = deque()
        self.outbox = deque()
        self.running = None
        self.run_count = 0
        self.tokens = deque()  # The delivery ids that can be claimed.
        self._last_token = 0
        self.batch = deque()
        self._delivery_id = 0
        self._return_time = inf
        self._clock_offset = random.uniform(-1000, 1000)
        self._clock_rate = random.choice([0, 0.5, 1, 1, 30])
        # The caller's side of the connection. Times are by the caller's clock.
        self.assigned = {}  # By delivery id: sent, and neither reported, revoked nor returned.
        self.next_delivery_id = 1
        self.send_time = self.last_event_time = 0.0
        self.timeout_time = inf

    def send_jobs(self, jobs, first_id):
        assert first_id == self.next_delivery_id
        self.assigned = dict(enumerate(jobs, first_id))
        self.next_delivery_id += len(jobs)
        self.tokens += self.assigned
        self.inbox.append(deque(self.assigned.items()))

    def revoke(self):
        assert self.capabilities.can_revoke
        first_id = self.tokens[0] if self.tokens else self.next_delivery_id
        self.tokens.clear()
        self.unassign(first_id, self.next_delivery_id)
        return first_id

    def unassign(self, first_id, end_id):
        self.assigned = {key: job for key, job in self.assigned.items() if not first_id <= key < end_id}

    def step(self, now):
        """Returns whether anything changed."""
        if self.is_dead:
            return False
        self.steps_until_death -= 1
        if self.steps_until_death < 0:
            self.is_dead = True
            return True
        self.now = now
        return self._advance() or self.steps_until_death < inf

    def _advance(self):
        if not self.is_booted:
            self.is_booted = True
            self._send("ready")
        elif self.running:
            return self._finish_job()
        elif self.batch:
            self._delivery_id, job = self.batch.popleft()
            if self._claim(self._delivery_id):
                assert self.assigned.get(self._delivery_id) is job, "a revoked job started"
                self.running = job
                self.run_count += 1
                job.run_count += 1
                self._start_job(job)
            else:
                self.batch.clear()
        elif self.inbox:
            self.batch = self.inbox.popleft()
            self._return_time = self._read_clock() + MAX_BATCH_OVERRUN_SECONDS
        else:
            return False
        return True

    def _read_clock(self):
        return self._clock_offset + self._clock_rate * self.now

    def _send(self, kind, *details):
        self.outbox.append((kind, self._delivery_id, *details))

    def _claim(self, delivery_id):
        """A pipe cannot be peeked at, so a worker with a revoked batch may take the next batch's token."""
        can_peek = self.capabilities != TOKEN_PIPE
        while self._last_token < delivery_id and self.tokens:
            if can_peek and self.tokens[0] > delivery_id:
                break
            self._last_token = self.tokens.popleft()
        return self._last_token == delivery_id

    def _start_job(self, job):
        assert job.run_count <= 1 + job.options.retries, "a job ran more often than its retries allow"
        if job.options.timeout:
            self._send("started")
        if job.reports_progress and not self.capabilities.can_revoke:
            self._return_remaining_jobs()

    def _finish_job(self):
        if self.running.behavior == "hangs":
            return False
        if self.running.behavior == "crashes":
            self.is_dead = True
        else:
            self._send_result(OUTCOMES[self.running.behavior])
        return True

    def _send_result(self, outcome, *details):
        if self._read_clock() > self._return_time or outcome is Outcome.SUSPENDED:
            self._return_remaining_jobs()
        self._send("result", self.running, outcome, *details)
        self.running = None

    def _return_remaining_jobs(self):
        if self.batch:
            self._send("returned", self.batch[-1][0] + 1)
            self.batch.clear()


class SimulatedPool:
    worker_class = SimulatedWorker

    def __init__(self, limit, capabilities=TOKEN_PIPE, max_jobs=inf, idle_timeout=inf, random=None):
        self.scheduler = PoolScheduler(limit, capabilities, max_jobs, idle_timeout)
        self.capabilities = capabilities
        self.idle_timeout = idle_timeout
        self.random = random or Random(0)
        self.max_racing_steps = 0  # How far a worker may get between a decision and its effect.
        self.now = 0.0
        self.timer_time = inf
        self.jobs = []  # The unsettled ones.
        self.workers = {}
        self.stopped_workers = []  # Their kill has not taken effect yet.
        self.paused_after = inf
        self.submitted_count = self.failed_start_count = 0
        self.short_estimate = DurationEstimate(JOB_SECONDS)

    @property
    def supervisor(self):
        return self.scheduler.supervisor

    def get_waiting_jobs(self):
        return [
            job for job in self.jobs if job.worker_id is None and job.sequence_number <= self.paused_after
        ]

    # The caller

    def submit(self, behavior="returns", has_estimate=True, reports_progress=False, **options):
        estimate = self.short_estimate if has_estimate else None
        job = SimulatedJob(self.submitted_count, behavior, estimate, **options)
        job.reports_progress = reports_progress
        return self._submit(job)

    def _submit(self, job):
        self.submitted_count += 1
        self.jobs.append(job)
        if self.scheduler.submit(job, self.now):
            self._perform_actions()
        return job

    def cancel(self, job, grace=0):
        if job.outcome is None:
            job.is_cancelled, job.stop_time = True, self.now + grace
            self._settle(job, "cancelled")
        self.scheduler.cancel(job, self.now, grace)
        self._perform_actions()

    def pause(self):
        self.paused_after = min(self.paused_after, self.submitted_count - 1)
        self.scheduler.pause(self.submitted_count - 1)

    def resume(self):
        self.paused_after = inf
        self.scheduler.resume()
        self._perform_actions()

    def start_all(self):
        self.supervisor.target_count = self.supervisor.limit
        self._perform_actions()

    def terminate(self):
        self.supervisor.stop_all()
        for action in self.supervisor.plan(self.now):
            assert isinstance(action, StopWorker)
            worker = self.workers.pop(action.worker_id)
            assert action.is_forced or not worker.assigned
        assert not self.workers

    # The backend

    def deliver(self, worker, max_count=1):
        """Deliver the worker's next messages as one event, or else its death. Returns whether it had any."""
        if worker.is_stopped or not (worker.outbox or worker.is_dead):
            return False
        record = self.supervisor.workers[worker.id]
        if not worker.outbox:
            self._deliver_death(worker, record)
        for _ in range(min(max_count, len(worker.outbox))):
            if worker.id in self.supervisor.workers:
                self._deliver_message(worker, record, *worker.outbox.popleft())
        self._perform_actions()
        return True

    def fire_timer(self):
        if is_due := self.timer_time <= self.now:
            self.timer_time = inf
            self.supervisor.handle_timer(self.now)
            self._perform_actions()
        return is_due

    def _deliver_message(self, worker, record, kind, delivery_id, *details):
        if kind == "ready":
            self.failed_start_count = 0
            self.supervisor.handle_ready(record, self.now)
        elif kind == "startup failure":
            self.failed_start_count += 1
            self.supervisor.handle_startup_failure(record, StartupError(), self.now)
        elif kind == "returned":
            worker.unassign(delivery_id + 1, *details)
            self.supervisor.handle_return(record, delivery_id + 1, self.now)
        elif kind == "started":
            worker.timeout_time = self.now + worker.assigned[delivery_id].options.timeout
            self.supervisor.handle_start(record, delivery_id, self.now)
        else:
            assert worker.assigned.pop(delivery_id) is details[0]
            worker.last_event_time, worker.timeout_time = self.now, inf
            self._deliver_result(record, delivery_id, *details)

    def _deliver_result(self, record, delivery_id, job, outcome):
        job.expected_failure_count += outcome is Outcome.RAISED
        is_retried = outcome is Outcome.RAISED and job.expected_failure_count <= job.options.retries
        settled = self.supervisor.handle_result(record, delivery_id, outcome, JOB_SECONDS, self.now)
        assert settled is (None if is_retried or job.is_cancelled else job), "a result is misassigned"
        if settled:
            self._settle(job, job.behavior)

    def _deliver_death(self, worker, record):
        self.failed_start_count += not record.is_ready
        if worker.assigned:
            delivery_id, job = next(iter(worker.assigned.items()))
            assert worker.running in (None, job)
            is_unclaimed = self.capabilities.can_revoke and delivery_id in worker.tokens
            job.is_redelivered = is_unclaimed and job.is_revocable and not job.is_redelivered
            if not job.is_redelivered:
                self._expect_failure(job, WorkerLost)
        first_unclaimed_id = worker.revoke() if self.capabilities.can_revoke else None
        worker.assigned = {}
        self.supervisor.handle_death(record, "died", first_unclaimed_id, self.now)

    def _expect_failure(self, job, error_type):
        if not job.is_cancelled:
            job.expected_failure_count += 1
            job.expected_error = error_type

    # The supervisor's actions

    def _perform_actions(self):
        must_plan = True
        while must_plan:
            actions = self.supervisor.plan(self.now)
            for action in actions:  # First, since the failures that a stop causes are listed before it.
                if type(action) is StopWorker:
                    self._check_stop(self.workers[action.worker_id], action.is_forced)
            self._check_plan(actions)
            must_plan = False
            for action in actions:
                must_plan |= self._perform_action(action)
        self.timer_time = min(self.timer_time, self.supervisor.deadline)

    def _perform_action(self, action):
        """Returns whether it caused another event."""
        match action:
            case StartWorker(worker_id):
                self.workers[worker_id] = self.worker_class(worker_id, self.capabilities, self.random)
            case SendJobs(worker_id, jobs, first_id):
                worker = self.workers[worker_id]
                assert worker.is_booted
                assert not worker.assigned, "a busy worker was sent a batch"
                assert worker.steps_until_death == inf, "a killed worker was sent a batch"
                self._check_batch(worker, jobs)
                worker.send_time = worker.last_event_time = self.now
                worker.send_jobs(jobs, first_id)
            case RevokeJobs(worker_id):
                record = self.supervisor.workers.get(worker_id)
                if record and not record.is_final:
                    for _ in range(self.random.randint(0, self.max_racing_steps)):
                        self.workers[worker_id].step(self.now)
                    self.supervisor.handle_revocation(record, self.workers[worker_id].revoke(), self.now)
                    return True
            case KillWorker(worker_id):
                worker = self.workers[worker_id]
                assert self.capabilities.keeps_results_on_kill
                assert [*worker.assigned.values()][-1].stop_time <= self.now, "a kill has no target"
                self._kill(worker)
            case StopWorker(worker_id):
                worker = self.workers.pop(worker_id)
                worker.is_stopped = True
                self.stopped_workers.append(worker)
                self._kill(worker)
            case FailJob(job, error):
                self._fail(job, error)
        return False

    def _kill(self, worker):
        delay = self.random.randint(0, self.max_racing_steps * (1 if self.capabilities.can_revoke else 5))
        worker.steps_until_death = min(worker.steps_until_death, delay)

    def _check_stop(self, worker, is_forced):
        if not worker.assigned:
            return
        target, *bystanders = worker.assigned.values()
        assert is_forced
        assert min(target.stop_time, worker.timeout_time) <= self.now, "a job was killed before its deadline"
        assert not (bystanders and self.capabilities.can_revoke), "a kill hit a bystander"
        if not all(job.is_cancelled for job in bystanders):
            assert self.now >= worker.last_event_time + BYSTANDER_GRACE_SECONDS
        self._expect_failure(target, JobTimeout)
        for job in bystanders:
            self._expect_failure(job, WorkerLost)

    def _check_plan(self, actions):
        if keys := [job.sort_key for action in actions if type(action) is SendJobs for job in action.jobs]:
            assert keys == sorted(keys), "jobs were sent out of order"
            assert all(job.is_settled or job.sort_key > keys[-1] for job in self.get_waiting_jobs())

    def _check_batch(self, worker, jobs):
        assert worker.run_count + len(jobs) <= self.supervisor.max_jobs
        for job in jobs:
            assert job.outcome is None, "a settled job was sent"
            assert job.sequence_number <= self.paused_after, "a held job was sent"
            assert job.expected_failure_count <= job.options.retries
            job.expected_error = None
        if len(jobs) > 1:
            assert self.capabilities.can_prefetch
            assert all(job.estimate.seconds < inf for job in jobs), "a job with no estimate was batched"
            assert sum(job.size for job in jobs) <= MAX_BATCH_BYTES
            if not self.capabilities.can_revoke:
                assert not any(job.options.timeout or job.options.has_key for job in jobs)

    def _fail(self, job, error):
        if type(error) is StartupError:
            assert self.failed_start_count >= MAX_START_ATTEMPTS
            assert not self.supervisor.workers
        else:
            assert type(error) is job.expected_error, f"{job.name} failed for no reason: {error!r}"
            assert job.expected_failure_count > job.options.retries, "a job failed with retries left"
        self._settle(job, type(error))

    def _settle(self, job, outcome):
        assert job.outcome is None, "a job settled twice"
        job.outcome = outcome
        self.jobs.remove(job)

    # Invariants

    def check_invariants(self):
        """These hold between any two events."""
        records = self.supervisor.workers
        assert self.workers.keys() == records.keys()
        assert len(records) <= self.supervisor.limit
        for worker in self.workers.values():
            assert list(worker.assigned.values()) == list(records[worker.id].jobs)
            if self.capabilities.can_revoke:
                for delivery_id, job in worker.assigned.items():
                    is_revocation_due = job.is_cancelled and job.is_revocable
                    assert not (is_revocation_due and delivery_id in worker.tokens), (
                        "a cancelled job may start"
                    )
        self._check_scheduler()

    def _check_scheduler(self):
        records, limit = self.supervisor.workers.values(), self.supervisor.limit
        sent_count = sum(not job.is_settled for record in records for job in record.jobs)
        queued_count = self.supervisor.queue.count_runnable() + self.scheduler.count_held_jobs()
        assert sent_count + queued_count == len(self.jobs), "a job is lost or duplicated"
        if waiting := self.get_waiting_jobs():
            assert all(each.jobs or not each.is_ready for each in records), "a job waits while a worker idles"
            if self.failed_start_count < MAX_START_ATTEMPTS:
                assert len(records) == limit or sum(not each.is_ready for each in records) >= len(waiting)

    def _check_deadlines(self):
        """These hold once every message has been delivered, and the timer has fired."""
        for worker in self.workers.values():
            if not (job := worker.running):
                assert not worker.assigned
                continue
            assert worker.timeout_time > self.now, "a job runs past its timeout"
            stop_time = job.stop_time
            if len(worker.assigned) > 1 and self.capabilities.can_revoke:
                assert self.now < worker.send_time + MAX_BATCH_OVERRUN_SECONDS, "a job is behind a hung one"
            elif len(worker.assigned) > 1:
                assert not job.reports_progress, "a job is behind one that reports progress"
                stop_time = max(stop_time, worker.last_event_time + BYSTANDER_GRACE_SECONDS)
            assert stop_time > self.now, "a cancelled job runs past its grace period"

    # Running

    def step_stopped_workers(self):
        self.stopped_workers = [worker for worker in self.stopped_workers if worker.step(self.now)]

    def run_until_blocked(self, step_seconds=0):
        """Until only time can cause an event. With `step_seconds`, the timer fires before every step."""
        for _ in range(10_000):
            self.now += step_seconds
            has_changed = self.fire_timer() or bool(self.stopped_workers)
            self.step_stopped_workers()
            for worker in list(self.workers.values()):
                has_changed |= worker.step(self.now) | self.deliver(worker)
            if not has_changed:
                self.check_invariants()
                self._check_deadlines()
                return
        raise AssertionError("livelock: the workers never block")

    def drain(self):
        """Until no timer is set."""
        for _ in range(1000):
            self.run_until_blocked()
            if self.timer_time == inf:
                return
            self.now = max(self.now, self.timer_time)
        raise AssertionError("livelock: the timer never stops")
