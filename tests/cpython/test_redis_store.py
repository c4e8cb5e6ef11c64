"""What only Redis has: URLs, access control, settings, limits and damage. tests/both covers the contract."""

import time
from itertools import product

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

import anyworker as aw
from anyworker.bus.patterns import compile_pattern
from anyworker.stores.records import MAX_DURATION_MS, STATES, Claim, JobOptions, Lease, Rate, Settlement
from anyworker.stores.redis.routing import create_driver
from anyworker.stores.requests import (
    AddJobs,
    CancelJob,
    Children,
    CountJobs,
    GetJobs,
    ListJobs,
    PruneJobs,
    PurgeJobs,
    RemoveJob,
    RenewLeases,
    SendSignal,
    SettleAndClaim,
    SyncHistory,
    UpdateJob,
)
from support import wait_until
from tools.redis_server import RedisServer, free_port

RECORDS_KEY, PARTS_KEY = "anyworker:{q}:records", "anyworker:{q}:parts"
GARBAGE = b"\x80\x04K\x01."


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


class Client:
    """Runs requests on the queue "q", with no thread."""

    def __init__(self, url):
        self.driver = create_driver(url)

    def run(self, request_class, *arguments, **keywords):
        (outcome,) = self.driver.run([request_class("q", *arguments, **keywords)])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def add(self, ids, job_type="t", **options):
        return self.run(AddJobs, JobOptions(job_type, **options), dict.fromkeys(ids, "1"))

    def claim(self, limit=10, types=None, lease_ms=60_000):
        return self.run(SettleAndClaim, claim=Claim("token", types, limit, lease_ms)).jobs

    def settle(self, jobs, outcome="complete", **fields):
        return self.run(SettleAndClaim, [Settlement(job.id, "token", outcome, **fields) for job in jobs])

    def add_children(self, parent_id, ids, **options):
        children = [Children(JobOptions("t", **options), dict.fromkeys(ids, "1"))]
        return self.run(SyncHistory, Lease(parent_id, "token"), 0, "step", 0, children)

    def count_jobs(self):
        return {state: count for state, count in self.run(CountJobs).counts.items() if count}


@pytest.fixture
def client(server):
    yield (client := Client(server.url))
    client.driver.disconnect()


async def run_one_job(url, name="default"):
    async with aw.Queue(name, url) as queue, aw.Worker() as worker:
        worker.register("t", lambda job: job.data + 1)
        await worker.start(queue)
        return await (await queue.add("t", 1)).wait()


# URLs and access


async def test_a_password_works_and_is_never_shown(tmp_path, caplog):
    caplog.set_level("DEBUG")
    with RedisServer(tmp_path, "--requirepass", "s3cret/@") as server:
        url = server.url.replace("//", "//:s3cret%2F%40@")
        assert await run_one_job(url) == await run_one_job(f"{server.url}?password=s3cret%2F%40") == 2
        with pytest.raises(aw.StoreError, match="password") as wrong:
            await run_one_job(server.url.replace("//", "//:s3cret@"))
        with pytest.raises(ValueError, match="percent-encode") as unencoded:
            aw.Queue(store=server.url.replace("//", "//:s3cret/@@"))
    assert "s3cret" not in f"{caplog.text}{wrong.value}{unencoded.value}{aw.Queue(store=url)!r}"


@pytest.mark.parametrize("credentials", ["", ":wrong@", "nobody:right@"])
def test_a_wrong_or_missing_password_is_unauthorized(tmp_path, credentials):
    with RedisServer(tmp_path, "--requirepass", "right") as server, pytest.raises(aw.Unauthorized):
        Client(server.url.replace("//", f"//{credentials}")).add("a")


@pytest.mark.parametrize("rules", ["~other:* +@all", "~* +@all -evalsha", "~* +@all -hincrby"])
def test_a_request_that_the_acl_forbids_is_unauthorized(server, rules):
    server.execute("ACL", "SETUSER", "app", "on", ">pw", *rules.split())
    with pytest.raises(aw.Unauthorized):
        Client(server.url.replace("//", "//app:pw@")).add("a")


async def test_a_subscription_that_the_acl_forbids_is_unauthorized(server):
    server.execute("ACL", "SETUSER", "app", "on", ">pw", "~*", "resetchannels", "+@all")
    with pytest.raises(aw.Unauthorized):
        await run_one_job(server.url.replace("//", "//app:pw@"))


async def test_a_limited_acl_suffices_and_a_forbidden_info_is_logged_once(server, caplog):
    rules = "~anyworker:* resetchannels &anyworker:* +@all -@dangerous"
    server.execute("ACL", "SETUSER", "app", "on", ">pw", *rules.split())
    assert await run_one_job(server.url.replace("//", "//app:pw@")) == 2
    assert caplog.text.count("since INFO failed") == 1


@pytest.mark.parametrize(
    ("query", "message"), [("allow_data_loss=maybe", "true or false"), ("typo=1", "typo")]
)
def test_an_invalid_url_option_is_named(query, message):
    with pytest.raises(ValueError, match=message):
        aw.Queue(store=f"redis://127.0.0.1:1?{query}")


async def test_url_options_for_the_protocol_and_decoding_are_harmless(server):
    assert await run_one_job(f"{server.url}?protocol=3&decode_responses=true") == 2


async def test_a_queues_keys_share_a_cluster_slot_whatever_its_name(tmp_path):
    with RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        server.execute("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await wait_until(lambda: "cluster_state:ok" in str(server.execute("CLUSTER", "INFO")))
        assert await run_one_job(server.url, "}{odd} name") == 2


# Settings

UNSAFE_SETTINGS = [("appendonly", "no", "yes"), ("maxmemory-policy", "allkeys-lru", "noeviction")]


@pytest.mark.parametrize(("setting", "unsafe_value", "safe_value"), UNSAFE_SETTINGS)
def test_add_names_an_unsafe_setting_until_it_is_fixed(tmp_path, setting, unsafe_value, safe_value):
    with (
        RedisServer(tmp_path, "--maxmemory", "1gb", f"--{setting}", unsafe_value) as server,
        aw.Queue(store=server.url) as queue,
    ):
        with pytest.raises(aw.StoreError, match=f"{setting} is {unsafe_value}.*allow_data_loss=true"):
            queue.add("t").result()
        server.execute("CONFIG", "SET", setting, safe_value)
        queue.add("t").result()
        assert queue.counts().result()["waiting"] == 1


@pytest.mark.parametrize(("policy", "limit"), [("allkeys-lru", "0"), ("volatile-lru", "1gb")])
def test_a_policy_that_cannot_evict_jobs_is_accepted(tmp_path, policy, limit):
    with RedisServer(tmp_path, "--maxmemory-policy", policy, "--maxmemory", limit) as server:
        assert Client(server.url).add("a").existing_ids == []


async def test_an_unsafe_server_is_drained_and_carries_messages_without_allow_data_loss(tmp_path):
    with RedisServer(tmp_path, "--appendonly", "no") as server:
        async with aw.Queue(store=f"{server.url}?allow_data_loss=true") as producer:
            job = await producer.add("t", 1)
            async with aw.Queue(store=server.url) as queue, aw.Worker() as worker:
                worker.register("t", lambda job: job.data)
                await worker.start(queue)
                assert await job.wait() == 1
        async with aw.Bus(server.url) as bus, bus.subscribe("a") as messages:
            await bus.publish("a", 2)
            assert (await anext(messages)).data == 2


# Limits


def test_a_full_server_refuses_an_add_whole(server, client):
    client.add("a")
    server.execute("CONFIG", "SET", "maxmemory", 1)
    for options in {}, {"concurrency_key": "k"}:
        with pytest.raises(aw.StoreError, match="maxmemory"):
            client.add("bc", **options)
    assert client.count_jobs() == {"waiting": 1}


def test_a_full_server_refuses_a_signal(server, client):
    client.add("a")
    client.settle(client.claim(), "suspend", read_length=0, wake_length=1)
    server.execute("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(aw.StoreError, match="maxmemory"):
        client.run(SendSignal, "a", "1")
    assert client.count_jobs() == {"delayed": 1}


def test_a_full_server_lets_a_running_job_add_children(server, client):
    client.add("p")
    client.claim()
    server.execute("CONFIG", "SET", "maxmemory", 1)
    client.add_children("p", "ab")
    assert client.count_jobs() == {"running": 1, "waiting": 2}


async def test_a_full_server_can_be_drained_with_rates_progress_and_steps(server):
    async with aw.Queue("q", server.url) as queue, aw.Worker() as worker:
        jobs = [await queue.add("plain"), await queue.add("composed", concurrency_key="k")]
        server.execute("CONFIG", "SET", "maxmemory", 1)
        worker.register("plain", lambda job: 1)
        worker.register("composed", worker.compose(["plain", "progress:half", "plain"]), rate=(10, 1.0))
        await worker.start(queue)
        assert [await job.wait() for job in jobs] == [1, 1]


def test_a_full_server_renews_leases(server, client):
    client.add("a")
    client.claim()
    server.execute("CONFIG", "SET", "maxmemory", 1)
    renewals = [RenewLeases("q", [Lease("a", "token")], 60_000)] * 20  # Some share a millisecond.
    assert client.driver.run(renewals) == [["valid"]] * 20


def test_a_request_may_name_more_jobs_than_lua_can_unpack(client):
    ids = [str(number) for number in range(9000)]
    client.add(ids)
    assert client.settle(client.claim(9000), result="2").refused_ids == []
    assert [job.result for job in client.run(GetJobs, ids, ["result"])] == ["2"] * 9000


def test_a_job_may_have_more_children_and_history_entries_than_lua_can_unpack(server, client):
    client.add("p")
    client.claim()
    client.add_children("p", map(str, range(9000)))
    client.run(CancelJob, "p")
    assert client.count_jobs() == {"cancelled": 9001}
    assert len(client.run(GetJobs, ["p"], ["history"])[0].history) == 9002
    client.run(RemoveJob, "p")
    assert not server.execute("EXISTS", PARTS_KEY)


def test_reading_the_end_of_a_history_reads_no_earlier_entry(server, client):
    client.add("p")
    client.claim()
    client.driver.run([SendSignal("q", "p", str(number)) for number in range(100)])
    server.execute("CONFIG", "RESETSTAT")
    assert client.run(SyncHistory, Lease("p", "token"), 99).entries == [("signal", "99")]
    assert server.execute("INFO", "commandstats")["cmdstat_hget"]["calls"] == 1


def test_a_batch_of_children_is_settled_with_a_constant_number_of_commands(server, client):
    def count_commands(jobs):
        server.execute("CONFIG", "RESETSTAT")
        client.settle(jobs, result="1")
        return sum(each["calls"] for each in server.execute("INFO", "commandstats").values())

    client.add("p")
    client.claim()
    client.add_children("p", map(str, range(100)))
    assert count_commands(client.claim(2)) == count_commands(client.claim(98))


def test_jobs_that_must_be_skipped_slow_no_claim_prune_or_listing(server, client):
    def measure_microseconds(request):
        """The server's own time, at best."""
        samples = []
        for _ in range(5):
            server.execute("CONFIG", "RESETSTAT")
            client.driver.run([request])
            samples.append(server.execute("INFO", "commandstats")["cmdstat_evalsha"]["usec"])
        return min(samples)

    def add_jobs_to_skip(numbers):
        client.add([f"kept{number}" for number in numbers], keep_ms=MAX_DURATION_MS, is_count_exempt=True)
        client.settle(client.claim(len(numbers), ["t"]))
        client.add([f"blocked{number}" for number in numbers], concurrency_key="busy")
        client.add([f"unhandled{number}" for number in numbers], "other", priority=1)
        client.claim(1, ["t"])

    requests = [
        SettleAndClaim("q", claim=Claim("idle", ["t"], 10, 1000)),
        PruneJobs("q", 0, 0, 100),
        ListJobs("q", "waiting", 5, type="t", is_descending=True),
        CountJobs("q"),
    ]
    add_jobs_to_skip(range(10))
    baselines = [measure_microseconds(request) for request in requests]
    add_jobs_to_skip(range(10, 6000))
    for request, baseline in zip(requests, baselines, strict=True):
        assert measure_microseconds(request) < 10 * baseline, request


def test_a_request_that_cannot_be_encoded_fails_alone(client):
    failure, result = client.driver.run([AddJobs("q", JobOptions("t"), {"a": data}) for data in ("€", "1")])
    assert (type(failure), result.existing_ids) == (aw.StoreError, [])


# The stored format


def test_the_shortcuts_for_plain_jobs_have_the_effect_of_the_general_scripts(client):
    def mask_times(job):
        names = ("created_at", "due_at", "started_at", "finished_at")
        return job._replace(**{name: bool(getattr(job, name)) for name in names})

    def run_jobs(queue, uses_shortcuts):
        """An existing id, an unused rate and `clears_history` each rule out a shortcut."""
        options = JobOptions("t", priority=-3, max_attempts=5, timeout_ms=7)
        ids = ["a", "b", "c", "first"] if uses_shortcuts else ["first", "a", "b", "c"]
        claim = Claim("token", ["t", "u"], 2, 60_000, [] if uses_shortcuts else [Rate("r", "other", 1, 1)])

        def complete(job_id, result=None, token="token"):
            return Settlement(job_id, token, "complete", result, clears_history=not uses_shortcuts)

        requests = [
            AddJobs(queue, JobOptions("u"), {"first": "0"}),
            AddJobs(queue, options, {job_id: f'"{job_id}"' for job_id in ids}),
            SettleAndClaim(queue, claim=claim),
            SettleAndClaim(queue, [complete("first", "1"), complete("a")], claim),
            SettleAndClaim(queue, [complete("b", "2"), complete("b", "3")]),
            SettleAndClaim(queue, [complete("c", token="wrong")]),
        ]
        _, _, *results = client.driver.run(requests)
        pages = client.driver.run([ListJobs(queue, state, 9, parts=["data", "result"]) for state in STATES])
        job_lists = [sorted(map(mask_times, each.jobs)) for each in (*results, *pages)]
        return job_lists, [result.refused_ids for result in results]

    job_lists, refused_ids = run_jobs("shortcuts", True)
    assert (job_lists, refused_ids) == run_jobs("general", False)
    assert refused_ids == [[], [], ["b"], ["c"]]


def test_a_newer_format_is_refused_by_name(server, client):
    server.execute("HSET", "anyworker:{q}:about", "format", 3)
    with pytest.raises(aw.StoreError, match="has format 3"):
        client.add("a")
    assert server.execute("KEYS", "*") == [b"anyworker:{q}:about"]


def test_reading_a_queue_that_does_not_exist_creates_no_key(server, client):
    assert (client.count_jobs(), client.claim(), client.run(GetJobs, ["a"])) == ({}, [], [None])
    assert server.execute("KEYS", "*") == []


def test_deleted_jobs_leave_nothing_behind(server, client):
    client.add("ab", concurrency_key="k", headers="{}", keep_ms=1)
    client.add("c", delay_ms=60_000)
    client.settle(client.claim(), "retry", error="{}")
    jobs = client.claim()
    client.run(UpdateJob, Lease("a", "token"), progress="1")
    client.add_children("a", "de")
    client.settle(jobs, result="3")
    client.claim()
    assert sum(client.run(PurgeJobs, state, 10) for state in STATES) == 5
    assert server.execute("KEYS", "anyworker:{q}:*") == [b"anyworker:{q}:about"]


def test_clearing_a_history_deletes_the_entries_that_the_same_request_has_appended(server, client):
    client.add("p")
    parents = client.claim()
    client.add_children("p", "a")
    client.settle([*client.claim(), *parents], clears_history=True)
    assert not server.execute("EXISTS", PARTS_KEY)


async def test_damaged_jobs_fail_and_the_consumer_goes_on(server):
    async with aw.Queue("q", server.url) as queue, aw.Worker() as worker:
        *_, intact = await queue.add_many("t", [1] * 5, ["record", "missing", "body", "reused", "intact"])
        server.execute("HSET", RECORDS_KEY, "record", GARBAGE, "reused", "?")
        server.execute("HDEL", RECORDS_KEY, "missing")
        server.execute("HSET", "anyworker:{q}:bodies", "body", GARBAGE)
        reused, run_ids = await queue.add("t", id="reused"), []
        worker.register("t", lambda job: run_ids.append(job.id))
        await worker.start(queue)
        await aw.Promise.all([intact.wait(), reused.wait()])
        assert sorted(run_ids) == ["intact", "reused"]
        assert [job.id for job in await queue.jobs("failed")] == ["record", "missing", "body"]


@pytest.mark.parametrize("state", ["waiting", "delayed", "running"])
def test_a_damaged_owner_is_returned_without_data_and_frees_its_key(server, client, state):
    client.add("a", concurrency_key="k", delay_ms=int(state == "delayed"))
    client.add("b", concurrency_key="k")
    if state == "running":
        client.claim(lease_ms=1)
    server.execute("HSET", RECORDS_KEY, "a", GARBAGE)
    time.sleep(0.005)
    jobs = client.claim()
    assert [(job.id, job.type, job.data) for job in jobs] == [("a", "t", None)]
    client.settle(jobs, "fail")
    assert [job.id for job in client.claim()] == ["b"]
    assert client.count_jobs() == {"failed": 1, "running": 1}


def test_a_damaged_blocked_job_does_not_hold_up_its_key(server, client):
    client.add("abc", concurrency_key="k")
    server.execute("HSET", RECORDS_KEY, "b", GARBAGE)
    client.settle(client.claim())
    assert [job.id for job in client.claim()] == ["c"]


def test_patterns_match_as_they_do_in_redis(server):
    channels = ["".join(letters) for size in (1, 2) for letters in product("ab-]^\\", repeat=size)]
    with redis.Redis("127.0.0.1", server.port, decode_responses=True) as client:
        client.mset(dict.fromkeys(channels, 1))

        @settings(max_examples=500)
        @given(st.text("[]^-\\*?ab", min_size=1, max_size=8))
        def compare(pattern):
            assert set(filter(compile_pattern(pattern), channels)) == set(client.keys(pattern))

        compare()
