import os
import threading
import time
import traceback

import pytest

import anyworker as aw
import support
from support import capture_exception, double, raise_error


@pytest.mark.parametrize("die", [lambda: os._exit(7), os.abort], ids=["exit", "abort"])
async def test_a_job_that_kills_its_worker_fails_alone_and_the_others_run_once(die, capsys):
    def step(number):
        print(number)
        return die() if number == 7 else number

    async with aw.Pool(2) as pool:
        await aw.Promise.all(pool.submit(step, -1) for _ in range(300))  # Now its jobs go in batches.
        capsys.readouterr()
        pool.pause()
        jobs = [pool.submit(step, number) for number in range(100)]
        pool.resume()
        error = await capture_exception(jobs.pop(7))
        assert isinstance(error, aw.WorkerLost)
        assert "step" in str(error)
        assert any(cause in str(error) for cause in ("code 7", "SIGABRT", "crashed", "code 3"))
        assert await aw.Promise.all(jobs) == [number for number in range(100) if number != 7]
        assert len(pool.stats().workers) == 2
    assert sorted(map(int, capsys.readouterr().out.split())) == list(range(100))


async def test_an_async_job_that_kills_its_worker_is_retried_only_if_asked(capsys):
    async def die():
        print("ran")
        os._exit(1)

    async with aw.Pool(1) as pool:
        assert isinstance(await capture_exception(pool.options(retries=1).submit(die)), aw.WorkerLost)
    assert capsys.readouterr().out.split() == ["ran", "ran"]


async def test_awkward_exceptions_arrive_as_themselves_with_their_traceback():
    class TwoArguments(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code} {reason}")
            self.code = code

    class Locked(Exception):
        def __init__(self):
            super().__init__("has a lock")
            self.lock = threading.Lock()

    def throw(make):
        raise make()

    async def throw_later(make):
        throw(make)

    makers = [
        lambda: SystemExit(3),
        lambda: KeyboardInterrupt("stop"),
        lambda: StopIteration("early"),
        lambda: ExceptionGroup("both", [KeyError("k"), TwoArguments(1, "x")]),
        lambda: TwoArguments(404, "missing"),
        lambda: FileNotFoundError(2, "gone", "a.txt"),
        Locked,
    ]
    async with aw.Pool(1) as pool:
        for make in makers:
            job = pool.submit(throw, make)
            await pool.join()
            with pytest.raises(type(make())) as caught:
                job.result()
            assert str(caught.value) == str(make())
            assert "raise make()" in str(caught.value.__cause__) or "in throw" in str(caught.value.__cause__)
        assert (await capture_exception(pool.submit(throw_later, makers[0]))).code == 3
        assert (await capture_exception(pool.submit(throw_later, makers[4]))).code == 404
        assert [worker.id for worker in pool.stats().workers] == [1]


async def test_an_exception_that_cannot_travel_is_a_remote_error_with_message_and_traceback():
    class Stubborn(Exception):
        def __reduce__(self):
            raise TypeError

    def throw():
        raise Stubborn("the message")

    async with aw.Pool(1) as pool:
        error = await capture_exception(pool.submit(throw))
    assert isinstance(error, aw.RemoteError)
    assert "Stubborn: the message" in str(error)
    assert "in throw" in str(error.__cause__)


async def test_a_value_that_cannot_travel_fails_its_own_call_by_name_and_is_not_retried(capsys):
    class Undecodable:
        def __reduce__(self):
            return raise_error, ("bad on arrival",)

    lock = threading.Lock()
    async with aw.Pool(1) as pool:
        retrying = pool.options(retries=3)
        calls = {
            "argument 2 of max['deep'][0], of type lock": retrying.submit(max, 1, {"deep": [lock]}),
            "argument 'key' of max": retrying.submit(max, 1, key=lock),
            "the variable 'lock'": retrying.submit(lambda: lock),
            "the result[1], of type generator": retrying.submit(lambda: [print("ran"), (n for n in ())]),
            "its arguments: ValueError('bad on arrival')": retrying.submit(abs, Undecodable()),
            "decode the result": retrying.submit(lambda: (print("ran"), Undecodable())),
        }
        assert await pool.submit(double, 1) == 2
        for text, job in calls.items():
            error = await capture_exception(job)
            assert isinstance(error, aw.SerializationError)
            assert text in str(error)
    assert capsys.readouterr().out.split() == ["ran", "ran"]


async def test_a_value_nested_too_deeply_is_refused():
    class Link:
        def __init__(self, inner):
            self.inner = inner

    def nest(wrap, depth):
        chain = [None]
        for _ in range(depth):
            chain.append(wrap(chain[-1]))
        vars(support).setdefault("kept", []).append(chain)  # Freeing it would overflow Pyodide's stack too.
        return chain[-1]

    async with aw.Pool(1) as pool:
        for wrap in Link, lambda inner: [inner], lambda inner: {"in": inner}:
            assert await pool.submit(lambda same: same, nest(wrap, 200))
            assert isinstance(
                await capture_exception(pool.submit(bool, nest(wrap, 100_000))), aw.SerializationError
            )
            assert isinstance(
                await capture_exception(pool.submit(nest, wrap, 100_000)), aw.SerializationError
            )


@pytest.mark.parametrize(
    ("initializer", "cause"),
    [
        (lambda: raise_error("no database"), "no database"),
        (lambda: __import__("no_such_package"), "no_such_package"),
        (lambda: os._exit(5), "code 5"),
    ],
    ids=["raises", "missing package", "dies"],
)
async def test_workers_that_cannot_start_fail_the_calls_with_the_cause(initializer, cause, capsys):
    async with aw.Pool(2, initializer=lambda: (print("start"), initializer())) as pool:
        calls = [pool.submit(double, 1), pool.map(double, range(1000), errors="return"), pool.start()]
        for error in [await capture_exception(call) for call in calls] + [
            await capture_exception(pool.submit(double, 2))
        ]:
            assert isinstance(error, aw.StartupError)
            assert cause in "".join(traceback.format_exception_only(error))
    assert len(capsys.readouterr().out.split()) <= 5


async def test_a_timeout_covers_unpickling():
    class Slow:
        def __reduce__(self):
            return time.sleep, (600,)

    async with aw.Pool(1) as pool:
        assert isinstance(
            await capture_exception(pool.options(timeout=0.1).submit(id, Slow())), aw.JobTimeout
        )
