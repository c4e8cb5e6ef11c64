"""What is particular to the PostgreSQL store: its URL, its schema, its locks and its query plans."""

import os
import random
import socket
import subprocess
import sys
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from urllib.parse import quote

import psycopg
import pytest

from anyworker.errors import StoreError, StoreUnavailable, Unauthorized
from anyworker.stores.postgres import server as server_module
from anyworker.stores.postgres.encoding import encode_request
from anyworker.stores.postgres.store import PostgresStore, decode_staging_result
from anyworker.stores.records import STATES, Claim, JobOptions, Lease, Rate, Settlement
from anyworker.stores.requests import (
    AddJobs,
    CancelJob,
    Children,
    CountJobs,
    GetJobs,
    GetTransactionStatus,
    ListJobs,
    ListQueues,
    PruneJobs,
    RenewLeases,
    SettleAndClaim,
    SwapMetadata,
    SyncHistory,
)
from anyworker.stores.store import ConnectionLost
from anyworker.stores.urls import open_store

HOUR_MS = 3_600_000
CLIENT_COUNT = 6


class Client:
    """It has a connection of its own, as a process would."""

    def __init__(self, url, queue="q"):
        self.store, self.queue = PostgresStore(url), queue

    def run(self, request_class, *arguments, **keywords):
        return self.store.submit(request_class(self.queue, *arguments, **keywords)).result()

    def add(self, *ids, job_type="t", may_replace=False, **options):
        return self.run(AddJobs, JobOptions(job_type, **options), dict.fromkeys(ids, "1"), may_replace)

    def stage(self, connection, *ids, **options):
        request = AddJobs(self.queue, JobOptions("t", **options), dict.fromkeys(ids, "1"), True)
        function, argument = self.store.prepare_staging(request).result()
        return decode_staging_result(connection.execute(f"SELECT {function}(%s)", [argument]).fetchone()[0])

    def claim(self, limit=10, types=None, rates=(), lease_ms=HOUR_MS):
        claim = Claim(os.urandom(8).hex(), types, limit, lease_ms, rates, auto_renew=False)
        return [Lease(job.id, claim.token) for job in self.run(SettleAndClaim, claim=claim).jobs]

    def settle(self, leases, outcome="complete"):
        assert not self.run(SettleAndClaim, [Settlement(*lease, outcome) for lease in leases]).refused_ids

    def get_counts(self):
        return {state: count for state, count in self.run(CountJobs).counts.items() if count}


@pytest.fixture
def schema():
    return f"test_{os.urandom(6).hex()}"


@pytest.fixture
def connect(postgres_server, schema):
    """Returns a function that creates a `Client`. Its keywords are URL parameters."""
    clients = []

    def create_client(queue="q", **parameters):
        query = "&".join(
            f"{name}={quote(value)}" for name, value in ({"schema": schema} | parameters).items()
        )
        clients.append(Client(f"{postgres_server.url}?{query}", queue))
        return clients[-1]

    yield create_client
    for client in clients:
        client.store.flush().result()


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def connection(postgres_server):
    with psycopg.connect(postgres_server.url) as connection:
        yield connection


def run_concurrently(function, clients):
    with ThreadPoolExecutor(len(clients)) as executor:
        return list(executor.map(function, clients))


def create_ids(count, prefix="job"):
    return [f"{prefix}{index}" for index in range(count)]


# The URL and the connection


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:sec@ret@127.0.0.1/db",
        "postgresql://user:sec/ret@127.0.0.1/db",
        "postgresql://user:sec?ret@127.0.0.1/db",
        "postgresql://user:sec%zzret@127.0.0.1/db",
        "postgresql://user:secret/db",
        "postgresql://user:secret@[::1/db",
        "postgresql://127.0.0.1/db?password=sec&ret",
        "postgresql://127.0.0.1?password=sec@ret",
    ],
)
def test_the_error_for_a_malformed_url_has_no_part_of_its_password(url):
    with pytest.raises(ValueError, match="percent-encode") as caught:
        open_store(url)
    text = "".join(traceback.format_exception(caught.value, limit=0))
    assert "sec" not in text
    assert "ret" not in text


def test_the_label_has_no_password():
    store = open_store("postgres://user:secret@127.0.0.1:1/db?password=secret&schema=jobs")
    assert store.label == "postgres://user@127.0.0.1:1/db?schema=jobs"


@pytest.mark.parametrize(
    "parameter", ["shema=jobs", "schema=", "schema=a$b", f"schema={'a' * 64}", "socket_timeout=0"]
)
def test_an_invalid_url_parameter_is_named(parameter):
    with pytest.raises(ValueError, match=parameter.partition("=")[0]):
        open_store(f"postgresql://127.0.0.1/db?{parameter}")


def test_without_psycopg_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(StoreError, match=r"anyworker\[postgres\]"):
        open_store("postgresql://127.0.0.1/db")


def test_an_unknown_role_is_unauthorized(connect):
    with pytest.raises(Unauthorized, match="stranger"):
        connect(user="stranger").add("a")


def test_a_refused_connection_is_lost_with_nothing_sent():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionLost) as caught:
            Client(f"postgresql://127.0.0.1:{unused.getsockname()[1]}/db").add("a")
    assert not caught.value.was_sent


def test_a_server_that_is_too_old_is_refused_by_version(client, monkeypatch):
    monkeypatch.setattr(server_module, "MIN_MAJOR_VERSION", 99)
    with pytest.raises(StoreError, match=r"is PostgreSQL \d+, and anyworker needs PostgreSQL 99"):
        client.add("a")


def test_a_request_with_no_reply_times_out(connect, connection, schema):
    connect().add("a")
    connection.execute(f"LOCK TABLE {schema}.job")
    with pytest.raises(StoreUnavailable, match="Timeout"):
        connect(socket_timeout="0.1").add("b")


def test_a_request_that_outlasts_its_caller_is_finished_by_the_thread(client, connection, schema):
    client.add("a")
    connection.execute(f"LOCK TABLE {schema}.job")
    promise = client.store.submit(AddJobs("q", JobOptions("t"), {"b": "1"}))
    with pytest.raises(TimeoutError):
        promise.result(timeout=0.05)
    connection.rollback()
    assert list(promise.result().existing_ids) == []


def test_a_request_that_the_server_rejects_fails_alone(client):
    additions = [AddJobs("q", JobOptions("t"), {f"job{index}": "1"}) for index in range(20)]
    additions[10].options = JobOptions("t", timeout_ms=2**70)
    promises = [client.store.submit(addition) for addition in additions]
    with pytest.raises(StoreError, match="out of range"):
        promises.pop(10).result()
    assert [list(promise.result().existing_ids) for promise in promises] == [[]] * 19


def test_a_client_that_does_not_read_its_reply_holds_no_lock(connect, postgres_server, schema):
    client = connect(socket_timeout="10")
    client.run(AddJobs, JobOptions("t"), {"large": "1" * 2**24})  # More than the sockets' buffers take.
    request = encode_request(SettleAndClaim("q", claim=Claim("token", None, 1, HOUR_MS)))
    with closing(psycopg.connect(postgres_server.url)) as frozen:
        frozen.pgconn.send_query(f"CALL {schema}.run_requests('q', 'a', 'b', '[{request}]', NULL)".encode())
        while client.get_counts() != {"running": 1}:
            time.sleep(0.01)
        assert client.run(CancelJob, "large")


def test_commits_are_synced_although_the_default_is_off(connect, postgres_server, schema):
    client = connect(options="-c synchronous_commit=off")
    client.run(CountJobs)
    postgres_server.execute(
        f"ALTER TABLE {schema}.job ADD CHECK (current_setting('synchronous_commit') = 'on')"
    )
    for job_id in "abc":  # The last takes the shortcut for a single job.
        client.add(job_id)
    assert client.get_counts() == {"waiting": 3}


FORKING_PROGRAM = """
import os, sys, psycopg, anyworker as aw

def get_backends():
    with psycopg.connect(sys.argv[1]) as connection:
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"
        return set(connection.execute(query, [sys.argv[2]]))

queue = aw.Queue("q", f"{sys.argv[1]}?schema={sys.argv[2]}&application_name={sys.argv[2]}")
queue.add("t", 1).result()
backends = get_backends()
if os.fork() == 0:
    queue.add("t", 2).result()
    sys.exit()
os.wait()
queue.add("t", 3).result()
print(backends <= get_backends())
"""


def test_a_forked_child_leaves_the_connection_of_its_parent_open(client, postgres_server, schema):
    command = [sys.executable, "-c", FORKING_PROGRAM, postgres_server.url, schema]
    assert subprocess.check_output(command, text=True, timeout=30) == "True\n"
    assert client.get_counts() == {"waiting": 3}


# The schema


def test_many_clients_can_set_the_schema_up_at_once(connect):
    clients = [connect(options="-c default_transaction_isolation=serializable") for _ in range(CLIENT_COUNT)]
    run_concurrently(lambda client: client.add(os.urandom(8).hex()), clients)
    assert clients[0].get_counts() == {"waiting": CLIENT_COUNT}


def test_a_newer_format_is_refused_by_number(connect, postgres_server, schema):
    connect().add("a")
    postgres_server.execute(f"UPDATE {schema}.store_format SET format = 3")
    with pytest.raises(StoreError, match=r"has format 3.*Upgrade anyworker"):
        connect().add("b")


def test_an_existing_schema_needs_no_ddl_rights(connect, postgres_server, schema):
    connect().add("a")
    postgres_server.execute(
        f"""CREATE ROLE {schema} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {schema};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}"""
    )
    client = connect(user=schema)
    client.add("b")
    client.settle(client.claim())
    assert client.get_counts() == {"completed": 2}


def test_the_owner_of_an_empty_schema_can_set_it_up(connect, postgres_server, schema):
    postgres_server.execute(f"CREATE ROLE {schema} LOGIN; CREATE SCHEMA AUTHORIZATION {schema}")
    assert list(connect(user=schema).add("a").existing_ids) == []


def test_a_dropped_schema_is_set_up_again(client, postgres_server, schema):
    client.add("a")
    postgres_server.execute(f"DROP SCHEMA {schema} CASCADE")
    client.add("b")
    assert client.get_counts() == {"waiting": 1}


def test_a_schema_name_stays_text(connect):
    client = connect(schema='It\'s "odd"; --\\ {{é}}')
    client.add("a")
    assert [lease.id for lease in client.claim()] == ["a"]


def test_names_may_be_longer_than_an_index_entry(connect):
    queue, job_type, key, first_id, second_id = (os.urandom(6000).hex() for _ in range(5))
    client = connect(queue)
    client.add(first_id, second_id, job_type=job_type, concurrency_key=key)
    (lease,) = client.claim(types=[job_type], rates=[Rate(key, job_type, 5, HOUR_MS)])
    client.run(SyncHistory, lease, 0, "1", 0, [Children(JobOptions("t"), {"child": "1"})])
    client.run(CancelJob, first_id)
    client.settle([lease])
    assert [lease.id for lease in client.claim()] == [second_id]
    assert client.run(SwapMetadata, "schedule", key, None, "1") == "1"
    assert client.store.submit(ListQueues("")).result() == [queue]


# Query plans


def run_maintenance(client, server, schema):
    server.execute(f"UPDATE {schema}.queue_status SET maintained_at = 1")
    client.run(CountJobs)


def count_read_rows(connection, schema, request):
    """The rows and index entries of the jobs that `request` reads. It is rolled back."""
    query = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE relnamespace = %s::regnamespace AND relname LIKE 'job%%'"""
    with connection.transaction(force_rollback=True):
        (before,) = connection.execute(query, [schema]).fetchone()
        connection.execute(f"SELECT {schema}.execute_requests('q', %s)", [f"[{encode_request(request)}]"])
        return connection.execute(query, [schema]).fetchone()[0] - before


@pytest.mark.parametrize("is_analyzed_empty", [False, True])
def test_no_request_reads_the_jobs_that_it_does_not_touch(client, postgres_server, schema, is_analyzed_empty):
    client.run(CountJobs)
    postgres_server.execute(f"ALTER TABLE {schema}.job SET (autovacuum_enabled = false)")
    if is_analyzed_empty:
        postgres_server.execute(f"VACUUM ANALYZE {schema}.job")
    client.add("leased")
    (lease,) = client.claim()
    requests = [
        SettleAndClaim("q", [Settlement(*lease, "complete")], Claim("token", None, 3, HOUR_MS)),
        SettleAndClaim("q", [Settlement(*lease, "drop")], Claim("token", ["none"], 3, HOUR_MS)),
        SettleAndClaim("q", claim=Claim("token", ["t"], 3, HOUR_MS, [Rate("r", "t", 1, HOUR_MS)])),
        SyncHistory("q", lease, 0, "1", 0, [Children(JobOptions("t"), {"child": "1"})]),
        AddJobs("q", JobOptions("t", concurrency_key="k"), {"new": "1"}, True),
        RenewLeases("q", [lease], HOUR_MS),
        GetJobs("q", ["leased"], ["data", "history"]),
        ListJobs("q", "waiting", 3, is_descending=True),
        ListJobs("q", "running", 3),
        PruneJobs("q", HOUR_MS, 10_000, 3),
        CancelJob("q", "blocked0"),
        CountJobs("q"),
    ]
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        count_all = partial(map, partial(count_read_rows, connection, schema), requests)
        list(count_all())  # This caches each plan while the table is small.
        client.add(*create_ids(500, "finished"), keep_ms=HOUR_MS)
        client.settle(client.claim(500, lease_ms=0))
        client.add(*create_ids(500, "blocked"), concurrency_key="k")
        client.add(*create_ids(500, "delayed"), delay_ms=HOUR_MS)
        client.add(*create_ids(500, "waiting"))
        run_maintenance(client, postgres_server, schema)
        assert max(count_all()) < 100


def test_an_open_transaction_does_not_make_a_claim_read_the_jobs_that_have_finished(
    client, connection, postgres_server, schema
):
    client.stage(connection, "staged")
    client.add(*create_ids(1010))
    client.settle(client.claim(1000))
    run_maintenance(client, postgres_server, schema)
    request = SettleAndClaim("q", claim=Claim("token", None, 3, HOUR_MS))
    with psycopg.connect(postgres_server.url, autocommit=True) as other_connection:
        assert count_read_rows(other_connection, schema, request) < 100


# Staging


def test_a_backlog_of_staged_jobs_is_visible_to_the_next_request(client, connection):
    for batch_index in range(5):
        client.stage(connection, *create_ids(500, f"batch{batch_index}."))
    connection.commit()
    assert client.get_counts() == {"waiting": 2500}


def test_a_staged_job_precedes_one_that_is_added_after_its_commit(client, connection):
    client.add("first")
    client.stage(connection, "second")
    connection.commit()
    client.add("third")
    assert [lease.id for lease in client.claim()] == ["first", "second", "third"]


@pytest.mark.parametrize(("ending", "expected"), [("commit", "committed"), ("rollback", "aborted")])
def test_the_status_of_a_transaction_follows_its_end(client, connection, ending, expected):
    transaction_id = client.stage(connection, "a").transaction_id
    assert client.run(GetTransactionStatus, transaction_id) == "in progress"
    getattr(connection, ending)()
    assert client.run(GetTransactionStatus, transaction_id) == expected


# Many clients at once


@pytest.fixture
def clients(connect):
    """Half of them have defaults that the store must override."""
    options = "-c default_transaction_isolation=serializable -c synchronous_commit=off"
    return [connect(options=options * (index % 2)) for index in range(CLIENT_COUNT)]


def drain(client, handle_leases, **options):
    while {"waiting", "running"} & set(client.get_counts()):
        while leases := client.claim(random.randint(1, 5), **options):
            handle_leases(client, leases)


def test_concurrent_clients_complete_each_job_once(clients):
    completed_ids = []

    def handle_leases(client, leases):
        outcome = random.choice(["complete", "complete", "complete", "release"])
        client.settle(leases, outcome)
        completed_ids.extend(lease.id for lease in leases if outcome == "complete")

    def add_and_drain(client):
        for _ in range(50):
            client.add(os.urandom(8).hex(), job_type=random.choice("tu"), priority=random.randrange(3))
            handle_leases(client, client.claim(1))
        drain(client, handle_leases)

    run_concurrently(add_and_drain, clients)
    assert len(completed_ids) == len(set(completed_ids)) == 50 * CLIENT_COUNT
    assert clients[0].get_counts() == {"completed": 50 * CLIENT_COUNT}


def test_concurrent_claims_are_full_while_jobs_are_waiting(clients):
    for job_type in "tuv":
        clients[0].add(*create_ids(CLIENT_COUNT * 20, job_type), job_type=job_type)
    sizes = run_concurrently(lambda client: {len(client.claim(3)) for _ in range(20)}, clients)
    assert sizes == [{3}] * CLIENT_COUNT


def test_concurrent_additions_of_the_same_ids_add_each_once(clients):
    ids = create_ids(200)
    results = run_concurrently(lambda client: client.add(*random.sample(ids, 200), may_replace=True), clients)
    existing_counts = Counter(job_id for result in results for job_id in result.existing_ids)
    assert existing_counts == dict.fromkeys(ids, CLIENT_COUNT - 1)


def test_concurrent_clients_run_the_jobs_of_a_key_one_at_a_time_in_order(clients):
    ids_by_key, running_keys = defaultdict(list), set()

    def handle_leases(client, leases):
        keys = [lease.id[0] for lease in leases]
        assert running_keys.isdisjoint(keys)
        running_keys.update(keys)
        client.run(RenewLeases, leases, HOUR_MS)  # Other clients claim meanwhile.
        for lease in leases:
            ids_by_key[lease.id[0]].append(lease.id)
        running_keys.difference_update(keys)
        client.settle(leases)

    def add_and_drain(client):
        for key in "abc" * 7:
            client.add(key + os.urandom(8).hex(), concurrency_key=key)
            handle_leases(client, client.claim(1))
        drain(client, handle_leases)

    run_concurrently(add_and_drain, clients)
    for ids in ids_by_key.values():
        sequences = [job.sequence for job in clients[0].run(GetJobs, ids)]
        assert (len(sequences), sequences) == (7 * CLIENT_COUNT, sorted(sequences))


def test_concurrent_claims_share_a_rate(clients):
    clients[0].add(*create_ids(200))
    rates = [Rate("r", "t", 50, HOUR_MS)]
    counts = run_concurrently(
        lambda client: sum(len(client.claim(2, rates=rates)) for _ in range(10)), clients
    )
    assert sum(counts) == 50


def test_a_parent_has_one_entry_for_each_child_that_concurrent_clients_finish(clients):
    client, ids = clients[0], create_ids(150)
    client.add("parent", job_type="workflow")
    (lease,) = client.claim()
    client.run(SyncHistory, lease, 0, "1", 0, [Children(JobOptions("t"), dict.fromkeys(ids, "1"))])

    def finish_children(client):
        while leases := client.claim(3):
            client.run(CancelJob, random.choice(ids))
            client.settle(leases, random.choice(["complete", "fail"]))

    run_concurrently(finish_children, clients)
    parent, *children = client.run(GetJobs, ["parent", *ids], ["history"])
    assert sorted(entry.text for entry in parent.history[1:]) == sorted(
        f"{child.id} {child.state} " for child in children
    )
    assert parent.child_permille == 1000 * len(ids)
    listed_counts = {state: len(client.run(ListJobs, state, 1000).jobs) for state in STATES}
    assert client.run(CountJobs).counts == listed_counts


def test_concurrent_transactions_yield_exactly_the_committed_jobs(clients, postgres_server):
    committed_ids, completed_ids = [], []

    def handle_leases(client, leases):
        client.settle(leases)
        completed_ids.extend(lease.id for lease in leases)

    def stage_and_drain(client):
        with psycopg.connect(postgres_server.url) as connection:
            for index in range(20):
                client.stage(connection, job_id := os.urandom(8).hex(), "shared")
                handle_leases(client, client.claim(2))
                if index % 3:
                    connection.commit()
                    committed_ids.append(job_id)
                connection.rollback()
        drain(client, handle_leases)

    run_concurrently(stage_and_drain, clients)
    assert sorted(completed_ids) == sorted([*committed_ids, "shared"])
