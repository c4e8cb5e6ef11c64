"""Random requests give the same results and records in every store as in the reference model.

ANYWORKER_MODEL_SEEDS is a count of seeds, such as 500, or a range, such as 17:18. For many, add --timeout=0.
"""

import asyncio
import os
import random

import pytest
from store_model import ALL_PARTS, TOLERANCE_MS, QueueModel, get_position

from anyworker.stores import requests
from anyworker.stores.messages import to_json_value
from anyworker.stores.records import (
    MAX_DURATION_MS,
    MAX_PRIORITY,
    STATES,
    Claim,
    JobOptions,
    Lease,
    Rate,
    Settlement,
)
from anyworker.stores.urls import open_store
from waiting import finish

SEEDS = range(*map(int, os.environ.get("ANYWORKER_MODEL_SEEDS", "8").split(":")))
STEP_COUNT = 200

HOUR_MS = 3_600_000
SHORT_DELAY_MS = 1
# JavaScript reorders an object's numeric keys, and gives "__proto__" a meaning.
IDS = ["a", "b", "c", "d", "e", "10", "9", "__proto__", "x%2Fy", "A", "completed", "a.1", "a.2", "a.1.1"]
TYPES = ["t", "t.u", "T"]
RATES = [Rate("first", "t", 3, 5 * HOUR_MS), Rate("second", "T", 2, HOUR_MS // 3)]


class RequestGenerator:
    """Prefers requests that apply to the model's current jobs. Each seed has its own mix of requests."""

    def __init__(self, seed, queue, model):
        self.random, self.queue, self.model = random.Random(seed), queue, model
        self.old_leases = [Lease("a", "unknown")]
        self.last_claim = None
        self.text_count = 0
        self.is_workflow_mix = seed % 2 == 1
        key_sets = [[None], [None, None, None, "k"], [None, "k", "k", "K"], ["k"]]
        self.keys = self.choose(*key_sets[: 2 if self.is_workflow_mix else 4])
        self.weights = {
            create: (workflow_weight if self.is_workflow_mix else weight) * self.choose(0.5, 1, 1, 2)
            for create, weight, workflow_weight in [
                (self.create_add, 12, 3),
                (self.create_claim, 16, 16),
                (self.create_settlements, 8, 20),
                (self.create_update, 10, 8),
                (self.create_sync, 4, 24),
                (self.create_signal, 1, 5),
                (self.create_renewal, 8, 3),
                (self.create_cancel, 6, 3),
                (self.create_retry, 5, 5),
                (self.create_removal, 3, 3),
                (self.create_prune, 3, 4),
                (self.create_listing, 6, 1),
                (self.create_other, 6, 1),
            ]
        }

    def create_request(self):
        (create,) = self.random.choices(list(self.weights), list(self.weights.values()))
        needs_lease = create in (self.create_settlements, self.create_update, self.create_sync)
        if needs_lease and not self.get_jobs_in("running") and self.has_chance(0.9):
            if self.model.is_paused:
                return requests.SetPaused(self.queue, False)
            create = self.create_claim if self.get_jobs_in("waiting") else self.create_add
        return create()

    def get_jobs_in(self, *states):
        return [job for job in self.model.jobs.values() if job.state in states]

    def choose(self, *values):
        return self.random.choice(values)

    def has_chance(self, probability):
        return self.random.random() < probability

    def sample(self, values, max_count, min_count=0):
        return self.random.sample(values, min(len(values), self.random.randint(min_count, max_count)))

    def create_text(self):
        self.text_count += 1
        return f'{{"n":{self.text_count},"s":"\\"/"}}'

    def choose_id(self, *preferred_states):
        ids = [job.id for job in self.get_jobs_in(*preferred_states)]
        return self.choose(*(ids if ids and self.has_chance(0.8) else IDS))

    def choose_leases(self, max_count):
        jobs = self.model.jobs.values()
        leases = self.sample([Lease(job.id, job.lease.token) for job in jobs if job.lease], max_count, 1)
        if not leases or self.has_chance(0.1):
            leases.append(self.choose(*self.old_leases[-10:]))
        self.old_leases += leases
        return leases[-max_count:]

    def create_options(self):
        keep_ms = self.choose(None, None, 0, MAX_DURATION_MS)
        return JobOptions(
            type=self.choose(*TYPES),
            priority=self.choose(0, 0, 0, 1, -1, MAX_PRIORITY, -MAX_PRIORITY),
            delay_ms=self.choose(*[0] * 9, SHORT_DELAY_MS, SHORT_DELAY_MS, 3 * HOUR_MS),
            max_attempts=self.choose(1, 2, 3),
            timeout_ms=self.choose(None, 5000),
            keep_ms=keep_ms,
            is_count_exempt=keep_ms is not None and self.has_chance(0.5),
            concurrency_key=self.choose(*self.keys),
            headers=self.choose(None, '{"h":"v"}'),
        )

    def create_add(self):
        ids = [self.choose_id("failed", "cancelled"), *self.sample(IDS, 3)]
        data_by_id = {job_id: self.create_text() for job_id in ids}
        return requests.AddJobs(
            self.queue, self.create_options(), data_by_id, may_replace=self.has_chance(0.5)
        )

    def create_children(self):
        unused_ids = [job_id for job_id in IDS if job_id not in self.model.jobs]
        used_ids = [self.choose_id("failed", "cancelled"), self.choose_id(*STATES)]
        ids = [*self.sample(unused_ids, 3, 1), *self.sample(used_ids, 2, not unused_ids)]
        self.random.shuffle(ids)
        return requests.Children(self.create_options(), {job_id: self.create_text() for job_id in ids})

    def create_sync(self):
        (lease,) = self.choose_leases(1)
        job = self.model.jobs.get(lease.id)
        step_count = job.count_steps() if job else 0
        step = self.create_text() if self.has_chance(0.9) else None
        return requests.SyncHistory(
            self.queue,
            lease,
            start=self.random.randint(0, len(job.history) + 1 if job else 0),
            step=step,
            step_count=step_count if self.has_chance(0.9) else abs(step_count + self.choose(-1, 1)),
            children=[self.create_children() for _ in range(self.choose(0, 1, 1, 2) if step else 0)],
        )

    def create_signal(self):
        job_id = self.choose_id(self.choose("delayed", "running", *STATES))
        return requests.SendSignal(self.queue, job_id, self.create_text())

    def create_suspension(self, lease, delays):
        length = len(job.history) if (job := self.model.jobs.get(lease.id)) else 0
        read_length = self.choose(length, length, self.random.randint(0, length))
        return Settlement(
            *lease,
            "suspend",
            delay_ms=self.choose(None, None, None, None, 0, *delays),
            read_length=read_length,
            wake_length=self.choose(None, *(read_length + count for count in (1, 1, 2, 3))),
        )

    def create_settlement(self, lease, delays):
        if self.has_chance(0.6 if getattr(self.model.jobs.get(lease.id), "child_count", 0) else 0.15):
            return self.create_suspension(lease, delays)
        outcome = self.choose("complete", "complete", "fail", "fail", "drop", "retry", "release", "unclaim")
        return Settlement(
            *lease,
            outcome,
            result=self.choose(None, self.create_text()) if outcome == "complete" else None,
            error=self.create_text() if outcome == "fail" or self.has_chance(0.2) else None,
            delay_ms=self.choose(None, 0, 0, *delays) if outcome in ("fail", "retry") else None,
            clears_history=self.has_chance(0.3),
        )

    def create_settlements(self):
        delays = [SHORT_DELAY_MS, SHORT_DELAY_MS, 7 * HOUR_MS]
        settlements = [
            self.create_settlement(lease, delays) for lease in self.choose_leases(self.choose(1, 3, 6))
        ]
        return requests.SettleAndClaim(self.queue, settlements)

    def create_claim(self):
        if self.last_claim and self.has_chance(0.1):
            return self.last_claim.get_repeat()
        types = self.choose(None, self.sample(TYPES, 3, 1))
        claim = Claim(
            token=f"token{self.random.getrandbits(48):x}",
            types=types,
            limit=self.choose(1, 1, 2, 3, 20),
            lease_ms=self.choose(HOUR_MS, 9 * HOUR_MS),
            rates=[rate for rate in RATES if rate.type in (types or TYPES) and self.has_chance(0.3)],
            auto_renew=False,
        )
        leases = self.choose_leases(2) if self.has_chance(0.3) else []
        settlements = [self.create_settlement(lease, [7 * HOUR_MS]) for lease in leases]
        self.last_claim = requests.SettleAndClaim(self.queue, settlements, claim)
        return self.last_claim

    def create_update(self):
        return requests.UpdateJob(
            self.queue,
            self.choose_leases(1)[0],
            progress=self.choose(None, self.create_text()),
            permille=self.choose(None, 0, 1, 333, 1000),
            is_isolated=self.has_chance(0.6),
        )

    def create_renewal(self):
        return requests.RenewLeases(self.queue, self.choose_leases(4), self.choose(0, 0, 0, HOUR_MS // 2))

    def create_cancel(self):
        return requests.CancelJob(self.queue, self.choose_id("running", self.choose("running", *STATES)))

    def create_retry(self):
        return requests.RetryJob(self.queue, self.choose_id("failed", "cancelled"))

    def create_removal(self):
        if self.has_chance(0.5):
            return requests.RemoveJob(self.queue, self.choose_id(*STATES))
        return requests.PurgeJobs(self.queue, self.choose(*STATES), self.choose(1, 2, 100))

    def create_prune(self):
        keep_ms, keep_count = self.choose(None, 0, HOUR_MS), self.choose(None, 0, 1, 2)
        return requests.PruneJobs(self.queue, keep_ms, keep_count, self.choose(1, 2, 100))

    def create_listing(self):
        job = self.model.jobs.get(self.choose_id(*STATES))
        return requests.ListJobs(
            self.queue,
            state=job.state if job else self.choose(*STATES),
            limit=self.choose(1, 2, 100),
            after=job and self.choose(None, get_position(job)),
            type=self.choose(None, self.choose(*TYPES)),
            is_descending=self.has_chance(0.5),
            parts=self.sample(ALL_PARTS, 4),
        )

    def create_other(self):
        texts = (None, '"x"', '"y"')
        kind, name = self.choose("schedule", "worker"), self.choose("m", "M")
        return self.choose(
            requests.CountJobs(self.queue),
            requests.CountJobs(self.queue),
            requests.GetJobs(self.queue, self.sample(IDS, 4), self.sample(ALL_PARTS, 4)),
            requests.SetPaused(self.queue, not self.model.is_paused and self.has_chance(0.4)),
            requests.SetPaused(self.queue, False),
            requests.SwapMetadata(self.queue, kind, name, self.choose(*texts), self.choose(*texts)),
        )


def to_plain_value(value):
    """Makes lists and tuples, which the contract does not distinguish, compare equal."""
    if hasattr(value, "_asdict"):
        return {name: to_plain_value(item) for name, item in value._asdict().items()}
    return [to_plain_value(item) for item in value] if isinstance(value, list | tuple) else value


def is_match(path, actual, expected):
    if path == "result.wait_ms" and actual and expected:
        return abs(actual - expected) < TOLERANCE_MS
    if path == "result.created_at" and expected is None:  # No job was added.
        return True
    return actual == expected and type(actual) is type(expected)


def find_differences(path, actual, expected):
    if isinstance(actual, dict) and isinstance(expected, dict):
        for name in actual | expected:
            yield from find_differences(f"{path}.{name}", actual.get(name), expected.get(name))
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(f"{path}[{index}]", *pair)
    elif not is_match(path, actual, expected):
        yield f"{path}: the store has {actual!r}, the model expects {expected!r}"


def format_request(request):
    values = to_json_value(request)
    arguments = [f"{name}={value}" for name, value in values.items() if name not in ("queue", "operation")]
    return f"{values['operation']}({', '.join(arguments)})"


def has_short_delay(request):
    additions = [request] if hasattr(request, "options") else getattr(request, "children", [])
    options = [*(each.options for each in additions), *getattr(request, "settlements", [])]
    return any(each.delay_ms == SHORT_DELAY_MS for each in options)


async def run_seed(store, seed):
    """Returns a report of the first difference from the model, or None."""
    queue, model, trace = f"seed{seed}", QueueModel(), []
    generator = RequestGenerator(seed, queue, model)
    for step in range(STEP_COUNT):
        request = generator.create_request()
        trace.append(f"{step:3} {format_request(request)}")
        previous_state = [f"    {job}" for job in model.jobs.values()] + [f"    owners: {model.owners}"]
        submitted = store.submit(request), store.submit(requests.GetJobs(queue, IDS, ALL_PARTS))
        try:
            result, records = [await promise for promise in submitted]
        except Exception as error:
            error.add_note("\n".join([f"Seed {seed}:", *trace]))
            raise
        records_by_id = {record.id: record for record in records if record}
        expected = model.apply(request, records_by_id)
        differences = list(find_differences("result", to_plain_value(result), to_plain_value(expected)))
        for job_id, record in zip(IDS, records, strict=True):
            expected_record = job.to_record(ALL_PARTS) if (job := model.jobs.get(job_id)) else None
            if record != expected_record:
                differences += find_differences(f"job {job_id}", *to_plain_value([record, expected_record]))
        if differences:
            return "\n".join(
                [
                    *trace,
                    "Before the last request:",
                    *previous_state,
                    f"Seed {seed}, step {step}:",
                    *differences,
                ]
            )
        if has_short_delay(request):
            await asyncio.sleep(0.004)
    return None


@pytest.fixture
def opened_store(store):
    yield (opened := open_store(store))
    finish(opened.flush())


async def test_random_requests_match_the_model(opened_store):
    """Seeds run concurrently, each in its own queue, so this also shows that queues are independent."""
    for start in range(0, len(SEEDS), 8):
        reports = await asyncio.gather(*(run_seed(opened_store, seed) for seed in SEEDS[start : start + 8]))
        if report := min(filter(None, reports), key=len, default=None):
            pytest.fail(report, pytrace=False)
