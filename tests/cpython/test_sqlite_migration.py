import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import anyworker as aw
from anyworker.stores.driver import POSTPONED
from anyworker.stores.records import STATES, Lease
from anyworker.stores.requests import CountJobs, SyncHistory
from anyworker.stores.sqlite import migration
from anyworker.stores.sqlite.driver import SqliteDriver
from support import wait_until

pytestmark = pytest.mark.skipif(sqlite3.sqlite_version_info < (3, 35), reason="Format 1 needed SQLite 3.35")

SAMPLES = Path(__file__).parents[1] / "samples"
ADD_JOBS = """WITH RECURSIVE numbers (n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM numbers WHERE n < 99 + {})
    INSERT INTO jobs SELECT n, 'many', n, 't', 'waiting', 0, 0, '', 0, '{{"format":1,"limit":3}}'
    FROM numbers;
    INSERT INTO payloads SELECT seq, seq FROM jobs WHERE seq >= 100;"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobs.db"


def load_sample(path, changes="", name="sqlite_format_1_in_use.sql"):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"{(SAMPLES / name).read_text()} {changes}; PRAGMA journal_mode = WAL")
    return f"sqlite:///{path}"


def query(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def migrate(path):
    """Returns the number of batches."""
    driver, batch_count = SqliteDriver(str(path)), 1
    while (result := driver.run([CountJobs("q")])[0]) is POSTPONED:
        batch_count += 1
    driver.disconnect()
    assert not isinstance(result, Exception)
    return batch_count


def test_jobs_keep_their_states_and_values(path):
    with aw.Queue("sms", load_sample(path, name="sqlite_format_1.sql")) as queue, aw.Worker() as worker:
        done, failed, later = (queue.get(job_id).result() for job_id in ("done", "failed é", "later"))
        assert (done.state, done.value, done.progress) == ("completed", {"sent": b"\xff"}, (1, 1, "sent"))
        assert (failed.errors, later.state, later.priority) == (["no such number"], "delayed", 5)
        worker.register("notify", lambda job: job.data["to"])
        worker.start(queue).result()
        assert queue.get("waiting").result().wait().result(30) == [1, None]


def test_counts_order_and_tracebacks_are_kept(path):
    with aw.Queue("orders", load_sample(path)) as queue:
        expected = {"delayed": 0, "waiting": 3, "running": 1, "completed": 1, "failed": 2, "cancelled": 1}
        assert queue.counts().result() == expected
        assert [job.id for job in queue.jobs("waiting").result()] == ["urgent", "large", "bad-data"]
        assert queue.get("large").result().data == "x" * 600
        tracebacks = queue.get("failed").result().tracebacks
        assert [text.splitlines()[-1] for text in tracebacks] == ["ValueError: declined"] * 2


def test_a_running_composed_job_resumes_at_its_unfinished_step(path):
    def fetch(job):
        raise aw.Fail("a finished step ran again")

    def charge(job):
        return job.data

    url = load_sample(path, "UPDATE jobs SET due = 1 WHERE id = 'half-done'")
    with aw.Queue("orders", url) as queue, aw.Worker() as worker:
        worker.register("order", worker.compose([fetch, charge]))
        worker.start(queue).result()
        assert queue.get("half-done").result().wait().result(30) == {"n": 1, "fetched": b"\x01"}


def test_the_steps_of_a_composed_job_are_a_history_that_can_be_extended(path):
    load_sample(path)
    migrate(path)
    driver = SqliteDriver(str(path))
    (page,) = driver.run([SyncHistory("orders", Lease("half-done", "format1"), 0, "2", step_count=1)])
    driver.disconnect()
    assert ([entry.kind for entry in page.entries], page.length) == (["step", "step"], 2)


def test_a_running_job_keeps_the_end_of_its_lease(path):
    load_sample(path)
    migrate(path)
    assert query(path, "SELECT id, lease_end FROM job WHERE token IS NOT NULL") == [
        ("half-done", 1799520838274)
    ]


async def test_a_schedule_adds_the_tick_that_it_missed(path):
    url = load_sample(path, "UPDATE jobs SET meta = '1700017200', due = 1 WHERE queue = 'orders%schedules'")
    async with aw.Queue("orders", url) as queue:
        await queue.schedule("report", {"day": 1}, cron="0 3 * * *")
        await wait_until(lambda: query(path, "SELECT 1 FROM job WHERE type = 'report'"))
        assert (await queue.get("d3c7fbe0446b4ac2403b3c6d@1700017200")).data == {"day": 1}


def test_a_used_rate_permit_still_counts(path):
    url = load_sample(path, "UPDATE jobs SET due = 9e12 WHERE queue = 'orders%rates' AND state = 'delayed'")
    with aw.Queue("orders", url) as queue, aw.Worker(concurrency=4) as worker:
        first, second = queue.add_many("sms", [1, 2]).result()
        worker.register("sms", lambda job: None, rate=(2, 10**8))
        worker.start(queue).result()
        first.wait().result(30)
        assert queue.get(second.id).result().state == "waiting"


def test_a_paused_queue_stays_paused(path):
    load_sample(path)
    migrate(path)
    assert query(path, "SELECT queue, is_paused FROM queue_status") == [("orders", 0), ("paused%20%C3%A9", 1)]


@pytest.mark.parametrize(
    "meta",
    [
        "NULL",
        "X'ff00'",
        """'{"format":1,"lim'""",
        """'{"format":1,"limit":-1e30}'""",
        """'{"format":1,"limit":3,"timeout":1e30}'""",
        r"""'{"format":1,"limit":3,"value":"\ud800"}'""",
    ],
)
def test_a_job_with_damaged_meta_fails_alone(path, meta):
    with aw.Queue("orders", load_sample(path, f"UPDATE jobs SET meta = {meta} WHERE id = 'large'")) as queue:
        job = queue.get("large").result()
        assert job.state == "failed"
        assert "cannot be read" in job.errors[0]
        assert queue.counts().result()["waiting"] == 2


def test_damaged_columns_do_not_stop_the_other_jobs(path):
    changes = """UPDATE jobs SET priority = 'x', due = 'y', attempts = X'00', type = CAST(X'ff' AS TEXT)
        WHERE id = 'large'"""
    with aw.Queue("orders", load_sample(path, changes)) as queue:
        assert [job.id for job in queue.jobs("waiting").result()] == ["urgent", "large", "bad-data"]


def test_bus_messages_are_erased(path):
    load_sample(path)
    assert b"confidential-text" in path.read_bytes()
    migrate(path)
    assert os.listdir(path.parent) == ["jobs.db"]
    assert b"confidential-text" not in path.read_bytes()


def test_the_conversion_in_sql_equals_that_in_python(tmp_path, monkeypatch):
    metas = [
        '{"format":1,"limit":9}',
        '{"format":1,"limit":12}',
        r'{"format":1,"limit":3,"value":"{\"a\":\"\\n\\u00e9\"}"}',
        r'{"format":1,"limit":3,"value":"[\"\\\"\"]"}',
        '{"format":1,"limit":3,"value":"1","progress":"x"}',
        '{"format":1,"limit":3,"value":"1"}"}',
    ]
    changes = ";".join(
        f"INSERT INTO jobs VALUES (NULL, 'q', '{state}{index}', 't', '{state}', -2, 77, '', 1, '{meta}')"
        for index, meta in enumerate(metas)
        for state in STATES
    )

    def dump_migrated(name):
        load_sample(tmp_path / name, changes)
        migrate(tmp_path / name)
        tables = "job", "job_data", "job_result", "job_error", "queue_status"
        return [query(tmp_path / name, f"SELECT * FROM {table}") for table in tables]

    mixed = dump_migrated("mixed.db")
    monkeypatch.setattr(migration, "_IS_PLAIN", "0")
    for name in "_COPY_PLAIN_JOBS", "_COPY_PLAIN_RESULTS":
        monkeypatch.setattr(migration, name, "SELECT ?")
    assert mixed == dump_migrated("python.db")


def test_large_results_make_smaller_batches(path, monkeypatch):
    monkeypatch.setattr(migration, "MAX_BATCH_BYTES", 10**5)
    large_meta = "json_set(meta, '$.value', hex(zeroblob(50000)))"
    load_sample(path, f"{ADD_JOBS.format(10)} UPDATE jobs SET meta = {large_meta} WHERE queue = 'many'")
    assert migrate(path) > 10
    assert query(path, "SELECT count(*) FROM job_result WHERE length(text) = 100000") == [(10,)]


MIGRATE = """
    from anyworker.stores.sqlite import migration
    migration.MAX_BATCH_SIZE = 100
    {}
    with aw.Queue("many", "sqlite:///jobs.db") as queue:
        print(queue.counts().result()["waiting"])
"""


def test_several_processes_migrate_together(program, path):
    load_sample(path, ADD_JOBS.format(5000))
    programs = [program(MIGRATE.format(""), as_command=True) for _ in range(3)]
    assert [each.output() for each in programs] == [["5000"]] * 3
    assert query(path, "SELECT count(*) FROM job JOIN job_data USING (sequence) WHERE id = text") == [(5000,)]


def test_a_migration_resumes_after_a_kill_within_a_batch(program, path):
    load_sample(path, ADD_JOBS.format(1000))
    kill = """move_jobs, calls = migration._move_jobs, iter(range(100))
    migration._move_jobs = lambda connection: move_jobs(connection) and (next(calls) < 3 or os._exit(0))"""
    assert program(MIGRATE.format(kill)).output() == []
    assert query(path, "SELECT count(*) FROM format1_jobs") == [(712,)]
    with aw.Queue("many", f"sqlite:///{path}") as queue:
        assert queue.counts().result()["waiting"] == 1000


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO jobs VALUES (NULL, 'q', 'a', 't', 'waiting', 0, 0, '', 0, '') ON CONFLICT DO NOTHING",
        "SELECT id, data FROM jobs LEFT JOIN payloads USING (seq)",
        "UPDATE jobs SET due = 0",
        "SELECT queue FROM counts",
        "DELETE FROM paused",
        "INSERT INTO events VALUES (NULL, '%bus', '[]')",
    ],
)
def test_a_connected_format_1_process_is_told_to_upgrade(path, statement):
    load_sample(path)
    driver = SqliteDriver(str(path))
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement).fetchall()
        assert driver.run([CountJobs("q")]) == [POSTPONED]
        with pytest.raises(sqlite3.OperationalError, match=r"has format 2\. Upgrade anyworker"):
            connection.execute(statement)
    driver.disconnect()
