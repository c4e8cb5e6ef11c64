"""The database itself: its format, damage to it, its cost, and what the browser may do to it."""

import pytest
from caller import Caller
from indexeddb_dumps import edit_record, restore_dump

IMPORTS = """
from anyworker.stores.records import *
from anyworker.stores.requests import *
from anyworker.stores.urls import open_store
"""
COUNT_REQUESTS = """() => {
    self.counts = { reads: 0, writes: 0 };
    const wrap = (prototype, method, observe) => {
        const original = prototype[method];
        prototype[method] = function (...parameters) {
            const request = original.apply(this, parameters);
            request.addEventListener("success", () => observe(request.result));
            return request;
        };
    };
    for (const { prototype } of [IDBObjectStore, IDBIndex]) {
        prototype.count = null; // It scans without returning records.
        for (const method of ["get", "getAll", "getAllKeys", "openCursor", "openKeyCursor"]) {
            wrap(prototype, method, (result) => (counts.reads += result?.length ?? 1));
        }
    }
    for (const method of ["add", "put", "delete"]) {
        wrap(IDBObjectStore.prototype, method, () => counts.writes++);
    }
}"""


@pytest.fixture
def name(caller, request):
    """The name of the database that `queue` and `store` use."""
    url = f"indexeddb://{request.node.name}"
    caller.run(
        f"{IMPORTS}\nqueue, worker, store = aw.Queue('sms', {url!r}), aw.Worker(), open_store({url!r})"
    )
    yield request.node.name
    caller.run("await worker.stop(0); await queue.close()")


@pytest.fixture
def store_worker(caller, name):
    """The store's Web Worker."""
    with caller.page.expect_worker() as started:
        caller.run("await queue.counts()")
    return started.value


@pytest.fixture
def count_requests(caller, store_worker):
    """`count_requests(code)` returns how many records the code reads and writes."""
    store_worker.evaluate(COUNT_REQUESTS)

    def count(code):
        store_worker.evaluate("counts = { reads: 0, writes: 0 }")
        caller.run(code)
        return store_worker.evaluate("counts")

    return count


@pytest.mark.parametrize(
    ("version", "text"),
    [(3, "has format 3"), (2, "another program's database"), (1, "another program's database")],
)
def test_a_newer_or_foreign_database_is_refused_by_name_and_left_unchanged(caller, name, version, text):
    restore_dump(caller.page, name, {"version": version, "tables": {}})

    for call in "queue.add('t')", "worker.start(queue)":
        kind, message = caller.run(f"await error_of({call})")
        assert (kind, name in message, text in message) == ("StoreError", True, True)
    assert {"name": name, "version": version} in caller.page.evaluate("indexedDB.databases()")


def test_an_open_store_allows_an_upgrade_and_then_refuses_the_database(caller, name):
    caller.run("await queue.counts()")
    restore_dump(caller.page, name, {"version": 3, "tables": {}})

    assert "has format 3" in caller.run("await error_of(queue.add('t'))")[1]


def test_damaged_records_harm_no_other_job(caller, name):
    caller.run("_ = await queue.add_many('t', range(3), ids=['no-data', 'bad-counts', 'intact'])")
    edit_record(caller.page, name, "job_records", ["sms", "no-data"], "record.data = []")
    edit_record(
        caller.page, name, "job_records", ["sms", "bad-counts"], "record.attempts = record.priority = {}"
    )
    edit_record(caller.page, name, "queue_records", "sms", "record.leases = [null, { id: 'absent' }]")

    assert caller.run("""
        worker.register("t", lambda job: job.data)
        await worker.start(queue)
        damaged, *others = [await queue.get(job_id) for job_id in ("no-data", "bad-counts", "intact")]
        (await error_of(damaged.wait()))[0], [await job.wait() for job in others]
    """) == ("JobFailed", [1, 2])


def test_a_connection_that_the_browser_closes_is_reopened(caller, name):
    caller.run("""
        worker.register("t", lambda job: job.data)
        await worker.start(queue)
        await (await queue.add("t", "before", id="a")).wait()
    """)
    session = caller.page.context.new_cdp_session(caller.page)
    origin = caller.page.evaluate("origin")
    session.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "indexeddb"})

    assert caller.run("await (await queue.add('t', 'after', id='a')).wait()") == "after"


def test_a_full_quota_fails_only_the_add_that_exceeds_it(page, served, serve):
    origin = serve(served)
    tab = Caller(page, origin)
    session = page.context.new_cdp_session(page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 2**20})

    kind, message = tab.run("""
        queue, large = aw.Queue(), [os.urandom(50_000) for _ in range(40)]
        small, refused = queue.add("t", 1), queue.add_many("t", large)
        await small
        await error_of(refused)
    """)
    assert (kind, "QuotaExceededError" in message) == ("StoreError", True)

    session.send("Storage.overrideQuotaForOrigin", {"origin": origin})
    assert tab.run("""
        await queue.add("t", 2)
        [job.data for job in await queue.jobs("waiting")], (await queue.counts())["waiting"]
    """) == ([1, 2], 2)


def test_a_clock_that_steps_back_does_not_extend_a_lease(caller, store_worker):
    caller.run("""
        await queue.add("t")
        claim = SettleAndClaim("sms", claim=Claim("token", None, 1, 60_000, auto_renew=False))
        _ = await store.submit(claim)
    """)
    store_worker.evaluate("() => { const { now } = Date; Date.now = () => now() - 3_600_000 }")

    assert 50_000 < caller.run("(await store.submit(claim)).wait_ms") <= 60_000


def test_a_job_costs_one_write_to_add_and_one_to_finish(count_requests):
    assert (
        count_requests("""
        jobs = await queue.add_many("t", range(50))
        await store.submit(SettleAndClaim("sms", claim=Claim("token", None, 50, 60_000)))
        await store.submit(RenewLeases("sms", [Lease(job.id, "token") for job in jobs], 60_000))
        settlements = [Settlement(job.id, "token", "complete", "1") for job in jobs]
        assert not (await store.submit(SettleAndClaim("sms", settlements))).refused_ids
    """)["writes"]
        == 2 * 50 + 4
    )  # Each request also writes the queue's record.


START_PARENT = """
    async def claim_jobs(limit):
        claim = Claim("token", None, limit, 60_000, auto_renew=False)
        return (await store.submit(SettleAndClaim("sms", claim=claim))).jobs

    await queue.add("parent", id="parent")
    await claim_jobs(1)
    lease = Lease("parent", "token")
    children = Children(JobOptions("child"), {str(index): "0" for index in range(50)})
    await store.submit(SyncHistory("sms", lease, 0, "first", 0, [children]))
    settlements = [Settlement(job.id, "token", "complete", "1") for job in await claim_jobs(50)]
"""
SETTLE_CHILDREN = "assert not (await store.submit(SettleAndClaim('sms', settlements))).refused_ids"


def test_a_batch_of_children_updates_their_parent_once(caller, count_requests):
    caller.run(START_PARENT)

    # Each child and its history entry, and then the parent and the queue's record.
    assert count_requests(SETTLE_CHILDREN)["writes"] == 2 * 50 + 2


def test_a_step_neither_reads_nor_rewrites_earlier_history_entries(caller, count_requests):
    caller.run(START_PARENT)
    caller.run(SETTLE_CHILDREN)

    # It reads the queue's record, the job and the new entry, and writes the last two.
    assert count_requests("""
        page = await store.submit(SyncHistory("sms", lease, 51, "second", 1))
        assert page.entries == [HistoryEntry("step", "second")]
    """) == {"reads": 3, "writes": 2}


def test_cancelling_a_parent_reads_none_of_its_finished_children(caller, count_requests):
    caller.run(START_PARENT)
    caller.run(SETTLE_CHILDREN)

    assert count_requests("assert await queue.cancel('parent')")["reads"] == 2


def test_requests_read_no_more_records_as_the_jobs_that_they_skip_increase(caller, count_requests):
    def count_reads(job_count):
        caller.run(f"""
            async def add_jobs(prefix, options):
                data_by_id = {{f"{{prefix}}{{index:03}}": "0" for index in range({job_count})}}
                await store.submit(AddJobs(name, options, data_by_id))

            async def claim_jobs(types, limit):
                claim = Claim("token", types, limit, 60_000, auto_renew=False)
                return (await store.submit(SettleAndClaim(name, claim=claim))).jobs

            name = "of{job_count}"
            await add_jobs("kept", JobOptions("t", keep_ms=MAX_DURATION_MS, is_count_exempt=True))
            settlements = [Settlement(job.id, "token", "complete") for job in await claim_jobs(None, 1000)]
            await store.submit(SettleAndClaim(name, settlements))
            await add_jobs("unhandled", JobOptions("other", priority=9))
            await add_jobs("blocked", JobOptions("t", priority=9, concurrency_key="busy"))
            await add_jobs("delayed", JobOptions("t", delay_ms=3_600_000))
            await add_jobs("waiting", JobOptions("t"))
        """)
        return count_requests("""
            assert [len(await claim_jobs(types, 10)) for types in (["t", "absent"], None)] == [10, 10]
            assert await store.submit(PruneJobs(name, 0, 0, 1000)) == 0
            assert (await store.submit(CountJobs(name))).counts["running"] == 20
            for options in {}, {"type": "t"}, {"is_descending": True}:
                assert len((await store.submit(ListJobs(name, "waiting", 10, **options))).jobs) == 10
        """)["reads"]

    assert 0 < count_reads(60) == count_reads(300)


@pytest.mark.parametrize(
    ("option", "answer", "request_count"),
    [
        ("", "new Promise(() => {})", 1),
        ("", "Promise.reject(new TypeError())", 1),
        ("?persist=false", "0", 0),
    ],
    ids=["unanswered", "rejected", "disabled"],
)
def test_the_first_add_requests_persistence_and_does_not_depend_on_it(
    caller, name, option, answer, request_count
):
    caller.page.evaluate(f"() => {{ self.calls = 0; navigator.storage.persist = () => (calls++, {answer}) }}")

    assert caller.run(f"""
        async with aw.Queue("sms", queue.store + {option!r}) as producer:
            await producer.counts()
            calls_before_add = js.calls
            await producer.add("t"), await producer.add("t")
        calls_before_add, js.calls, (await queue.counts())["waiting"]
    """) == (0, request_count, 2)


def test_any_other_text_after_a_question_mark_is_part_of_the_name(caller):
    caller.run("async with aw.Queue('sms', 'indexeddb://what?persist=no') as other: await other.counts()")

    assert {"name": "what?persist=no", "version": 2} in caller.page.evaluate("indexedDB.databases()")


def test_a_caller_in_a_worker_can_add_jobs_and_read_whether_they_are_persistent(page, served, serve):
    tab = Caller(page, serve(served), "pyodide=./pyodide/&in-worker")

    assert tab.run("(await aw.Queue().add('t')).state, await js.navigator.storage.persisted()") == (
        "waiting",
        False,
    )
