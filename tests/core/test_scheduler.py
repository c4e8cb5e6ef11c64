from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_scenario import RandomScenario
from simulated_pool import (
    ATOMICS,
    BACKENDS,
    JOB_SECONDS,
    PLAIN_PAGE,
    TOKEN_PIPE,
    SimulatedJob,
    SimulatedPool,
)

from anyworker.errors import JobTimeout, StartupError, WorkerLost
from anyworker.pool.priority_queue import PLACEHOLDER_INDEX, PriorityQueue
from anyworker.pool.supervisor import MAX_BATCH_BYTES, MAX_START_ATTEMPTS, START_BACKOFF_SECONDS
from anyworker.worker.protocol import MAX_BATCH_OVERRUN_SECONDS

on_every_backend = pytest.mark.parametrize("capabilities", BACKENDS.values(), ids=BACKENDS)
with_revocation = pytest.mark.parametrize("capabilities", [TOKEN_PIPE, ATOMICS], ids=["pipe", "atomics"])


class PoolScenario(RandomScenario):
    operations = (*RandomScenario.operations, "submit", "submit", "cancel", "cancel", "control_pool")

    def create_pool(self, capabilities):
        choice = self.random.choice
        self.timeouts = choice([[None], [None] * 9 + [1], [None, None, 0.01, 1]])
        return SimulatedPool(
            choice([1, 2, 3]), capabilities, choice([inf, inf, inf, 1, 5]), choice([inf, 0.5]), self.random
        )

    def submit(self):
        choice = self.random.choice
        self.pool.short_estimate.seconds = JOB_SECONDS  # A lost job makes it infinite, which stops batching.
        for _ in range(self.random.randint(1, 12)):
            self.pool.submit(
                choice(["returns"] * 12 + ["raises", "not serializable", "hangs", "hangs", "crashes"]),
                has_estimate=choice([True] * 19 + [False]),
                reports_progress=choice([False] * 9 + [True]),
                size=choice([1] * 19 + [MAX_BATCH_BYTES]),
                timeout=choice(self.timeouts),
                retries=choice([0, 0, 2]),
                priority=choice([0, 0, 0, 1, -1]),
                has_key=choice([False] * 19 + [True]),
            )
            self.pool.check_invariants()

    def cancel(self):
        workers = self.pool.workers.values()
        running = [worker.running for worker in workers if worker.running]
        sent = [job for worker in workers for job in worker.assigned.values()]
        for job in self.sample_one(self.random.choice([running, sent])) + self.sample_one(self.pool.jobs):
            self.pool.cancel(job, self.random.choice([0, 0, 1]))

    def control_pool(self):
        self.random.choice([self.pool.pause, self.pool.resume, self.pool.start_all])()

    def finish(self):
        pool = self.pool
        if self.random.random() < 0.1:
            pool.terminate()
            return
        pool.resume()
        pool.drain()
        while pool.jobs:
            hung_jobs = [worker.running for worker in pool.workers.values() if worker.running]
            assert hung_jobs, "jobs are unsettled, and none is running"
            for job in hung_jobs:
                assert (job.behavior, job.options.timeout, job.outcome) == ("hangs", None, None)
                pool.cancel(job)
            pool.drain()
        assert not any(worker.running for worker in pool.workers.values())
        assert pool.idle_timeout == inf or not pool.workers
        pool.terminate()


@on_every_backend
def test_invariants_hold_for_any_order_of_events(capabilities):
    PoolScenario.run_seeds(capabilities, range(300))


def send_first_batch(pool):
    (worker,) = pool.workers.values()
    worker.step(pool.now)
    pool.deliver(worker)
    return worker


def step_until_blocked(pool, worker):
    """Its messages are not delivered."""
    while worker.step(pool.now):
        pass


def test_one_worker_runs_jobs_by_priority_and_then_in_order():
    pool = SimulatedPool(1)
    jobs = [pool.submit(priority=priority) for priority in (0, 1, 0, 2, 1)]
    assert list(send_first_batch(pool).assigned.values()) == [jobs[index] for index in (3, 1, 4, 0, 2)]


@with_revocation
def test_short_jobs_are_revoked_from_behind_a_hung_job(capabilities):
    pool = SimulatedPool(2, capabilities)
    hung_job = pool.submit("hangs")
    for _ in range(20):
        pool.submit()
    pool.run_until_blocked()
    assert len(pool.jobs) > 1
    pool.now += MAX_BATCH_OVERRUN_SECONDS
    pool.run_until_blocked()
    assert pool.jobs == [hung_job]


@with_revocation
def test_a_cancelled_prefetched_job_does_not_run(capabilities):
    pool = SimulatedPool(1, capabilities)
    jobs = [pool.submit() for _ in range(3)]
    worker = send_first_batch(pool)
    pool.cancel(jobs[1])
    pool.drain()
    assert [job.run_count for job in jobs] == [1, 0, 1]
    assert list(pool.workers.values()) == [worker]


@with_revocation
def test_a_kill_loses_no_undelivered_result(capabilities):
    pool = SimulatedPool(1, capabilities)
    jobs = [pool.submit(behavior) for behavior in ("returns", "hangs", "returns")]
    worker = send_first_batch(pool)
    step_until_blocked(pool, worker)
    pool.cancel(jobs[1])
    worker.step(pool.now)
    assert worker.is_dead == capabilities.keeps_results_on_kill
    pool.drain()
    assert [job.outcome for job in jobs] == ["returns", "cancelled", "returns"]
    assert worker.is_dead


def test_a_kill_without_revocation_costs_each_bystander_one_attempt():
    pool = SimulatedPool(1, PLAIN_PAGE)
    jobs = pool.submit("hangs"), pool.submit(), pool.submit(retries=1)
    pool.run_until_blocked()
    pool.cancel(jobs[0])
    pool.drain()
    assert [job.outcome for job in jobs] == ["cancelled", WorkerLost, "returns"]


@on_every_backend
@pytest.mark.parametrize(("behavior", "error_type"), [("hangs", JobTimeout), ("crashes", WorkerLost)])
def test_a_timeout_or_a_crash_fails_only_the_running_job(capabilities, behavior, error_type):
    pool = SimulatedPool(1, capabilities)
    jobs = pool.submit(), pool.submit(behavior, timeout=1, retries=1), pool.submit()
    pool.drain()
    assert [(job.outcome, job.run_count) for job in jobs] == [("returns", 1), (error_type, 2), ("returns", 1)]


@on_every_backend
def test_a_worker_that_is_slower_than_the_revocation_timer_makes_progress(capabilities):
    pool = SimulatedPool(1, capabilities)
    jobs = [pool.submit() for _ in range(10)]
    pool.run_until_blocked(step_seconds=1)
    assert {job.outcome for job in jobs} == {"returns"}


@with_revocation
def test_a_job_sent_to_a_dead_worker_is_redelivered_only_once(capabilities):
    pool = SimulatedPool(1, capabilities)
    job = pool.submit()
    for outcome in None, WorkerLost:
        worker = send_first_batch(pool)
        worker.is_dead = True
        pool.deliver(worker)
        assert job.outcome is outcome


def test_repeated_startup_failures_fail_jobs_until_the_backoff_ends():
    pool = SimulatedPool(1)
    first = pool.submit()
    for _ in range(MAX_START_ATTEMPTS):
        (worker,) = pool.workers.values()
        worker.is_dead = True
        pool.deliver(worker)
    assert first.outcome is pool.submit().outcome is StartupError
    pool.now += START_BACKOFF_SECONDS
    later = pool.submit()
    pool.drain()
    assert later.outcome == "returns"


@given(st.lists(st.tuples(st.integers(-1, 1), st.booleans()), max_size=30), st.integers(1, 8))
@settings(max_examples=30)
def test_the_queue_keeps_its_order_while_it_sweeps_out_settled_jobs(pattern, repeat_count):
    queue, unsettled = PriorityQueue(), []
    for sequence_number, (priority, is_cancelled) in enumerate(pattern * repeat_count):
        queue.add(job := SimulatedJob(sequence_number, priority=priority))
        job.is_settled = is_cancelled
        unsettled += [] if is_cancelled else [job]
    assert len(queue) <= 4 * len(unsettled) + 68
    for job in sorted(unsettled, key=lambda job: job.sort_key):
        assert queue.peek() is job
        queue.remove_first(job)
    assert queue.peek() is None


def test_a_placeholder_blocks_later_jobs_until_it_is_settled():
    queue, placeholder, later = PriorityQueue(), SimulatedJob(0), SimulatedJob(1)
    placeholder.index = PLACEHOLDER_INDEX
    queue.add(placeholder)
    queue.add(later)
    assert queue.peek() is None
    placeholder.is_settled = True
    assert queue.peek() is later
