import asyncio
import contextvars
import gc
import threading

import pytest

import anyworker as aw
from anyworker import Promise
from anyworker.promise.promise import Resolver, add_listener, get_resolver
from support import capture_exception, raise_error, wait_until


class FalsyError(Exception):
    def __len__(self):
        return 0


def create_pending_promise():
    future = asyncio.get_running_loop().create_future()
    return future, Promise.resolve(future)


async def test_callbacks_never_run_inside_then_and_run_once_in_order():
    calls = []
    settled = Promise.resolve(1)
    chained = [settled.then(lambda _, index=index: calls.append(index)) for index in range(5)]
    assert calls == []
    await Promise.all(chained)
    assert calls == [0, 1, 2, 3, 4]


async def test_a_returned_promise_or_awaitable_is_adopted():
    async def triple(number):
        await asyncio.sleep(0)
        return 3 * number

    chain = Promise.resolve(1).then(lambda n: Promise.resolve(n + 1)).then(triple)
    assert await chain.then(lambda n: asyncio.ensure_future(triple(n))) == 18


async def test_a_chain_that_returns_itself_fails():
    chain = Promise.resolve(1).then(lambda _: chain)
    assert isinstance(await capture_exception(chain), TypeError)


async def test_a_failure_skips_to_the_next_handler():
    chain = (
        Promise.resolve("reason")
        .then(raise_error)
        .then(lambda _: "skipped")
        .catch(lambda error: f"caught {error}")
    )
    assert await chain == "caught reason"
    assert await Promise.reject(KeyError()).then(str, type) is KeyError


async def test_finally_runs_on_any_outcome_and_propagates_it():
    calls = []

    async def clean_up():
        await asyncio.sleep(0.01)
        calls.append("clean")

    assert await Promise.resolve(5).finally_(clean_up) == 5
    assert isinstance(await capture_exception(Promise.reject(KeyError()).finally_(clean_up)), KeyError)
    assert calls == ["clean", "clean"]
    assert str(await capture_exception(Promise.resolve(5).finally_(raise_error))) == "no"


async def test_finally_runs_when_its_own_promise_is_cancelled():
    calls = []
    _, source = create_pending_promise()
    source.finally_(lambda: Promise.resolve(asyncio.sleep(0.01)).then(calls.append)).cancel()
    await wait_until(lambda: calls)


@pytest.mark.timeout(120)
async def test_a_chain_of_100_000_does_not_overflow_the_stack():
    future, first = create_pending_promise()
    chain = first
    for _ in range(100_000):
        chain = chain.then(lambda number: number + 1)
    future.set_result(0)
    assert await chain == 100_000


@pytest.mark.timeout(120)
async def test_long_chains_can_be_cancelled_and_nested():
    _, first = create_pending_promise()
    chain = first
    for _ in range(100_000):
        chain = chain.then(str)
    assert chain.cancel()
    assert first.done()

    def count_down(number):
        return Promise.resolve(number - 1).then(count_down) if number else "end"

    assert await Promise.resolve(20_000).then(count_down) == "end"


async def test_a_callback_runs_on_the_loop_and_in_the_context_that_registered_it():
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    async with aw.Pool(1) as pool:
        observed = await pool.submit(int).then(lambda _: (asyncio.get_running_loop(), variable.get()))
    assert observed == (asyncio.get_running_loop(), "mine")


@pytest.mark.cpython_only
def test_with_no_loop_a_blocked_callback_stalls_neither_workers_nor_results():
    release = threading.Event()
    with aw.Pool(1) as pool:
        job = pool.submit(int, "1")
        blocked = job.then(lambda _: release.wait(30))
        assert job.result(10) == 1
        assert pool.submit(int, "2").then(str).result(10) == "2"
        assert (
            pool.submit(int, "3").then(lambda n: pool.submit(abs, n).then(str).result(10)).result(10) == "3"
        )
        release.set()
        assert blocked.result(10) is True


@pytest.mark.cpython_only
def test_with_no_loop_an_async_callback_that_exits_does_not_affect_other_callbacks():
    async def raise_system_exit(code):
        raise SystemExit(code)

    with pytest.raises(SystemExit):
        Promise.resolve(1).then(raise_system_exit).result(10)
    assert Promise.resolve(0).then(lambda _: asyncio.sleep(0, "alive")).result(10) == "alive"


@pytest.mark.blocks
async def test_result_blocks_even_on_the_thread_of_the_loop():
    async with aw.Pool(1) as pool:
        assert pool.submit(int, "4").then(str).result() == "4"


@pytest.mark.blocks
async def test_a_timeout_in_result_leaves_the_work_running():
    future, promise = create_pending_promise()
    with pytest.raises(TimeoutError):
        promise.result(0.01)
    future.set_result("still here")
    assert await promise == "still here"


@pytest.mark.cpython_only
async def test_result_refuses_to_block_the_loop_that_it_waits_for():
    with pytest.raises(RuntimeError, match="await"):
        create_pending_promise()[1].then(str).result()


async def test_asyncio_accepts_a_promise_as_an_awaitable():
    async with aw.Pool(1) as pool:
        assert await asyncio.gather(pool.submit(abs, -1), pool.submit(abs, -2)) == [1, 2]
        assert await asyncio.wait_for(pool.submit(abs, -3), 30) == 3
        assert await asyncio.ensure_future(pool.submit(abs, -4)) == 4
    _, never = create_pending_promise()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await never
    assert isinstance(await capture_exception(never), aw.Cancelled)


async def test_an_unhandled_rejection_is_logged_once_with_its_traceback(caplog):
    async with aw.Pool(1) as pool:
        pool.submit(raise_error, "unhandled")
        pool.submit(raise_error, "chained").then(str).then(str)
        await capture_exception(pool.submit(raise_error, "awaited"))
        await pool.submit(raise_error, "caught").catch(str)
        pool.submit(abs, 1).cancel()
    await wait_until(lambda: gc.collect() >= 0 and len(caplog.records) >= 2)
    await asyncio.sleep(0.05)
    assert len(caplog.records) == 2
    assert "ValueError: unhandled" in caplog.text
    assert "ValueError: chained" in caplog.text
    assert "in raise_error" in caplog.text


async def test_cancel_is_final_and_settles_immediately():
    future, promise = create_pending_promise()
    assert promise.cancel()
    assert promise.done()
    assert not promise.cancel()
    future.set_result("too late")
    assert isinstance(await capture_exception(promise), aw.Cancelled)
    assert not Promise.resolve(1).cancel()


async def test_cancellation_propagates_to_the_source_only_from_its_last_consumer():
    _, source = create_pending_promise()
    chained, task = source.then(str), asyncio.ensure_future(source)
    await asyncio.sleep(0.01)
    chained.cancel()
    assert not source.done()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert source.done()


async def test_all_keeps_order_and_fails_at_the_first_failure():
    future, slow = create_pending_promise()
    both = Promise.all([slow, Promise.resolve("quick")])
    failing = Promise.all([slow, Promise.reject(KeyError())])
    assert isinstance(await capture_exception(failing), KeyError)
    future.set_result("slow")
    assert await both == ["slow", "quick"]
    assert await Promise.all([]) == []


async def test_all_settled_reports_every_outcome():
    error = KeyError()
    fulfilled, rejected = await Promise.all_settled([Promise.resolve(1), Promise.reject(error)])
    assert (fulfilled.ok, fulfilled.value, rejected.ok, rejected.error) == (True, 1, False, error)


async def test_any_and_race_do_not_cancel_pending_inputs():
    _, pending = create_pending_promise()
    assert await Promise.any([Promise.reject(KeyError()), pending, Promise.resolve(2)]) == 2
    assert isinstance(await capture_exception(Promise.race([pending, Promise.reject(KeyError())])), KeyError)
    assert not pending.done()
    await wait_until(lambda: pending.then(str).cancel() and pending.done())


async def test_any_and_race_reject_when_no_input_can_fulfill():
    failure = await capture_exception(Promise.any([Promise.reject(KeyError()), Promise.reject(OSError())]))
    assert [type(error) for error in failure.errors] == [KeyError, OSError]
    assert isinstance(await capture_exception(Promise.any([])), aw.AllFailed)
    assert isinstance(await capture_exception(Promise.race([])), ValueError)


async def test_an_async_callback_that_raises_a_falsy_exception_rejects_its_promise():
    async def raise_falsy(_):
        raise FalsyError

    chained = Promise.resolve(1).then(raise_falsy)
    assert await asyncio.wait_for(chained.then(str, type), 5) is FalsyError


async def test_an_unhandled_falsy_exception_is_logged_with_its_traceback(caplog):
    Promise.reject(FalsyError())
    await wait_until(lambda: gc.collect() >= 0 and "FalsyError" in caplog.text)
    assert FalsyError in [record.exc_info[0] for record in caplog.records if record.exc_info]


async def test_a_resolver_can_refuse_cancellation_and_its_hooks_run_once():
    events = []

    class RecordingResolver(Resolver):
        is_cancellable = False

        def try_cancel(self):
            return self.is_cancellable

        def handle_settle(self):
            events.append("settle")

        def handle_cancel(self, error):
            events.append(type(error))

    resolver = RecordingResolver()
    add_listener(resolver.promise, lambda _: events.append("listener"))
    assert not resolver.promise.cancel()
    assert get_resolver(resolver.promise) is resolver
    resolver.is_cancellable = True
    assert resolver.promise.cancel()
    assert not resolver.fulfill(1)
    assert get_resolver(resolver.promise) is None
    assert events == ["settle", "listener", aw.Cancelled]


def test_an_invalid_argument_raises_a_type_error_that_names_it():
    with pytest.raises(TypeError, match="on_value"):
        Promise.resolve(1).then("print")
    with pytest.raises(TypeError, match="exception"):
        Promise.reject("reason")
