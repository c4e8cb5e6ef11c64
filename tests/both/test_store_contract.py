"""The parts of the store contract that the model-based test does not cover: real time, sizes and events."""

import asyncio
import os
import time
from itertools import pairwise

import pytest

from anyworker.stores.records import (
    APPENDED,
    EXPIRY_ERROR,
    LEASE_ENDED,
    MAX_ERROR_COUNT,
    MAX_LEASE_DOUBLINGS,
    MESSAGE,
    NEVER,
    RELEASED,
    Claim,
    Event,
    Feed,
    HistoryEntry,
    JobOptions,
    Lease,
    Rate,
    Settlement,
)
from anyworker.stores.requests import (
    MAX_HISTORY_PAGE_LENGTH,
    MAX_REPLY_BYTES,
    MAX_TIMER_COUNT,
    AddJobs,
    CancelJob,
    Children,
    CountJobs,
    GetJobs,
    ListJobs,
    ListQueues,
    PruneJobs,
    Publish,
    PurgeJobs,
    RemoveJob,
    RenewLeases,
    RetryJob,
    SendSignal,
    SetPaused,
    SettleAndClaim,
    SyncHistory,
    UpdateJob,
)
from anyworker.stores.urls import open_store
from support import wait_until
from waiting import finish

HOUR_MS = 3_600_000
LARGE_TEXT = f'"{"x" * (MAX_REPLY_BYTES // 2)}"'  # Two of them exceed the limit.


class Client:
    """Submits requests for one queue, and remembers the lease of each job that it claims."""

    def __init__(self, store, queue):
        self.store, self.queue = store, queue
        self.leases = {}

    def submit(self, request_class, *arguments, **keywords):
        return self.store.submit(request_class(self.queue, *arguments, **keywords))

    def add(self, *ids, data="1", job_type="t", may_replace=False, **options):
        return self.submit(AddJobs, JobOptions(job_type, **options), dict.fromkeys(ids, data), may_replace)

    async def claim(self, limit=10, types=None, lease_ms=HOUR_MS, auto_renew=False, **options):
        claim = Claim(os.urandom(8).hex(), types, limit, lease_ms, auto_renew=auto_renew, **options)
        result = await self.submit(SettleAndClaim, claim=claim)
        self.leases |= {job.id: Lease(job.id, claim.token) for job in result.jobs}
        return result

    async def poll_claim(self, **options):
        while not (result := await self.claim(**options)).jobs:
            await asyncio.sleep(min(result.wait_ms, 100) / 1000)
        return result.jobs

    def settle(self, job_id, outcome, **options):
        return self.submit(SettleAndClaim, [Settlement(*self.leases[job_id], outcome, **options)])

    def add_children(self, parent_id, *ids):
        """Records the first step of `parent_id`."""
        children = Children(JobOptions("t"), dict.fromkeys(ids, "1"))
        return self.submit(SyncHistory, self.leases[parent_id], 0, "1", 0, [children])

    async def start_chain(self, *ids):
        """Leaves each job running, as the only child of the previous one."""
        await self.add(ids[0])
        await self.claim()
        for parent_id, child_id in pairwise(ids):
            await self.add_children(parent_id, child_id)
            await self.claim()

    def make_overdue(self, *ids):
        return self.submit(RenewLeases, [self.leases[job_id] for job_id in ids], 0)

    async def get_job(self, job_id, *parts):
        return (await self.submit(GetJobs, [job_id], parts))[0]

    async def listen(self, kind="jobs", name=None):
        events = []
        await self.store.listen(Feed(kind, name or self.queue), events.extend)
        return events

    async def take_events(self, events):
        """Removes and returns all events so far. Adding a job marks their end."""
        marker = Event("created", os.urandom(8).hex(), "marker")
        await self.add(marker.id, job_type=marker.type, delay_ms=HOUR_MS)
        await wait_until(lambda: marker in events)
        taken, events[:] = events[: events.index(marker)], []
        return taken


@pytest.fixture
def client(store):
    yield (client := Client(open_store(store), "q"))
    for listener in list(client.store.listeners):
        client.store.unlisten(listener)
    client.store.stop_renewing("q", list(client.leases.values()))
    finish(client.store.flush())


def get_ids(jobs):
    return [job.id for job in jobs]


# Time


async def test_a_delayed_job_is_claimed_no_earlier_than_its_due_time(client):
    created_at, _ = await client.add("a", delay_ms=150)
    (job,) = await client.poll_claim()
    assert abs(created_at - time.time() * 1000) < 30_000
    assert job.started_at >= job.due_at == created_at + 150


async def test_a_lease_that_is_not_renewed_expires_no_earlier_than_its_end(client):
    await client.add("a")
    (first,) = (await client.claim(lease_ms=200)).jobs
    (second,) = await client.poll_claim()
    assert second.started_at >= first.started_at + 200
    assert (second.expiry_count, second.attempts, second.run_count) == (1, 1, 2)


async def test_each_expiry_doubles_the_next_lease_up_to_a_limit(client):
    await client.add("a")
    lease_hours = []
    for _ in range(MAX_LEASE_DOUBLINGS + 2):
        lease_hours.append(round((await client.claim()).wait_ms / HOUR_MS))
        await client.make_overdue("a")
    assert lease_hours == [1, 2, 4, 8, 16, 32, 64, 64]


async def test_a_lease_is_renewed_automatically_until_stop_renewing(client):
    await client.add("a")
    await client.claim(lease_ms=200, auto_renew=True)
    await asyncio.sleep(0.4)
    assert not (await client.claim()).jobs
    client.store.stop_renewing("q", [client.leases["a"]])
    assert get_ids(await client.poll_claim()) == ["a"]


@pytest.mark.parametrize("request_class", [CancelJob, RemoveJob])
async def test_a_renewal_reports_a_revoked_or_lost_lease(client, store, request_class):
    events = await client.listen("work")
    await client.add("a")
    await client.claim(lease_ms=200, auto_renew=True)
    await client.submit(request_class, "a")
    if store.startswith("memory:"):  # It renews only before a request.
        await asyncio.sleep(0.1)
        await client.submit(CountJobs)
    await wait_until(lambda: Event(LEASE_ENDED, "a", detail=client.leases["a"].token) in events)


async def test_a_rate_allows_its_limit_in_any_period(client):
    await client.add(*"abcde")
    jobs = []
    while len(jobs) < 5:
        jobs += await client.poll_claim(rates=[Rate("r", "t", 2, 150)])
    assert get_ids(jobs) == [*"abcde"]
    assert min(later.started_at - job.started_at for job, later in zip(jobs, jobs[2:], strict=False)) >= 150


async def test_a_job_is_pruned_once_its_keep_ms_has_elapsed(client):
    await client.add("short", keep_ms=50)
    await client.add("long", keep_ms=HOUR_MS)
    for job in (await client.claim()).jobs:
        await client.settle(job.id, "complete")
    await asyncio.sleep(0.06)
    assert await client.submit(PruneJobs, 1, None, 10) == 1
    assert get_ids((await client.submit(ListJobs, "completed", 10)).jobs) == ["long"]


# Sizes


async def test_replies_end_with_the_record_that_exceeds_the_byte_limit(client):
    for job_id in "abc":
        await client.add(job_id, data=LARGE_TEXT)
    assert get_ids(await client.submit(GetJobs, [*"cba"], ["data"])) == ["c", "b"]
    page = await client.submit(ListJobs, "waiting", 10, parts=["data"])
    assert (get_ids(page.jobs), page.is_truncated) == (["a", "b"], True)
    page = await client.submit(ListJobs, "waiting", 10, parts=["result"])
    assert (get_ids(page.jobs), page.is_truncated) == (["a", "b", "c"], False)
    result = await client.claim()
    assert (get_ids(result.jobs), result.wait_ms) == (["a", "b"], 0)
    assert (await client.get_job("c")).state == "waiting"


async def test_a_record_that_alone_exceeds_the_byte_limit_is_returned_whole(client):
    await client.add("a", "b")
    await client.claim(1)
    for step_count in range(2):
        await client.submit(SyncHistory, client.leases["a"], 2, LARGE_TEXT, step_count)
    (job,) = await client.submit(GetJobs, ["a", "b"], ["history"])
    assert [entry.text == LARGE_TEXT for entry in job.history] == [True, True]


async def test_a_history_page_ends_with_the_entry_that_exceeds_the_byte_limit(client):
    await client.start_chain("a")
    for step_count in range(3):
        await client.submit(SyncHistory, client.leases["a"], 3, LARGE_TEXT, step_count)
    pages = [await client.submit(SyncHistory, client.leases["a"], start) for start in (0, 2)]
    assert [(len(page.entries), page.length) for page in pages] == [(2, 3), (1, 3)]


async def test_a_fan_out_is_read_in_pages_in_the_order_of_its_settlements(client):
    ids = [f"child{index}" for index in range(MAX_HISTORY_PAGE_LENGTH + 1)]
    await client.start_chain("parent")
    for step_count, batch in enumerate([ids[start : start + 1000] for start in range(0, len(ids), 1000)]):
        children = Children(JobOptions("t"), dict.fromkeys(batch, "1"))
        page = await client.submit(SyncHistory, client.leases["parent"], 0, "1", step_count, [children])
    expected = []
    while jobs := (await client.claim(500)).jobs[::-1]:
        await client.submit(
            SettleAndClaim, [Settlement(*client.leases[job.id], "complete", "7") for job in jobs]
        )
        expected += [HistoryEntry("child", f"{job.id} completed 7") for job in jobs]
    first = await client.submit(SyncHistory, client.leases["parent"], page.length)
    second = await client.submit(SyncHistory, client.leases["parent"], page.length + len(first.entries))
    assert (len(first.entries), first.length) == (MAX_HISTORY_PAGE_LENGTH, page.length + len(ids))
    assert [*first.entries, *second.entries] == expected


async def test_only_the_latest_errors_are_kept(client):
    await client.add("a")
    errors = [f'{{"message":"{index}"}}' for index in range(MAX_ERROR_COUNT + 2)]
    claims = [Claim(f"token{index}", None, 1, HOUR_MS, auto_renew=False) for index in range(len(errors))]
    submitted = []
    for claim, error in zip(claims, errors, strict=True):
        submitted.append(client.submit(SettleAndClaim, claim=claim))
        submitted.append(client.submit(SettleAndClaim, [Settlement("a", claim.token, "retry", error=error)]))
    await asyncio.gather(*submitted)
    assert list((await client.get_job("a", "errors")).errors) == errors[2:]


async def test_a_claim_ends_a_bounded_number_of_delays_and_reports_that_more_are_due(client):
    await client.add(*map(str, range(MAX_TIMER_COUNT)), delay_ms=1)
    await client.add("last", delay_ms=1)
    await asyncio.sleep(0.01)
    assert [(await client.claim(types=["other"])).wait_ms for _ in range(2)] == [0, None]


async def test_one_claim_recovers_all_the_jobs_of_a_dead_consumer(client):
    ids = [f"job{index}" for index in range(500)]
    await client.add(*ids)
    await client.claim(500)
    await client.make_overdue(*ids)
    assert get_ids((await client.claim(500)).jobs) == ids


# Sequences that random requests seldom reach


async def test_a_job_that_expires_in_every_isolated_run_fails_with_an_error_for_each(client):
    await client.add("a", max_attempts=2)
    while (await client.claim()).jobs:
        await client.submit(UpdateJob, client.leases["a"], is_isolated=True)
        await client.make_overdue("a")
    job = await client.get_job("a", "errors")
    assert (job.state, job.attempts, list(job.errors)) == ("failed", 2, [EXPIRY_ERROR] * 2)


async def test_an_isolated_expiry_is_final_once_expiries_exceed_max_attempts(client):
    await client.add("a", max_attempts=2)
    for is_isolated in False, False, True:
        await client.claim()
        await client.submit(UpdateJob, client.leases["a"], is_isolated=is_isolated)
        await client.make_overdue("a")
    await client.claim()
    job = await client.get_job("a")
    assert (job.state, job.attempts, job.expiry_count) == ("failed", 2, 3)


async def test_isolation_ends_with_its_run(client):
    await client.add("a", max_attempts=1)
    await client.claim()
    await client.submit(UpdateJob, client.leases["a"], is_isolated=True)
    await client.settle("a", "release")
    await client.claim()
    await client.make_overdue("a")
    assert get_ids((await client.claim()).jobs) == ["a"]


async def test_keep_count_ignores_only_leased_and_exempt_jobs(client):
    await client.add("leased")
    await client.claim()
    await client.add("own_keep", keep_ms=HOUR_MS)
    await client.add("plain")
    await client.add("exempt", keep_ms=HOUR_MS, is_count_exempt=True)
    for job_id in "leased", "own_keep", "plain", "exempt":
        await client.submit(CancelJob, job_id)
    assert await client.submit(PruneJobs, None, 1, 10) == 1
    assert await client.get_job("own_keep") is None


async def test_a_repeated_claim_returns_the_same_jobs_and_settles_nothing_twice(client):
    await client.add(*"abcd")
    await client.claim(1)
    claim = Claim("repeated", None, 2, HOUR_MS, auto_renew=False)
    request = SettleAndClaim("q", [Settlement(*client.leases["a"], "retry", error='"once"')], claim)
    first, second = await client.store.submit(request), await client.store.submit(request.get_repeat())
    assert get_ids(first.jobs) == ["a", "b"]
    assert (list(second.refused_ids), list(second.jobs)) == (["a"], list(first.jobs))


async def test_a_repeated_step_adds_and_retries_no_child(client):
    await client.start_chain("parent", "child")
    await client.settle("child", "fail", error='"e"')
    page = await client.add_children("parent", "child", "other")
    assert list(page.entries) == [("step", "1"), ("child", 'child failed "e"')]
    assert [job and job.state for job in await client.submit(GetJobs, ["child", "other"])] == ["failed", None]


async def test_a_step_resets_the_expiry_count_and_ends_isolation(client):
    await client.add("a", max_attempts=1)
    for step_count in range(3):
        await client.claim()
        await client.submit(UpdateJob, client.leases["a"], is_isolated=True)
        await client.submit(SyncHistory, client.leases["a"], 0, "1", step_count)
        await client.make_overdue("a")
    assert [job.expiry_count for job in (await client.claim()).jobs] == [1]


async def test_a_child_that_fails_by_expiry_wakes_its_parent_in_the_same_claim(client):
    await client.start_chain("parent")
    children = Children(JobOptions("t", max_attempts=1), {"child": "1"})
    await client.submit(SyncHistory, client.leases["parent"], 0, "1", 0, [children])
    await client.settle("parent", "suspend", read_length=1, wake_length=9)
    await client.claim()
    await client.submit(UpdateJob, client.leases["child"], is_isolated=True)
    await client.make_overdue("child")
    assert get_ids((await client.claim()).jobs) == ["parent"]
    assert (await client.get_job("parent", "history")).history[-1].text == f"child failed {EXPIRY_ERROR}"


async def test_a_job_in_backoff_after_a_suspension_is_not_woken_by_a_signal(client):
    await client.start_chain("a")
    await client.settle("a", "suspend", delay_ms=1, read_length=0, wake_length=1)
    await client.poll_claim()
    await client.settle("a", "retry", delay_ms=HOUR_MS)
    await client.submit(SendSignal, "a", "1")
    assert (await client.get_job("a")).state == "delayed"


@pytest.mark.parametrize("outcome", ["complete", "fail"])
async def test_cancellation_reaches_the_descendants_of_a_finished_child(client, outcome):
    await client.start_chain(*"abcd")
    await client.settle("b", outcome)
    await client.submit(CancelJob, "a")
    assert [job.state for job in await client.submit(GetJobs, [*"acd"])] == ["cancelled"] * 3


async def test_a_drop_revokes_the_lease_of_a_child_that_is_settled_later_in_the_same_request(client):
    await client.start_chain("parent", "child")
    settlements = [
        Settlement(*client.leases["parent"], "drop"),
        Settlement(*client.leases["child"], "complete"),
    ]
    await client.submit(SettleAndClaim, settlements)
    child = await client.get_job("child")
    assert (child.state, child.is_leased) == ("cancelled", False)


async def test_a_job_that_reuses_an_id_is_not_the_parent_of_the_earlier_children(client):
    await client.start_chain("parent", "child")
    await client.settle("parent", "fail")
    await client.add("parent", may_replace=True)
    await client.submit(CancelJob, "parent")
    await client.settle("child", "complete")
    parent, child = await client.submit(GetJobs, ["parent", "child"])
    assert (parent.history_length, parent.child_permille, child.state) == (0, 0, "completed")


async def test_queues_that_have_jobs_or_are_paused_are_listed(client):
    await client.add("a")
    await client.store.submit(SetPaused("paused%20queue", True))
    assert set(await client.store.submit(ListQueues(""))) == {"q", "paused%20queue"}


# Events


async def test_each_step_of_an_attempt_has_its_event(client):
    events = await client.listen()
    await client.add("a")
    await client.claim()
    await client.submit(UpdateJob, client.leases["a"], progress="[1]")
    await client.submit(UpdateJob, client.leases["a"], permille=5, is_isolated=True)
    await client.submit(SyncHistory, client.leases["a"], 0, "1")
    await client.settle("a", "complete", result="2")
    assert await client.take_events(events) == [
        Event("created", "a", "t"),
        Event("started", "a", "t"),
        Event("progress", "a", "t", "[1]"),
        Event("completed", "a", "t"),
    ]


async def test_each_outcome_has_its_event(client):
    cases = [
        ("fail", None, "failed"),
        ("fail", 0, "retrying"),
        ("drop", None, "cancelled"),
        ("retry", HOUR_MS, "retrying"),
        ("release", None, RELEASED),
        ("unclaim", None, RELEASED),
    ]
    await client.add(*"abcdef")
    await client.claim()
    events, expected = await client.listen(), []
    await client.take_events(events)
    for job_id, (outcome, delay_ms, event_name) in zip("abcdef", cases, strict=True):
        await client.settle(job_id, outcome, delay_ms=delay_ms)
        expected.append(Event(event_name, job_id, "t"))
    assert await client.take_events(events) == expected


@pytest.mark.parametrize(
    ("delay_ms", "wake_length", "is_released"), [(None, 1, False), (HOUR_MS, 1, True), (None, 0, True)]
)
async def test_a_suspension_is_announced_unless_it_has_no_end(client, delay_ms, wake_length, is_released):
    events = await client.listen()
    await client.start_chain("a")
    await client.take_events(events)
    await client.settle("a", "suspend", delay_ms=delay_ms, read_length=0, wake_length=wake_length)
    assert await client.take_events(events) == [Event(RELEASED, "a", "t")] * is_released
    assert ((await client.get_job("a")).due_at != NEVER) == is_released


async def test_a_signal_is_announced_to_a_running_job_and_releases_a_suspended_one(client):
    events = await client.listen("work")
    await client.add("running", "suspended", "waiting")
    await client.claim(2)
    await client.settle("suspended", "suspend", read_length=0, wake_length=9)
    await client.take_events(events)
    for job_id in "running", "suspended", "waiting":
        await client.submit(SendSignal, job_id, "1")
    assert await client.take_events(events) == [
        Event(APPENDED, "running", "t"),
        Event(RELEASED, "suspended", "t"),
    ]


@pytest.mark.parametrize(("is_suspended", "event_name"), [(False, APPENDED), (True, RELEASED)])
async def test_the_outcome_of_a_child_is_announced_to_its_parent(client, is_suspended, event_name):
    events = await client.listen()
    await client.start_chain("parent", "child")
    if is_suspended:
        await client.settle("parent", "suspend", read_length=1, wake_length=2)
    await client.take_events(events)
    await client.settle("child", "complete")
    assert set(await client.take_events(events)) == {
        Event("completed", "child", "t"),
        Event(event_name, "parent", "t"),
        Event("progress", "parent", "t"),
    }


async def test_progress_is_announced_for_each_ancestor_whose_permille_changes(client):
    events = await client.listen()
    await client.start_chain("root")
    await client.add_children("root", "middle", "sibling")
    await client.claim()
    await client.add_children("middle", "leaf")
    await client.claim()
    await client.take_events(events)
    for permille, ancestor_ids in (1, ["middle"]), (2, ["middle", "root"]), (2, []):
        await client.submit(UpdateJob, client.leases["leaf"], progress="[1]", permille=permille)
        expected = {Event("progress", job_id, "t") for job_id in ancestor_ids}
        assert set(await client.take_events(events)) == {Event("progress", "leaf", "t", "[1]"), *expected}


async def test_the_progress_event_of_a_job_with_children_has_no_detail(client):
    events = await client.listen()
    await client.start_chain("parent", "child")
    await client.take_events(events)
    await client.submit(UpdateJob, client.leases["parent"], progress="[1]", permille=500)
    assert await client.take_events(events) == [Event("progress", "parent", "t")]


@pytest.mark.parametrize("request_class", [CancelJob, RemoveJob])
async def test_a_cascading_cancellation_has_an_event_for_each_job_from_the_root_down(client, request_class):
    events = await client.listen()
    await client.start_chain(*"abc")
    await client.take_events(events)
    await client.submit(request_class, "a")
    assert await client.take_events(events) == [Event("cancelled", job_id, "t") for job_id in "abc"]


async def test_each_kind_of_expiry_has_its_event(client):
    events = await client.listen()
    await client.add("shared", "isolated")
    await client.add("last", max_attempts=1)
    await client.claim()
    for job_id in "isolated", "last":
        await client.submit(UpdateJob, client.leases[job_id], is_isolated=True)
    await client.make_overdue("shared", "isolated", "last")
    await client.take_events(events)
    await client.claim(types=["other"])
    names = {event.id: event.name for event in await client.take_events(events)}
    assert names == {"shared": RELEASED, "isolated": "retrying", "last": "failed"}


async def test_administrative_requests_have_events_only_when_they_change_a_job(client):
    events = await client.listen()
    await client.add("a", "b")
    await client.take_events(events)
    await client.add("a")
    for request_class in CancelJob, CancelJob, RetryJob, RetryJob, RemoveJob, RemoveJob:
        await client.submit(request_class, "a")
    await client.submit(PurgeJobs, "waiting", 10)
    await client.submit(SetPaused, False)
    assert await client.take_events(events) == [
        Event("cancelled", "a", "t"),
        Event("retrying", "a", "t"),
        Event("cancelled", "a", "t"),
        Event(RELEASED),
    ]


async def test_the_next_owner_of_a_concurrency_key_is_announced(client):
    events = await client.listen("work")
    await client.add("a", concurrency_key="k")
    await client.add("b", job_type="u", concurrency_key="k")
    await client.claim()
    await client.take_events(events)
    await client.settle("a", "complete")
    assert Event(RELEASED, "b", "u") in await client.take_events(events)


async def test_the_end_of_a_revoked_lease_is_announced_only_if_the_job_was_retried(client):
    events = await client.listen()
    await client.add("a", "b")
    await client.claim()
    for request_class, job_id in (CancelJob, "a"), (CancelJob, "b"), (RetryJob, "b"):
        await client.submit(request_class, job_id)
    await client.take_events(events)
    for job_id in "ab":
        await client.settle(job_id, "complete")
    assert await client.take_events(events) == [Event(RELEASED, "b", "t")]


async def test_the_work_feed_has_the_events_that_wake_or_stop_a_consumer(client):
    events = await client.listen("work")
    await client.add("a")
    for outcome in "retry", "release":
        await client.claim()
        await client.settle("a", outcome)
    await client.submit(CancelJob, "a")
    names = [event.name for event in await client.take_events(events) if event.name != "started"]
    assert names == ["created", "retrying", RELEASED, "cancelled"]


async def test_a_listener_receives_only_the_events_of_its_queue(client):
    events = await client.listen()
    await Client(client.store, "q2").add("a")
    assert await client.take_events(events) == []


async def test_a_removed_listener_receives_nothing(client):
    events, removed_events = await client.listen(), []
    await client.store.listen(Feed("jobs", "q"), removed_events.extend)
    client.store.unlisten(removed_events.extend)
    await client.take_events(events)
    assert removed_events == []


async def test_messages_reach_the_current_listeners_of_the_bus_in_order(client):
    events = await client.listen("bus", "news")
    messages = [Event(MESSAGE, "news", detail=str(index)) for index in range(20)]
    await asyncio.gather(*(client.store.submit(Publish("", message)) for message in messages))
    await wait_until(lambda: len(events) >= len(messages))
    assert events == messages
