import math
import os
import sqlite3
from contextlib import closing

import pytest

import anyworker as aw
from anyworker.stores.records import (
    FORMAT,
    MAX_HISTORY_LENGTH,
    Claim,
    JobOptions,
    Lease,
    Position,
    Settlement,
)
from anyworker.stores.requests import (
    AddJobs,
    CancelJob,
    Children,
    CountJobs,
    GetJobs,
    ListJobs,
    PruneJobs,
    PurgeJobs,
    SendSignal,
    SettleAndClaim,
    SyncHistory,
)
from anyworker.stores.sqlite import database
from anyworker.stores.sqlite.driver import SqliteDriver
from anyworker.stores.sqlite.memory import MemoryStore
from anyworker.stores.sqlite.operations import execute_requests
from anyworker.stores.sqlite.schema import SCHEMA

HOUR_MS = 3_600_000
CLAIM = SettleAndClaim("q", claim=Claim("token", None, 10_000, HOUR_MS, auto_renew=False))
PARENT_LEASE = Lease("parent", "token")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobs.db"


@pytest.fixture
def driver(path):
    driver = SqliteDriver(str(path))
    driver.run([CountJobs("q")])
    yield driver
    driver.disconnect()


@pytest.fixture
def other_connection(driver, path):
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
        yield connection


def create_add(*ids, data="1"):
    return AddJobs("q", JobOptions("t"), dict.fromkeys(ids, data))


def create_step(step_count, child_ids=()):
    children = [Children(JobOptions("t"), dict.fromkeys(child_ids, "1"))] if child_ids else []
    return SyncHistory("q", PARENT_LEASE, step_count, "1", step_count, children)


def create_completions(ids):
    return SettleAndClaim("q", [Settlement(job_id, "token", "complete") for job_id in ids])


def count_waiting(driver):
    (status,) = driver.run([CountJobs("q")])
    return status.counts["waiting"]


def test_the_default_store_is_made_absolute_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ANYWORKER_STORE", raising=False)
    with aw.Queue() as queue:
        monkeypatch.chdir("/")
        queue.add("t").result()
        assert str(tmp_path / "anyworker.db") in repr(queue)
    assert os.listdir(tmp_path) == ["anyworker.db"]


def test_the_environment_sets_the_default_store(monkeypatch):
    monkeypatch.setenv("ANYWORKER_STORE", "memory://named")
    assert aw.Queue().store == "memory://named"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            f"PRAGMA application_id = {database.APPLICATION_ID}; PRAGMA user_version = {FORMAT + 1}",
            f"has format {FORMAT + 1}",
        ),
        ("CREATE TABLE jobs (mine)", "another program's database"),
        (None, "not a database"),
    ],
    ids=["newer", "foreign", "garbage"],
)
def test_an_unusable_file_is_refused_by_name_and_left_unchanged(path, script, message):
    if script:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
    else:
        path.write_text("some notes " * 100)
    original = path.read_bytes()
    with aw.Queue(store=f"sqlite:///{path}") as queue, aw.Bus(f"sqlite:///{path}") as bus:
        for call in queue.add("t"), aw.Worker().start(queue), bus.publish("a"), bus.listen("a"):
            with pytest.raises(aw.StoreError, match=f"jobs.db.*{message}"):
                call.result(30)
    assert path.read_bytes() == original


def test_eight_processes_open_a_new_file_together_and_claim_nothing_twice(program, tmp_path):
    script = """
        queue, worker = aw.Queue(store="sqlite:///jobs.db"), aw.Worker()
        job_ids = []
        worker.register("t", lambda job: job_ids.append(job.id))
        print("ready")
        while not os.path.exists("start"):
            time.sleep(0.002)
        worker.start(queue).result()
        aw.Promise.all(queue.add("t").result().wait() for _ in range(100)).result()
        worker.stop().result()
        print(*job_ids)
    """
    programs = [program(script, flags=(), as_command=True) for _ in range(8)]
    for each in programs:
        each.line()
    (tmp_path / "start").touch()
    job_ids = [job_id for each in programs for line in each.output() for job_id in line.split()]
    assert (len(job_ids), len(set(job_ids))) == (800, 800)


@pytest.mark.not_under_wine("It needs RLIMIT_FSIZE")
def test_a_request_that_fills_the_disk_fails_alone(program, path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        with aw.Queue(store="sqlite:///jobs.db") as queue:
            calls = [queue.add("t", 1), queue.add_many("t", ["x" * 50_000] * 40), queue.add("t", 2)]
            print(*(type(each.error).__name__ for each in aw.Promise.all_settled(calls).result()))
    """
    assert program(script).output() == ["NoneType StoreError NoneType"]
    with aw.Queue(store=f"sqlite:///{path}") as queue:
        assert [job.data for job in queue.jobs("waiting").result()] == [1, 2]


def test_the_requests_of_a_batch_share_one_commit(driver):
    statements = []
    driver._database._connection.set_trace_callback(statements.append)
    driver.run([create_add("a"), create_add("b"), CountJobs("q")])
    assert statements.count("COMMIT") == 1


def test_a_batch_of_settlements_updates_their_parent_once(driver):
    driver.run([create_add("parent"), CLAIM, create_step(0, "abcd"), CLAIM])
    statements = []
    driver._database._connection.set_trace_callback(statements.append)
    outcomes = zip("abcd", ["complete", "fail", "complete", "fail"], strict=True)
    driver.run([SettleAndClaim("q", [Settlement(job_id, "token", outcome) for job_id, outcome in outcomes])])
    assert sum("SET history_length" in statement for statement in statements) == 1


def test_a_history_is_read_while_the_file_is_locked(driver, other_connection):
    driver.run([create_add("parent"), CLAIM, create_step(0)])
    other_connection.execute("BEGIN IMMEDIATE")
    assert driver.try_run([SyncHistory("q", PARENT_LEASE, 0)], 60) == [([("step", "1")], 1)]


def test_a_signal_is_refused_once_the_history_is_full(driver, other_connection):
    driver.run([create_add("a")])
    other_connection.execute("UPDATE job SET history_length = ?", (MAX_HISTORY_LENGTH - 1,))
    assert driver.run([SendSignal("q", "a", "1")] * 2) == ["sent", "full"]


def test_a_deleted_job_leaves_no_history(driver, other_connection):
    driver.run([create_add("parent"), CLAIM, create_step(0), PurgeJobs("q", "running", 1)])
    assert other_connection.execute("SELECT * FROM job_history").fetchall() == []


def test_commits_are_synced(driver):
    assert driver._database._connection.execute("PRAGMA synchronous").fetchall() == [(2,)]


def test_a_lock_timeout_is_store_unavailable(driver, other_connection, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_SECONDS", 0.05)
    other_connection.execute("BEGIN IMMEDIATE")
    (error,) = driver.run([create_add("a")])
    assert isinstance(error, aw.StoreUnavailable)
    assert "jobs.db: database is locked" in str(error)


def test_text_that_is_not_utf_8_does_not_fail_a_read(driver, other_connection):
    driver.run([create_add("a", "b")])
    other_connection.execute("UPDATE job SET data = CAST(X'ff' AS TEXT) WHERE id = 'a'")
    (jobs,) = driver.run([GetJobs("q", ["a", "b"], ["data"])])
    assert [job.data for job in jobs] == ["\xff", "1"]


def test_try_run_commits_a_small_request(driver):
    assert driver.try_run([create_add("a")], 60)
    assert count_waiting(driver) == 1


@pytest.mark.parametrize(
    "large_request",
    [
        create_add("a", data="1" * 2**20),
        create_add(*map(str, range(1000))),
        PurgeJobs("q", "waiting", 1),
        PruneJobs("q", 0, 0, 1),
        CancelJob("q", "a"),
        create_step(0, list(map(str, range(1000)))),
    ],
    ids=["data", "batch", "purge", "prune", "cancel", "children"],
)
def test_try_run_declines_a_large_request(driver, large_request):
    assert driver.try_run([large_request], 60) is None


def test_try_run_declines_only_writes_while_the_file_is_locked(driver, other_connection):
    other_connection.execute("BEGIN IMMEDIATE")
    assert driver.try_run([create_add("a")], 60) is None
    assert driver.try_run([GetJobs("q", ["a"])], 60) == [[None]]


def test_try_run_declines_after_a_commit_that_was_slower_than_its_timeout(driver, monkeypatch):
    monkeypatch.setattr(database, "monotonic", iter(range(100)).__next__)
    driver.run([create_add("a")])
    assert driver.try_run([create_add("b")], 0.5) is None


def test_try_run_does_not_open_the_file(path):
    assert SqliteDriver(str(path)).try_run([create_add("a")], 60) is None
    assert not path.exists()


def test_checkpoints_bound_the_wal_and_run_only_under_the_write_lock(path, monkeypatch):
    """A checkpoint that races with a commit triggers SQLite's WAL-reset bug."""
    lock_states = []
    connect = sqlite3.connect

    class ObservedConnection(sqlite3.Connection):
        def execute(self, statement, *parameters):
            if "wal_checkpoint" in statement:
                with closing(connect(path, timeout=0)) as probe:
                    try:
                        probe.execute("BEGIN IMMEDIATE")
                        lock_states.append("free")
                    except sqlite3.OperationalError:
                        lock_states.append("held")
            return super().execute(statement, *parameters)

    monkeypatch.setattr(
        sqlite3, "connect", lambda *args, **kwargs: connect(*args, **kwargs, factory=ObservedConnection)
    )
    monkeypatch.setattr(database, "WAL_CHECK_SECONDS", 0)
    driver = SqliteDriver(str(path))
    for index in range(4 * database.MAX_WAL_BYTES // 2**19):
        driver.run([create_add(str(index), data="1" * 2**19)])
        assert os.path.getsize(f"{path}-wal") < database.MAX_WAL_BYTES + 2**20
    assert driver._database._connection.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
    driver.disconnect()
    assert set(lock_states) == {"held"}


def count_query_steps(job_count):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(";".join(SCHEMA))

        def execute(request):
            (result,), _ = execute_requests(connection, [request])
            return result

        groups = (
            JobOptions("unclaimed", 9),
            JobOptions("t"),
            JobOptions("t", delay_ms=10**6),
            JobOptions("done"),
        )
        for index, options in enumerate(groups):
            execute(AddJobs("q", options, {f"{index}.{number}": "1" for number in range(job_count)}))
        jobs = execute(SettleAndClaim("q", claim=Claim("a", ["done"], job_count, 10**6))).jobs
        execute(SettleAndClaim("q", [Settlement(job.id, "a", "complete") for job in jobs]))
        steps = []
        connection.set_progress_handler(lambda: steps.append(1), 10)
        for types in ["t", "absent"], None:
            assert len(execute(SettleAndClaim("q", claim=Claim("b", types, 10, 10**6))).jobs) == 10
        assert execute(CountJobs("q")).counts["completed"] == job_count
        assert len(execute(ListJobs("q", "waiting", 50, Position(2**31 - 1, job_count * 3 // 2))).jobs) == 50
        assert execute(PruneJobs("q", 10**6, None, 50)) == 0
        return len(steps)


def test_the_cost_of_claiming_counting_and_listing_does_not_grow_with_the_job_count():
    assert count_query_steps(5000) < 1.2 * count_query_steps(200)


def count_workflow_query_steps(child_count):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(";".join(SCHEMA))
        ids = list(map(str, range(child_count)))
        requests = [create_add("parent"), CLAIM, create_step(0, ids), CLAIM, create_completions(ids[2:])]
        execute_requests(connection, requests)
        steps = []
        connection.set_progress_handler(lambda: steps.append(1), 10)
        sync = SyncHistory("q", PARENT_LEASE, child_count, "1", 1)
        (_, page, _), _ = execute_requests(
            connection, [create_completions("0"), sync, CancelJob("q", "parent")]
        )
        assert page.entries == [("step", "1")]
        return len(steps)


def test_the_cost_of_a_step_a_settlement_and_a_cancellation_does_not_grow_with_the_finished_children():
    assert count_workflow_query_steps(5000) < 1.2 * count_workflow_query_steps(200)


# The clock of the memory store


@pytest.fixture
def memory_store():
    return MemoryStore("memory://")


def test_skipping_to_the_next_delay_makes_only_the_first_job_claimable(memory_store):
    for job_id, delay_ms in ("second", 2 * HOUR_MS), ("first", HOUR_MS):
        memory_store.submit(AddJobs("q", JobOptions("t", delay_ms=delay_ms), {job_id: "1"}))
    assert memory_store.skip_to_next_delay("q", math.inf) == pytest.approx(HOUR_MS, abs=60_000)
    assert [job.id for job in memory_store.submit(CLAIM).result().jobs] == ["first"]


def test_a_delay_beyond_max_ms_is_not_skipped(memory_store):
    memory_store.submit(AddJobs("q", JobOptions("t", delay_ms=HOUR_MS), {"a": "1"}))
    assert memory_store.skip_to_next_delay("q", HOUR_MS / 2) is None
    assert not memory_store.submit(CLAIM).result().jobs


def test_a_suspension_with_no_timer_is_not_skipped(memory_store):
    suspension = Settlement(*PARENT_LEASE, "suspend", read_length=0, wake_length=1)
    for request in create_add("parent"), CLAIM, SettleAndClaim("q", [suspension]):
        memory_store.submit(request)
    assert memory_store.skip_to_next_delay("q", math.inf) is None


def test_skipping_a_delay_expires_no_lease(memory_store):
    delayed = AddJobs("q", JobOptions("t", delay_ms=2 * HOUR_MS), {"delayed": "1"})
    for request in create_add("running"), CLAIM, delayed:
        memory_store.submit(request)
    memory_store.skip_to_next_delay("q", math.inf)
    assert [job.id for job in memory_store.submit(CLAIM).result().jobs] == ["delayed"]
