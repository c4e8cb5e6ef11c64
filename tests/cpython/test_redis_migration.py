"""Stores of format 1. The released code wrote both samples."""

import re
import shlex
import time
from itertools import count
from pathlib import Path

import pytest
import redis

import anyworker as aw
from anyworker.stores.driver import POSTPONED
from anyworker.stores.records import STATES, Claim, JobOptions
from anyworker.stores.redis import migration
from anyworker.stores.redis.connection import Connection
from anyworker.stores.redis.routing import create_driver
from anyworker.stores.requests import AddJobs, CountJobs, ListQueues, RemoveJob, SettleAndClaim
from support import wait_until
from tools.redis_server import RedisServer

SAMPLES = Path(__file__).parents[1] / "samples"
FULL_SAMPLE_WRITTEN_AT_MS = 1799521143000
FULL_SAMPLE_COUNTS = dict(zip(STATES, [0, 3, 1, 2, 1, 1], strict=True))


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis("127.0.0.1", server.port, protocol=2) as client:
        yield client


def load_commands(client, text):
    pipeline = client.pipeline(transaction=False)
    for line in text.splitlines():
        pipeline.execute_command(*shlex.split(line))
    pipeline.execute()


@pytest.fixture
def full_sample(client):
    """Its times in milliseconds are shifted to the present, so that its lease and its rate still hold."""
    offset_ms = int(time.time() * 1000) - FULL_SAMPLE_WRITTEN_AT_MS
    text = (SAMPLES / "redis_format_1_full.txt").read_text()
    text = re.sub(r"17995\d{8}\b", lambda match: str(int(match[0]) + offset_ms), text)
    load_commands(client, text)
    return text


def run_until_done(redis_driver, request):
    while (outcome := redis_driver.run([request])[0]) is POSTPONED:
        pass
    return outcome


def dump_database(client):
    readers = {
        b"hash": client.hgetall,
        b"zset": lambda key: client.zrange(key, 0, -1),
        b"set": client.smembers,
    }
    return {key: readers[client.type(key)](key) for key in client.keys("anyworker:{shop*")}


def test_the_first_sample_opens_whole(server, client):
    load_commands(client, (SAMPLES / "redis_format_1.txt").read_text())
    with aw.Queue("sms", server.url) as queue, aw.Worker() as worker:
        done, failed, later = (queue.get(name).result() for name in ("done", "failed é", "later"))
        assert (done.state, done.value, done.progress) == ("completed", {"sent": b"\xff"}, (1, 1, "sent"))
        assert (failed.errors, later.state, later.priority) == (["no such number"], "delayed", 5)
        assert [job.id for job in queue.jobs("delayed").result()] == ["later"]
        worker.register("notify", lambda job: job.data["to"])
        worker.start(queue).result()
        assert queue.get("waiting").result().wait().result(30) == [1, None]


@pytest.mark.usefixtures("full_sample")
class TestFullSample:
    async def test_waiting_jobs_keep_their_order_and_data_ahead_of_new_ones(self, server):
        async with aw.Queue("shop", server.url) as queue:
            await queue.add("other", "new")
            assert [job.data for job in await queue.jobs("waiting")] == ["é", 3, "new", b"\0"]

    async def test_a_composed_job_resumes_at_its_failed_step(self, server):
        def reserve(job):
            raise aw.Fail("this step has already run")

        def charge(job):
            return job.data

        async with aw.Queue("shop", server.url) as queue, aw.Worker() as worker:
            assert (await queue.get("half-done")).errors == ["In step charge: ValueError: card isn't valid"]
            worker.register("order", worker.compose([reserve, charge]))
            await worker.start(queue)
            await queue.retry("half-done")
            assert await (await queue.get("half-done")).wait() == {"item": 7, "reserved": True}

    def test_a_running_job_keeps_its_lease(self, server):
        request = SettleAndClaim("shop", claim=Claim("token", ["export"], 1, 1000))
        result = run_until_done(create_driver(server.url), request)
        assert (result.jobs, result.wait_ms) == ([], pytest.approx(3_600_000, abs=60_000))

    async def test_used_permits_count_against_the_rate(self, server):
        async with aw.Queue("shop", server.url) as queue, aw.Worker() as worker:
            worker.register("sms", lambda job: None, rate=(2, 3600))
            worker.register("other", lambda job: None)
            await worker.start(queue)
            await (await queue.get("low")).wait()
            assert (await queue.get("sms3")).state == "waiting"

    async def test_a_schedule_adds_one_job_for_the_tick_that_it_missed(self, server, client):
        key, name = "anyworker:{reports%schedules}:heads", "32271a6b0f25faebdfc8fb47"
        client.hset(key, name, client.hget(key, name).replace(b" 1799550000", b" 1700000000"))
        async with aw.Queue("reports", server.url) as queue:
            await queue.schedule("report", {"kind": "daily"}, cron="0 3 * * *")
            await wait_until(lambda: client.exists("anyworker:{reports}:index"))
            assert [job.id for job in await queue.jobs("waiting")] == [f"{name}@1700000000"]

    def test_a_paused_queue_stays_paused(self, server):
        status = run_until_done(create_driver(server.url), CountJobs("paused"))
        assert (status.is_paused, status.counts["waiting"]) == (True, 1)

    def test_the_queues_of_rates_and_schedules_are_not_listed(self, server):
        assert sorted(run_until_done(create_driver(server.url), ListQueues(""))) == ["paused", "shop"]

    def test_no_key_of_format_1_remains(self, server, client):
        run_until_done(create_driver(server.url), CountJobs("shop"))
        names = {key.decode().removeprefix("anyworker:{shop") for key in dump_database(client)}
        assert names == {"}:about", "}:records", "}:index", "}:bodies", "}:parts"} | {
            f"{suffix}}}:about" for suffix in ("%rates", "%schedules")
        }

    def test_a_full_server_migrates(self, server, client):
        client.config_set("maxmemory", 1)
        assert run_until_done(create_driver(server.url), CountJobs("shop")).counts == FULL_SAMPLE_COUNTS

    def test_other_queues_work_during_a_migration(self, server):
        requests = [CountJobs("shop"), AddJobs("new", JobOptions("t"), {"a": "1"})]
        postponed, added = create_driver(server.url).run(requests)
        assert (postponed, added.existing_ids) == (POSTPONED, [])

    def test_damaged_jobs_are_migrated_as_failed(self, server, client):
        client.hset("anyworker:{shop}:heads", "low", b"\x80\0?")
        client.hdel("anyworker:{shop}:heads", "high")
        client.delete("anyworker:{shop}:completed")
        with aw.Queue("shop", server.url) as queue:
            assert {job.id for job in queue.jobs("failed").result()} == {"half-done", "low", "high"}
            assert queue.counts().result()["completed"] == 2

    def test_a_slow_opener_does_not_restore_a_job_that_has_been_removed(self, server, monkeypatch):
        def remove_job_and_convert(job):
            monkeypatch.undo()
            assert run_until_done(create_driver(server.url), RemoveJob("shop", job.id))
            return migration.convert_job(job)

        monkeypatch.setattr(migration, "convert_job", remove_job_and_convert)
        counts = run_until_done(create_driver(server.url), CountJobs("shop")).counts
        assert sum(counts.values()) == sum(FULL_SAMPLE_COUNTS.values()) - 1

    @pytest.mark.parametrize("is_resumed", [False, True])
    def test_another_opener_can_take_over_after_any_command(
        self, server, client, full_sample, monkeypatch, is_resumed
    ):
        """The first opener is either killed at that point, or goes on after the second has finished."""

        class Killed(BaseException):
            pass

        def execute_or_interrupt(connection, command):
            nonlocal remaining_count
            remaining_count -= 1
            if remaining_count == -1:
                run_until_done(create_driver(server.url), CountJobs("shop"))
                if not is_resumed:
                    raise Killed
            return execute(connection, command)

        run_until_done(create_driver(server.url), CountJobs("shop"))
        expected, execute = dump_database(client), Connection.execute
        monkeypatch.setattr(Connection, "execute", execute_or_interrupt)
        monkeypatch.setattr(migration, "MAX_BATCH_SIZE", 2)
        for command_count in count():
            client.flushall()
            load_commands(client, full_sample)
            remaining_count = command_count
            try:
                run_until_done(create_driver(server.url), CountJobs("shop"))
            except Killed:
                pass
            assert dump_database(client) == expected, command_count
            if remaining_count >= 0:
                break
        assert command_count > 20


@pytest.mark.parametrize("queue", ["shop", "new"])
def test_format_1_processes_are_locked_out_of_a_queue_and_its_rates_and_schedules(
    server, client, full_sample, queue
):
    """The script of format 1 starts by refusing any other value of this field."""
    run_until_done(create_driver(server.url), AddJobs(queue, JobOptions("t"), {"a": "1"}))
    for suffix in "", "%rates", "%schedules":
        assert client.hget(f"anyworker:{{{queue}{suffix}}}:about", "format") == b"2"


def test_a_queue_that_format_1_creates_later_is_migrated(server, client):
    redis_driver = create_driver(server.url)
    assert run_until_done(redis_driver, CountJobs("sms")).counts["waiting"] == 0
    load_commands(client, (SAMPLES / "redis_format_1.txt").read_text())
    assert run_until_done(redis_driver, CountJobs("sms")).counts["waiting"] == 1
