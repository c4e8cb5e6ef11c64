"""Nested workflows that are signalled or cancelled, and whose descendants are finally counted."""

import time
from collections import defaultdict
from itertools import count
from typing import NamedTuple

import anyworker as aw
from anyworker.stores.records import STATES, UNFINISHED_STATES
from tests.chaos.outcomes import TIMEOUT_SECONDS, OutcomeLog, StuckError
from tests.chaos.queue_workload import MAX_ATTEMPTS
from tools.manager_server import TOKEN

MAX_UNFINISHED_COUNT = 4
PAGE_SIZE = 500


class Workflow(NamedTuple):
    job: aw.Job
    groups: list[list[int]]
    offset: int | None  # The value of its signal. None if it is to be cancelled instead.


class WorkflowWorkload:
    """The workflows are declared in consumer.py."""

    must_succeed = ("result", "descendants")

    def __init__(self, queue_name, url):
        self.name = f"{queue_name} workflows"
        self.outcomes = OutcomeLog()
        self._queue = aw.Queue(queue_name, url, token=TOKEN)
        self._ids = (f"workflow{number}" for number in count())
        self._workflows = []
        self._unsignalled = []  # Neither signalled nor cancelled.
        self._waits = []  # Pairs of a workflow and the promise of its result.

    def run_round(self, rng):
        time.sleep(rng.uniform(0, 0.3))
        for workflow, wait in [pair for pair in self._waits if pair[1].done()]:
            self._check_result(workflow, wait)
        if self._unsignalled and rng.random() < 0.5:
            self._signal_or_cancel(self._unsignalled.pop(0))
        if len(self._unsignalled) + len(self._waits) < MAX_UNFINISHED_COUNT:
            self._start_workflow(rng)

    def _start_workflow(self, rng):
        groups = [rng.sample(range(100), rng.randrange(1, 6)) for _ in range(rng.randrange(1, 4))]
        promise = self._queue.add("sum_groups", {"groups": groups}, next(self._ids), attempts=MAX_ATTEMPTS)
        job = self.outcomes.wait_for("add", promise, aw.StoreError)
        if not isinstance(job, Exception):
            is_cancelled = len(self._workflows) % 5 == 4
            self._workflows.append(Workflow(job, groups, None if is_cancelled else rng.randrange(100)))
            self._unsignalled.append(self._workflows[-1])

    def _signal_or_cancel(self, workflow):
        job, _, offset = workflow
        promise = job.cancel() if offset is None else job.send_signal("offset", offset)
        if isinstance(self.outcomes.wait_for("signal or cancel", promise, aw.StoreError), Exception):
            self._unsignalled.append(workflow)
        else:
            self._waits.append((workflow, job.wait()))

    def _check_result(self, workflow, wait):
        self._waits.remove((workflow, wait))
        if workflow.offset is None:
            error = self.outcomes.wait_for("cancellation", wait, aw.Cancelled)
            self.outcomes.require(isinstance(error, Exception), f"{workflow.job.id} was not cancelled")
        else:
            sums = [sum(number**2 for number in group) + workflow.offset for group in workflow.groups]
            self.outcomes.check("result", wait, sums)

    def _list_jobs(self, state):
        last_job = None
        while page := self.outcomes.wait_for("list", self._queue.jobs(state, PAGE_SIZE, last_job)):
            yield from page
            last_job = page[-1]

    def _check_descendants(self):
        children = defaultdict(dict)  # States by parent id and id.
        for state in STATES:
            for job in self._list_jobs(state):
                children[job.parent_id][job.id] = state

        def list_descendant_states(parent_id):
            for job_id, state in children[parent_id].items():
                yield state
                yield from list_descendant_states(job_id)

        for job, groups, offset in self._workflows:
            states = list(list_descendant_states(job.id))
            if offset is None:
                self.outcomes.compare("cancelled descendants", set(states) & set(UNFINISHED_STATES), set())
            else:
                expected_count = len(groups) + sum(map(len, groups))
                self.outcomes.compare(
                    "descendants", (len(states), set(states)), (expected_count, {"completed"})
                )

    def finish(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self._unsignalled:  # The store may still be reconnecting, if the last round made no call.
            if time.monotonic() > deadline:
                raise StuckError("signals still fail, long after the last fault")
            time.sleep(0.05)
            self._signal_or_cancel(self._unsignalled.pop())
        for workflow, wait in list(self._waits):
            self._check_result(workflow, wait)
        self._check_descendants()
        self.outcomes.wait_for("close", self._queue.close())
