import asyncio
import gc
import os
import random
import sys
import threading
import time
from collections import defaultdict

import pytest

import anyworker as aw
from support import (
    capture_exception,
    get_worker_id,
    loop_forever,
    sleep_and_return,
    wait_for_start,
    wait_until,
)


def define_ledger():
    """Defined locally so that it is pickled by value, and no worker has to import pytest."""

    class Ledger:
        def __init__(self, initial_entries=()):
            print("built")
            self.entries = list(initial_entries)

        async def setup(self):
            print("set up")

        @aw.command
        def add_entry(self, entry):
            self.entries.append(entry)
            return len(self.entries)

        @aw.command(replay=True)
        def add_replayed(self, entry):
            self.entries.append(entry)

        @aw.command
        def run_command(self, function):
            return function(self)

        @aw.command(replay=True)
        def run_replayed_command(self, function):
            return function(self)

        @aw.query
        def read_entries(self, seconds=0):
            """Every entry."""
            return sleep_and_return(seconds, self.entries) if seconds else self.entries

        @aw.query
        def run_query(self, function):
            return function(self)

        @aw.query(supersede=False)
        def run_pinned_query(self, function):
            return function(self)

    return Ledger


def create_ledger(*args, **options):
    return aw.StateWorker.create(define_ledger(), args, **options)


async def read_on_two_workers(handle):
    """Both workers' ids and entries."""
    while True:
        pair = [
            handle.run_query(lambda self: sleep_and_return(0.1, (get_worker_id(), self.entries)))
            for _ in range(2)
        ]
        if len(entries_by_worker := dict(await aw.Promise.all(pair))) == 2:
            return entries_by_worker


async def test_a_class_is_built_once_and_workers_are_added_as_queries_need_them(capsys):
    async with await create_ledger(["a"], max_workers=2) as handle:
        await handle.add_entry("b")
        await handle.add_replayed("c")
        assert await handle.read_entries() == ["a", "b", "c"]
        assert len(handle.stats().workers) == 1
        assert list((await read_on_two_workers(handle)).values()) == [["a", "b", "c"]] * 2
        await aw.Promise.all(handle.read_entries(0.01) for _ in range(10))
        assert len(handle.stats().workers) == 2
        assert handle.read_entries.__doc__ == "Every entry."
        assert {"add_entry", "read_entries"} <= set(dir(handle))
        assert handle.typed is handle
    assert capsys.readouterr().out == "built\nset up\n"


async def test_no_worker_is_added_while_a_command_is_pending():
    async with await create_ledger(max_workers=3) as handle:
        command = handle.run_command(lambda _: sleep_and_return(0.3))
        queries = [handle.read_entries() for _ in range(5)]
        await wait_for_start(command)
        assert len(handle.stats().workers) == 1
        await aw.Promise.all(queries)


async def test_commands_run_once_in_order_and_a_later_query_sees_them_unawaited(capsys):
    async with await create_ledger(max_workers=2) as handle:
        await read_on_two_workers(handle)
        capsys.readouterr()
        commands = [
            handle.run_command(lambda self, n=n: (print(n), self.entries.append((n, random.random()))))
            for n in range(20)
        ]
        entries = await handle.read_entries()
        assert [number for number, _ in entries] == list(range(20))
        assert all(command.done() for command in commands)
        assert list((await read_on_two_workers(handle)).values()) == [entries] * 2
    assert capsys.readouterr().out.split() == [str(number) for number in range(20)]


async def test_a_command_immediately_supersedes_waiting_running_and_released_queries(capsys):
    async def wait_and_clean_up(_):
        try:
            await aw.release(asyncio.sleep(1000))
        finally:
            await asyncio.sleep(0.01)
            print("cleaned up")

    async with await create_ledger(max_workers=1) as handle:
        first_worker_id = await handle.run_query(lambda _: get_worker_id())
        queries = [
            handle.run_query(wait_and_clean_up),
            await wait_for_start(handle.run_query(lambda _: (sleep_and_return(0.3), print("continued")))),
        ]
        queries.append(handle.run_query(lambda _: print("never")))
        assert handle.stats().released == 1
        command = handle.add_entry(1)
        assert all(query.done() for query in queries)
        assert {type(await capture_exception(query)) for query in queries} == {aw.Superseded}
        await command
        assert await handle.run_query(lambda _: get_worker_id()) == first_worker_id
    assert capsys.readouterr().out.splitlines()[2:] == ["continued", "cleaned up"]


async def test_a_query_that_is_not_superseded_sees_the_version_at_its_submission():
    async def count_around_release(self):
        before = len(self.entries)
        await aw.release(asyncio.sleep(0.02))
        return before, len(self.entries)

    async with await create_ledger(max_workers=2) as handle:
        await read_on_two_workers(handle)
        calls = []
        for number in range(12):
            calls += (
                handle.run_pinned_query(count_around_release),
                handle.run_pinned_query(lambda self: (len(self.entries),) * 2),
            )
            (handle.add_entry if number % 3 else handle.add_replayed)(number)
        assert await aw.Promise.all(calls) == [(number // 2,) * 2 for number in range(24)]


async def test_with_graceful_cancellation_a_command_needs_only_one_idle_worker():
    handle = await create_ledger(max_workers=2)
    await read_on_two_workers(handle)
    await wait_for_start(handle.run_query(loop_forever))
    assert await handle.add_entry("x") == 1
    assert await handle.read_entries() == ["x"]
    assert [(each.id, each.state) for each in handle.stats().workers] in (
        [(1, "busy"), (2, "idle")],
        [(1, "idle"), (2, "busy")],
    )
    await handle.terminate()


async def test_without_graceful_cancellation_even_the_last_worker_is_killed_and_nothing_is_lost():
    async def read_after_release(self):
        await aw.release(asyncio.sleep(0.3))
        return self.entries

    async with await create_ledger(max_workers=1, graceful_query_cancellation=False) as handle:
        await handle.add_entry("a")
        await handle.add_replayed("b")
        pinned_query = handle.run_pinned_query(read_after_release)
        await wait_for_start(handle.run_query(loop_forever))
        await handle.add_entry("c")
        assert await handle.read_entries() == ["a", "b", "c"]
        assert await pinned_query == ["a", "b"]
        assert [worker.id for worker in handle.stats().workers] == [2]


async def test_release_frees_the_worker_and_resumes_go_first_the_earliest_started_first(capsys):
    def create_releasing_query(label, seconds):
        async def release_worker(_):
            print(f"{label}-starts")
            await aw.release(asyncio.sleep(seconds))
            print(f"{label}-resumes")

        return release_worker

    def block_worker(_):
        end_time = time.monotonic() + 0.6
        while time.monotonic() < end_time:
            pass
        print("blocker")

    async with await create_ledger(max_workers=1) as handle:
        capsys.readouterr()
        queries = [
            create_releasing_query("a", 0.4),
            create_releasing_query("b", 0.3),
            block_worker,
            lambda _: print("new"),
        ]
        await aw.Promise.all(map(handle.run_query, queries))
    assert capsys.readouterr().out.split() == [
        "a-starts",
        "b-starts",
        "blocker",
        "a-resumes",
        "b-resumes",
        "new",
    ]


async def test_a_plain_await_keeps_the_worker_and_so_does_release_in_a_command(capsys):
    async def await_and_print(_):
        await asyncio.sleep(0.1)
        print("awaited")

    async def release_and_print(_):
        await aw.release(asyncio.sleep(0.1))
        print("command")

    async with await create_ledger(max_workers=1) as handle:
        capsys.readouterr()
        handle.run_command(release_and_print)
        await aw.Promise.all([handle.run_query(await_and_print), handle.run_query(lambda _: print("last"))])
    assert capsys.readouterr().out.split() == ["command", "awaited", "last"]


async def test_an_error_or_a_timeout_during_release_is_raised_in_the_query():
    async def raise_key_error():
        raise KeyError

    async def release_worker(_):
        error_types = []
        for awaitable in raise_key_error(), asyncio.sleep(1000):
            try:
                async with asyncio.timeout(0.5):
                    await aw.release(awaitable)
            except (KeyError, TimeoutError) as error:
                error_types.append(type(error))
        return error_types, await aw.release(asyncio.sleep(0, "value"))

    async with await create_ledger(max_workers=1) as handle:
        assert await handle.run_query(release_worker) == ([KeyError, TimeoutError], "value")


@pytest.mark.parametrize("method_name", ["run_command", "run_replayed_command"])
async def test_a_command_that_fails_leaves_the_state_as_it_was(method_name):
    def append_before(function):
        return lambda self: (self.entries.append("partial"), function(self))[1]

    class Undecodable:
        def __reduce__(self):
            return int, ("x",)

    failure_cases = [
        (lambda _: 1 / 0, ZeroDivisionError, "zero"),
        (lambda _: os._exit(1), aw.WorkerLost, method_name),
        (lambda _: (n for n in ()), aw.SerializationError, "the result"),
    ]
    if method_name == "run_command":
        failure_cases.append(
            (lambda self: self.entries.append(n for n in ()), aw.SerializationError, "self.entries[3]")
        )
        failure_cases.append(
            (lambda self: self.entries.append(Undecodable()), aw.SerializationError, "not decoded")
        )
    async with await create_ledger(["a"], max_workers=1) as handle:
        await handle.add_replayed("b")
        for function, expected, text in failure_cases:
            error = await capture_exception(getattr(handle, method_name)(append_before(function)))
            assert isinstance(error, expected)
            assert text in str(error)
            assert await handle.read_entries() == ["a", "b"]
        assert "argument 1 of add_entry" in str(await capture_exception(handle.add_entry(n for n in ())))
        assert handle.stats().version == 2


async def test_resolved_commands_survive_the_death_of_every_worker():
    async with await create_ledger(max_workers=2) as handle:
        for number in range(3):
            await read_on_two_workers(handle)
            await aw.Promise.all(
                [handle.add_entry(number), *(handle.add_replayed(number) for _ in range(50))]
            )
            deaths = [handle.run_query(lambda _: (sleep_and_return(0.2), os._exit(1))) for _ in range(2)]
            assert {type(await capture_exception(death)) for death in deaths} == {aw.WorkerLost}
        assert await handle.read_entries() == [0] * 51 + [1] * 51 + [2] * 51


async def test_state_is_transferred_only_when_a_worker_needs_it_and_never_for_queries_or_replays(capsys):
    class Tracer:
        def __reduce__(self):
            return decode_tracer, ()

    def decode_tracer():
        print("decoded")
        return Tracer()

    async with await create_ledger([Tracer()], max_workers=2) as handle:

        async def count_transfers():
            while (
                len(
                    set(
                        await aw.Promise.all(
                            handle.run_query(lambda _: sleep_and_return(0.1, get_worker_id())) for _ in "ab"
                        )
                    )
                )
                < 2
            ):
                pass
            return capsys.readouterr().out.count("decoded")

        await count_transfers()
        await handle.add_replayed(1)
        assert await count_transfers() == 0
        for number in range(5):
            await handle.add_entry(number)
        assert len(set(handle.stats().worker_versions.values())) == 2
        capsys.readouterr()
        assert await count_transfers() == 1


@pytest.mark.timeout(120)
async def test_checkpoints_keep_the_log_bounded_and_exclude_changes_by_queries():
    async with await create_ledger(max_workers=2) as handle:
        for _ in range(6):
            await handle.run_query(lambda self: self.entries.append("uncommitted"))
            await aw.Promise.all(handle.add_replayed(0) for _ in range(1000))
        assert handle.stats().log_length < 3000
        await capture_exception(handle.run_query(lambda _: os._exit(1)))
        await handle.add_entry(0)
        assert await handle.read_entries() == [0] * 6001


async def test_a_query_cannot_assign_and_its_deeper_changes_are_never_committed():
    async with await create_ledger(["a"], max_workers=1) as handle:
        for function in lambda self: setattr(self, "entries", []), lambda self: delattr(self, "entries"):
            assert "Make it a command" in str(await capture_exception(handle.run_query(function)))
        await handle.run_query(lambda self: self.entries.append("uncommitted"))
        await handle.run_command(lambda self: setattr(self, "entries", [*self.entries, "b"]))
        assert await handle.read_entries() == ["a", "b"]


async def test_cancel_stops_a_query_and_a_waiting_command_but_not_one_that_has_been_sent():
    async with await create_ledger(max_workers=1) as handle:
        sent, waiting = (
            await wait_for_start(handle.run_command(lambda self: sleep_and_return(0.2, "done"))),
            handle.add_entry("never"),
        )
        assert (sent.cancel(), waiting.cancel()) == (False, True)
        assert await sent == "done"
        released = handle.run_query(lambda _: aw.release(asyncio.sleep(1000)))
        await wait_until(lambda: handle.stats().released)
        assert released.cancel()
        await wait_until(lambda: not handle.stats().released)
        assert (await wait_for_start(handle.run_query(loop_forever))).cancel()
        assert await handle.read_entries() == []


async def test_terminate_ends_booting_workers_too_and_rejects_what_is_unfinished():
    handle = await create_ledger(max_workers=3)
    calls = [
        handle.run_pinned_query(lambda _: aw.release(asyncio.sleep(1000))),
        handle.run_pinned_query(loop_forever),
        handle.run_pinned_query(loop_forever),
    ]
    calls += handle.add_entry(1), handle.read_entries()
    await handle.terminate()
    assert {type(await capture_exception(call)) for call in calls} == {aw.Terminated}
    assert isinstance(await capture_exception(handle.read_entries()), aw.Closed)
    assert handle.stats().workers == ()


async def test_a_class_that_came_with_a_command_reaches_every_worker_and_comes_back_as_itself():
    class Page:
        instance_count = 0

        def get_title(self):
            return "tide"

    async with await create_ledger(max_workers=2) as handle:
        await handle.add_entry(Page())
        await handle.add_replayed(Page())
        Page.instance_count = 5
        for entries in (await read_on_two_workers(handle)).values():
            assert [(type(page), page.get_title()) for page in entries] == [(Page, "tide")] * 2
    assert Page.instance_count == 5


async def test_a_large_state_that_is_copied_on_every_command_logs_one_hint(caplog):
    async with await create_ledger([bytes(9 * 2**20)], max_workers=1) as handle:
        for number in range(6):
            await handle.add_entry(number)
        assert handle.stats().state_bytes > 9 * 2**20
    await wait_until(lambda: caplog.messages)
    assert ["replay=True" in message for message in caplog.messages] == [True]


async def test_locks_in_the_state_are_recreated_unlocked():
    def add_locks(self):
        self.lock = self.alias = threading.Lock()
        self.reentrant_lock = threading.RLock()
        self.lock.acquire()

    def inspect_locks(self):
        with self.reentrant_lock, self.reentrant_lock:
            return self.lock.locked(), self.lock is self.alias

    async with await create_ledger(max_workers=1) as handle:
        await handle.run_command(add_locks)
        await capture_exception(handle.run_query(lambda _: os._exit(1)))
        assert await handle.run_query(inspect_locks) == (False, True)


async def test_the_error_for_an_unpicklable_attribute_shows_getstate():
    async with await create_ledger(max_workers=1) as handle:
        error = await capture_exception(
            handle.run_command(lambda self: setattr(self, "rows", (n for n in ())))
        )
    assert "self.rows" in str(error)
    assert "def __getstate__(self):" in str(error)


@pytest.mark.parametrize("method_name", ["run_command", "run_replayed_command"])
async def test_reading_a_missing_key_of_a_defaultdict_leaves_no_trace(method_name):
    def add_tables(self):
        self.entries += [defaultdict(lambda: defaultdict(list)), defaultdict(int)]
        gc.collect()
        self.entries.append(self.entries[0]["a"])

    def read_missing_keys(self):
        return [table["missing"] for table in self.entries]

    async def read_and_release(self):
        read_missing_keys(self)
        await aw.release(asyncio.sleep(0))
        read_missing_keys(self)

    def list_keys(self):
        return [list(table) for table in self.entries]

    async with await create_ledger(max_workers=1) as handle:
        await getattr(handle, method_name)(add_tables)
        await handle.add_replayed(defaultdict(int, b=1))
        for _ in "first worker", "replacement":
            for query in read_missing_keys, read_and_release, lambda self: (read_missing_keys(self), 1 / 0):
                await handle.run_query(query).catch(lambda _: None)
                assert await handle.run_query(list_keys) == [["a"], [], [], ["b"]]
            assert await handle.run_query(read_missing_keys) == [{}, 0, [], 0]
            assert await handle.run_replayed_command(list_keys) == [["a"], [], [], ["b"]]
            assert (await handle.run_query(lambda self: self.entries[1])).default_factory is int
            await capture_exception(handle.run_query(lambda _: os._exit(1)))


async def test_a_defaultdict_outside_the_state_keeps_its_keys():
    def count_letters(self):
        counts = vars(os).setdefault("letter_counts", defaultdict(int))
        copy = self.entries[0].copy()
        counts["a"] += 1
        copy["b"] += 1
        return counts, copy

    async with await create_ledger([defaultdict(int)], max_workers=1) as handle:
        for count in 1, 2, 3:
            assert await handle.run_query(count_letters) == ({"a": count}, {"b": 1})
            await handle.add_replayed(count)


@pytest.mark.skipif("free-threading" in sys.version, reason="its garbage collector has no generations")
async def test_a_replayed_command_and_a_missing_key_do_not_traverse_the_state():
    def add_table(self):
        self.entries.append(defaultdict(int))

    def is_same_factory(self):
        """A traversal or a reload would wrap the factory again."""
        factory = self.entries[0].default_factory
        assert self.entries[-1]["missing"] == 0
        return vars(os).setdefault("first_factory", factory) is factory

    async with await create_ledger([defaultdict(int)], max_workers=1) as handle:
        for count in 1, 2, 3:
            await handle.run_replayed_command(add_table)
            is_same = await handle.run_query(is_same_factory)
            assert is_same or handle.stats().log_length < count  # A slow machine makes a checkpoint.


def create_divergent_command(outcome):
    """Its replay raises or returns another result."""

    def append_token(self):
        token = os.urandom(8).hex()
        self.entries.append(token)
        return token if outcome == "returns" else self.entries.remove("uncommitted")

    return append_token


@pytest.mark.parametrize("outcome", ["returns", "raises"])
@pytest.mark.parametrize("worker_count", [1, 2])
async def test_after_a_divergent_replay_the_state_comes_from_the_worker_that_ran_it(
    outcome, worker_count, caplog
):
    async with await create_ledger(max_workers=worker_count) as handle:
        if outcome == "raises":
            await handle.run_query(lambda self: self.entries.append("uncommitted"))
        await handle.run_replayed_command(create_divergent_command(outcome))
        await handle.add_replayed("logged")
        expected = await handle.read_entries()
        assert len(expected) == 2
        if worker_count == 2:
            assert list((await read_on_two_workers(handle)).values()) == [expected] * 2
        await handle.add_entry("later")
        await capture_exception(handle.run_query(lambda _: os._exit(1)))
        assert await handle.read_entries() == [*expected, "later"]
    await wait_until(lambda: "command run_replayed_command succeeded once" in caplog.text)


async def test_a_divergent_replay_with_no_surviving_copy_fails_every_later_call_by_name():
    async with await create_ledger(max_workers=1) as handle:
        await handle.run_replayed_command(create_divergent_command("returns"))
        await capture_exception(handle.run_query(lambda _: os._exit(1)))
        for call in (
            handle.read_entries,
            lambda: handle.add_entry(1),
            lambda: handle.add_replayed(1),
            handle.read_entries,
        ):
            error = await capture_exception(call())
            assert isinstance(error, aw.StartupError)
            assert "command run_replayed_command succeeded once" in str(error)


async def test_a_closure_in_the_state_still_references_the_state():
    async with await create_ledger(max_workers=1) as handle:
        await handle.run_command(lambda self: setattr(self, "ids", defaultdict(lambda: len(self.ids))))
        assert [await handle.run_command(lambda self, key=key: self.ids[key]) for key in "abc"] == [0, 1, 2]
        await capture_exception(handle.run_query(lambda _: os._exit(1)))
        assert await handle.run_command(lambda self: self.ids["d"]) == 3


async def test_a_replayed_state_that_cannot_be_encoded_is_kept_in_the_log(caplog):
    async with await create_ledger(max_workers=1) as handle:
        await handle.run_replayed_command(lambda self: self.entries.append(n for n in ()) or time.sleep(0.03))
        await wait_until(lambda: "checkpoint" in caplog.text)
        assert await handle.run_query(lambda self: list(self.entries[0])) == []
