from math import inf

import pytest
from random_scenario import RandomScenario
from simulated_pool import BACKENDS, JOB_SECONDS
from simulated_state import SimulatedCall, SimulatedStateWorker

from anyworker.pool.supervisor import START_BACKOFF_SECONDS
from anyworker.state.history import MIN_LOG_BYTES
from anyworker.state.scheduler import MAINTENANCE_STEPS, MAX_RESTORE_ATTEMPTS, Step


class StateScenario(RandomScenario):
    operations = (*RandomScenario.operations, "query", "command", "cancel", "fail_maintenance", "drain")

    def create_pool(self, capabilities):
        choice = self.random.choice
        pool = SimulatedStateWorker(choice([1, 2, 3]), capabilities, choice([True, False]), self.random)
        pool.can_checkpoint = self.random.random() < 0.9
        pool.maintenance_seconds = {step: choice([0, 0, 0.02, 1]) for step in MAINTENANCE_STEPS}
        self.fault_weight = choice([0, 1])  # Without faults, a scenario gets further.
        self.logged_bytes = choice([[None], [None, 1, MIN_LOG_BYTES], [1, MIN_LOG_BYTES // 2]])
        self.divergence_rate = choice([0, 0, 0.2])
        self.release_counts = choice([[0] * 9 + [1], [0, 0, 0, 1, 1, 3]])
        return pool

    def query(self, count=None):
        choice = self.random.choice
        release_seconds = [0, 0.001, 0.02, 0.02] + [1, inf] * self.fault_weight
        for _ in range(self.random.randint(1, 8) if count is None else count):
            self.pool.short_estimate.seconds = JOB_SECONDS  # A lost job makes it infinite.
            self.pool.query(
                choice(["returns"] * 20 + ["raises", "hangs", "crashes"] * self.fault_weight),
                is_supersedable=choice([True, False]),
                mutates_state=choice([True, False]),
                release_seconds=self.random.choices(release_seconds, k=choice(self.release_counts)),
                hangs_in_cleanup=self.random.random() < 0.1,
            )
            self.pool.check_invariants()

    def command(self):
        choice = self.random.choice
        for _ in range(self.random.randint(1, 4)):
            behavior = choice(["returns"] * 9 + ["raises", "not serializable", "crashes"] * self.fault_weight)
            self.pool.command(
                behavior, choice(self.logged_bytes), self.random.random() < self.divergence_rate
            )
            self.query(choice([0, 0, 1, 3]))

    def cancel(self):
        started = [call for call in self.pool.jobs if call.run_count]
        for call in self.sample_one(started) + self.sample_one(self.pool.jobs):
            self.pool.cancel(call, self.random.choice([0, 0, 0.5]))

    def fail_maintenance(self):
        behaviors = ["returns", "raises", "raises", "crashes"]
        self.pool.maintenance_behaviors += self.random.choices(behaviors, k=self.random.randint(1, 6))

    def drain(self):
        for _ in range(self.random.randint(1, 5)):
            self.pool.now += 0.02
            self.pool.drain()

    def finish(self):
        pool = self.pool
        for _ in range(1000):
            pool.now += 1
            pool.drain()
            if not self.stop_hung_queries():
                break
        assert not pool.jobs, "calls are unsettled, and none is running"
        assert not any(worker.assigned or worker.reported_released for worker in pool.workers.values())
        pool.check_invariants()

        for worker in pool.workers.values():
            worker.is_dead = True
        pool.drain()
        pool.maintenance_behaviors.clear()
        pool.maintenance_seconds.clear()
        pool.now += START_BACKOFF_SECONDS
        last = pool.query()
        pool.drain()
        is_lost = any(entry.payload in pool.divergent_indexes for entry in pool.scheduler.history.segment.log)
        assert last.outcome == ("state lost" if is_lost else "returns")
        pool.terminate()

    def stop_hung_queries(self):
        """Returns whether any job is still running or released."""
        workers = list(self.pool.workers.values())
        queries = [query for each in workers for query in (each.query, *each.released.values()) if query]
        is_active = bool(queries) or any(worker.running for worker in workers)
        for worker in workers:
            if call := worker.running:
                assert call.stop_time == inf, "a query that should have been killed is running"
                worker.is_dead = bool(call.outcome)  # Nothing else stops one that was superseded gracefully.
        for query in queries:
            if query.wake_time == inf:
                self.pool.cancel(query.call)
        return is_active


@pytest.mark.parametrize("capabilities", BACKENDS.values(), ids=BACKENDS)
def test_invariants_hold_for_any_order_of_calls(capabilities):
    StateScenario.run_seeds(capabilities, range(200))


def run_query_on_every_worker(pool):
    pool.drain()
    calls = [pool.query("hangs") for _ in range(pool.supervisor.limit)]
    pool.drain()
    for call in calls:
        call.behavior = "returns"
    pool.drain()
    pool.maintenance_steps.clear()


def test_a_command_restores_the_state_on_one_worker_only():
    pool = SimulatedStateWorker(3)
    pool.command(logged_bytes=1)
    run_query_on_every_worker(pool)
    pool.command()
    pool.drain()
    assert pool.maintenance_steps == [Step.RELOAD, Step.REPLAY]


def test_a_version_goes_to_no_more_workers_than_it_has_queries():
    pool = SimulatedStateWorker(3)
    run_query_on_every_worker(pool)
    pool.command()
    pool.query("hangs", is_supersedable=False)
    pool.drain()
    pool.maintenance_steps.clear()
    pool.query(is_supersedable=False)
    pool.command()
    assert pool.maintenance_steps == [Step.LOAD]


def test_a_state_that_cannot_be_loaded_fails_only_the_call_that_needs_it():
    pool = SimulatedStateWorker(1)
    pool.maintenance_behaviors += ["raises"] * MAX_RESTORE_ATTEMPTS
    calls = pool.command("raises"), pool.query(), pool.query()
    pool.drain()
    assert [call.outcome for call in calls] == ["raises", "no state", "returns"]


def test_a_divergent_replay_waits_for_the_busy_worker_that_ran_the_command():
    pool = SimulatedStateWorker(2)
    run_query_on_every_worker(pool)
    pool.command(logged_bytes=1, diverges=True)
    calls = pool.query("hangs"), pool.query()
    pool.drain()
    assert pool.maintenance_steps == [Step.REPLAY]
    calls[0].behavior = "returns"
    pool.drain()
    assert Step.RECOVER in pool.maintenance_steps
    assert [call.outcome for call in calls] == ["returns", "returns"]


def test_a_failed_load_does_not_fail_a_query_that_runs_on_another_worker():
    pool = SimulatedStateWorker(2)
    run_query_on_every_worker(pool)
    pool.command()
    pool.drain()
    pool.maintenance_behaviors += ["raises"] * MAX_RESTORE_ATTEMPTS
    pool.maintenance_seconds[Step.LOAD] = 1
    pool.query(end_time=pool.now + MAX_RESTORE_ATTEMPTS - 0.5)
    second = pool.query(end_time=pool.now + MAX_RESTORE_ATTEMPTS + 1)
    while pool.jobs:
        pool.drain()
        pool.now += 0.25
    assert (second.failed_restore_count, second.outcome) == (MAX_RESTORE_ATTEMPTS, "returns")


def test_a_slow_checkpoint_neither_delays_nor_undoes_a_command():
    pool = SimulatedStateWorker(2)
    run_query_on_every_worker(pool)
    pool.maintenance_seconds[Step.CHECKPOINT] = 1
    pool.command(logged_bytes=MIN_LOG_BYTES)
    pool.command()
    pool.drain()
    assert pool.model == [0, 3, 4]
    assert Step.CHECKPOINT in pool.maintenance_steps
    pool.now += 1
    pool.drain()


def test_a_checkpoint_whose_worker_dies_between_two_steps_is_retried_once_the_log_has_grown():
    pool = SimulatedStateWorker(1)
    run_query_on_every_worker(pool)
    pool.command(logged_bytes=MIN_LOG_BYTES)
    (worker,) = pool.workers.values()
    while not (pool.maintenance_steps and worker.outbox):
        pool.deliver(worker)
        worker.step(pool.now)
    worker.is_dead = True
    del worker  # It refers to a job, which would retain the old version.
    pool.drain()
    for _ in range(3):
        assert pool.scheduler.history.segment.log
        pool.command(logged_bytes=MIN_LOG_BYTES)
        pool.drain()
    assert not pool.scheduler.history.segment.log


@pytest.mark.parametrize("is_superseded", [False, True])
def test_the_cost_of_a_released_query_does_not_grow_with_their_number(monkeypatch, is_superseded):
    reads = []
    counting_property = property(
        lambda call: reads.append(1) or vars(call).get("is_settled", False),
        lambda call, value: vars(call).update(is_settled=value),
    )
    monkeypatch.setattr(SimulatedCall, "is_settled", counting_property)
    pool = SimulatedStateWorker(1)
    for _ in range(200):
        pool.query(release_seconds=[1])
    pool.run_until_blocked()
    if is_superseded:
        pool.command()
    pool.now += 1
    pool.run_until_blocked()
    assert not pool.jobs
    assert len(reads) < 200 * 30
