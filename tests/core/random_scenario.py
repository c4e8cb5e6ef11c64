"""Seeded sequences of calls, faults and delays for a simulated pool."""

from random import Random

from anyworker.pool.supervisor import START_BACKOFF_SECONDS
from anyworker.worker.protocol import MAX_BATCH_OVERRUN_SECONDS

OPERATIONS_PER_SCENARIO = 25


class RandomScenario:
    """A subclass defines `create_pool` and `finish`, and adds the caller's methods to `operations`."""

    operations = ("kill_worker", "fail_startup", "advance_clock", "run_until_blocked")

    @classmethod
    def run_seeds(cls, capabilities, seeds):
        for seed in seeds:
            try:
                cls(capabilities, seed).run()
            except Exception as error:
                error.add_note(f"To reproduce: {cls.__name__}({capabilities}, {seed}).run()")
                raise

    def __init__(self, capabilities, seed):
        self.random = Random(seed)
        self.pool = self.create_pool(capabilities)
        self.pool.max_racing_steps = self.random.choice([0, 4])

    def run(self):
        # Each scenario has its own weights, so that some have no faults and others have long delays.
        weights = [self.random.choice([0.01, 1, 1, 3]) for _ in self.operations]
        for name in self.random.choices(self.operations, weights, k=OPERATIONS_PER_SCENARIO):
            getattr(self, name)()
            self.pool.check_invariants()
            self.interleave_events()
        self.finish()

    def sample_one(self, items):
        """A list of one item, or an empty list."""
        items = list(items)
        return [self.random.choice(items)] if items else []

    def interleave_events(self):
        pool, random = self.pool, self.random
        weights = [random.choice([1, 6]), random.choice([0, 1, 4]), 0.5, random.choice([0, 0.5])]
        for event in random.choices(
            ["step", "deliver", "clock", "timer"], weights, k=random.choice([0, 5, 30])
        ):
            if event == "clock":
                pool.now += random.choice([0.001, 0.01, MAX_BATCH_OVERRUN_SECONDS])
                pool.step_stopped_workers()
            elif event == "timer":
                pool.fire_timer()
                pool.check_invariants()
            elif pool.workers:
                worker = random.choice(list(pool.workers.values()))
                if event == "step":
                    worker.step(pool.now)
                elif pool.deliver(worker, random.choice([1, 1, 2, 100])):
                    pool.check_invariants()

    def kill_worker(self):
        for worker in self.sample_one(self.pool.workers.values()):
            worker.is_dead = True

    def fail_startup(self):
        for _ in range(self.random.randint(1, 4)):
            for worker in self.sample_one(each for each in self.pool.workers.values() if not each.is_booted):
                worker.outbox.append(("startup failure", 0))
                self.pool.deliver(worker)
                self.pool.check_invariants()

    def advance_clock(self):
        self.pool.now += self.random.choice([MAX_BATCH_OVERRUN_SECONDS, 1, START_BACKOFF_SECONDS])
        if self.random.random() < 0.7:
            self.pool.fire_timer()

    def run_until_blocked(self):
        self.pool.run_until_blocked(self.random.choice([0, 0, 0, MAX_BATCH_OVERRUN_SECONDS]))
