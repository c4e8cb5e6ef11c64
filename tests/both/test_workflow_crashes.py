"""Generated workflows give the outcome of a plain run when their worker dies at its commits."""

import asyncio
import itertools
import json
import random
from collections import Counter
from dataclasses import replace
from math import inf

import pytest

import anyworker as aw
from anyworker.queue.steps import decode_record
from anyworker.stores.records import Settlement
from anyworker.stores.requests import SettleAndClaim, SyncHistory
from anyworker.stores.sqlite.memory import MemoryStore
from anyworker.tasks.queue import get_client

LEAF_KINDS = [
    "step",
    "retried step",
    "failed step",
    "child",
    "failed child",
    "map",
    "sleep",
    "signal",
    "timeout",
    "race",
]
BRANCH_KINDS = ["loop", "branch", "all", "gather", "any", "then", "nested", "deadline"]


def generate_tree(generator, labels, depth):
    """A node is [kind, label, children]."""
    if depth == 0 or (depth < 3 and generator.random() < 0.25):
        return [generator.choice(LEAF_KINDS), next(labels), []]
    children = [generate_tree(generator, labels, depth - 1) for _ in range(generator.randint(2, 3))]
    return [generator.choice(BRANCH_KINDS), next(labels), children]


def compute_expected(node):
    """The result with no queue and no worker."""
    kind, label, children = node
    results = list(map(compute_expected, children))
    if kind == "branch":
        return results[label % 2]
    if kind in ("any", "then", "deadline"):
        return results[0]
    return results or {"map": [label, -label], "sleep": None}.get(
        kind, "caught" if "failed" in kind or kind == "timeout" else label
    )


def list_signals(node, job_label=0):
    """Yields the label of each signal, with that of the workflow that waits for it."""
    kind, label, children = node
    if kind == "signal":
        yield label, job_label
    for child in children:
        yield from list_signals(child, label if kind == "nested" else job_label)


class CrashingStore(MemoryStore):
    """After a commit, its worker may die: it gets no reply, and its jobs return to the queue."""

    def __init__(self, should_crash):
        super().__init__("memory://crashing")
        self.should_crash = should_crash
        self.worker = None
        self.crash_count = 0
        self.finished_labels = set()
        self.child_counts = Counter()

    def _send(self, pending):
        request = pending.request
        if type(request) is SyncHistory and self.worker is None:
            return
        if type(request) is SettleAndClaim and self.worker is None:
            pending.request = SettleAndClaim(
                "test", [Settlement(each.id, each.token, "release") for each in request.settlements]
            )
        elif type(request) is SettleAndClaim and request.settlements and self.should_crash():
            pending.request = replace(request, claim=None)
            self.crash()
        elif type(request) is SyncHistory and request.step:
            self.finished_labels |= {each.value for each in decode_record(request.step).outcomes}
            self.child_counts.update(text for each in request.children for text in each.data_by_id.values())
            if self.should_crash():
                self.crash()
                pending = type(pending)(self, request, None)
        super()._send(pending)

    def crash(self):
        self.worker.stop(0)
        self.worker = None
        self.crash_count += 1


class Interpreter:
    def __init__(self, queue, store):
        self.repeated_labels = []
        self._store = store
        self._retried_labels = set()
        self.main, self._echo_task = queue.workflow(self.run_all), queue.task(self.echo_child, attempts=1)

    async def echo(self, label, fails=False):
        if json.dumps(label) in self._store.finished_labels:
            self.repeated_labels.append(label)
        return await self.echo_child(label, fails)

    async def echo_child(self, label, fails=False):
        for _ in range(random.Random(str(label) + str(self._store.crash_count)).randrange(4)):
            await asyncio.sleep(0)  # So that a race has different winners.
        assert not fails
        return label

    async def echo_second_time(self, label):
        is_first = label not in self._retried_labels
        self._retried_labels.add(label)
        return await self.echo(label, is_first)

    async def run_all(self, nodes):
        return [await self.run(node) for node in nodes]

    async def run(self, node):
        kind, label, children = node
        return await (self.start_branch(kind, label, children) if children else self.start_leaf(kind, label))

    def start_leaf(self, kind, label):
        def catch(promise):
            return promise.catch(lambda _: "caught")

        return {
            "step": lambda: aw.run_step(self.echo, label),
            "retried step": lambda: aw.run_step(self.echo_second_time, label),
            "failed step": lambda: catch(aw.run_step(self.echo, label, True)),
            "child": lambda: self._echo_task.submit(label),
            "failed child": lambda: catch(self._echo_task.submit(label, True)),
            "map": lambda: self._echo_task.map([label, -label]),
            "sleep": lambda: aw.sleep(label * 60),
            "signal": lambda: aw.wait_for_signal(str(label)),
            "timeout": lambda: catch(aw.wait_for_signal("never", timeout=label * 60)),
            "race": lambda: self.race(label),
        }[kind]()

    async def race(self, label):
        entrants = [aw.run_step(self.echo, f"{label}{name}") for name in "ab"]
        winner = await aw.Promise.race([*entrants, self._echo_task.submit(f"{label}c")])
        await aw.run_step(self.echo, f"after {winner}")  # Another winner in a replay would fail the job here.
        return label

    def start_branch(self, kind, label, children):
        first = children[0]
        return {
            "loop": lambda: self.run_all(children),
            "branch": lambda: aw.run_step(self.echo, label).then(lambda value: self.run(children[value % 2])),
            "all": lambda: aw.Promise.all(map(self.run, children)),
            "gather": lambda: asyncio.gather(*map(self.run, children)),
            "any": lambda: aw.Promise.any([self._echo_task.submit(label, True), self.run(first)]),
            "then": lambda: aw.sleep(1).then(lambda _: self.run(first)),
            "nested": lambda: self.main.options(id=str(label)).submit(children),
            "deadline": lambda: aw.Promise.race([self.run(first), aw.sleep(10**9)]),
        }[kind]()


async def run_tree(tree, should_crash, concurrency):
    queue = aw.Queue("test", "memory://replaced")
    get_client(queue).store = store = CrashingStore(should_crash)
    interpreter, signals = Interpreter(queue, store), list(list_signals(tree))
    job = await interpreter.main.options(id="0").enqueue([tree])
    while True:
        store.worker = worker = aw.Worker(concurrency)
        worker.register_tasks(queue)
        await worker.start(burst=True)
        await worker.join()
        unsent = [
            each for each in signals if not await queue.send_signal(str(each[1]), str(each[0]), each[0])
        ]
        if store.worker and unsent == signals and store.skip_to_next_delay("test", inf) is None:
            break
        signals = unsent
    counts = await queue.counts()
    assert counts["delayed"] == counts["waiting"] == counts["running"] == 0
    assert interpreter.repeated_labels == []
    assert set(store.child_counts.values()) <= {1}
    return await job.wait(), counts, store.crash_count


@pytest.mark.parametrize("seed", range(12))
async def test_crashes_change_no_outcome(seed, caplog):
    caplog.set_level("CRITICAL", "anyworker")
    generator = random.Random(seed)
    tree, concurrency = generate_tree(generator, itertools.count(1), 3), generator.choice([1, 8])
    result, counts, _ = await run_tree(tree, lambda: False, concurrency)
    assert result == [compute_expected(tree)]
    assert (outcome := await run_tree(tree, lambda: True, concurrency))[:2] == (result, counts)
    assert outcome[2] > 0
    assert (await run_tree(tree, lambda: generator.random() < 0.2, concurrency))[:2] == (result, counts)
