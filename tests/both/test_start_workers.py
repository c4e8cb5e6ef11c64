import asyncio

import pytest

import anyworker as aw
from support import IN_BROWSER, capture_exception, loop_forever, raise_error, sleep_and_return

SCRIPT = """
from neighbour import add

def on_message(data):
    return add(data["a"], data["b"])  # é

if __name__ == "__main__":
    raise SystemExit("not meant to run in a worker")
"""


def divide():
    return lambda number: 12 // number


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_a_file_runs_with_its_neighbours(tmp_path, encoding):
    (tmp_path / "neighbour.py").write_text("def add(a, b): return a + b")
    (tmp_path / "worker.py").write_text(SCRIPT, encoding, newline="\r\n")
    async with aw.start_workers(tmp_path / "worker.py", num_workers=1) as work:
        assert await work.submit({"a": 7, "b": 2}) == 9
        error = await capture_exception(work.submit({}))
        assert isinstance(error, KeyError)
        assert 'add(data["a"]' in str(error.__cause__)


async def test_a_result_may_be_of_a_class_that_the_file_defines(tmp_path):
    (tmp_path / "worker.py").write_text("class Sum:\n total = 3\ndef on_message(data): return Sum()")
    async with aw.start_workers(tmp_path / "worker.py", num_workers=1) as work:
        assert (await work.submit(None)).total == 3


@pytest.mark.parametrize(("source", "cause"), [("def on_message(:", "SyntaxError"), ("x = 1", "on_message")])
async def test_a_broken_file_fails_the_jobs_with_the_cause(tmp_path, source, cause):
    (tmp_path / "worker.py").write_text(source)
    async with aw.start_workers(str(tmp_path / "worker.py"), num_workers=1) as work:
        error = await capture_exception(work.submit(1))
    assert isinstance(error, aw.StartupError)
    assert cause in str(error)


async def test_a_missing_file_and_a_bad_count_name_themselves():
    with pytest.raises(aw.StartupError, match=r"nowhere\.py"):  # noqa: PT012
        work = aw.start_workers("nowhere.py", 1)
        assert IN_BROWSER, "only a browser has to ask a server first"
        async with work:
            await work.submit(1)
    with pytest.raises(ValueError, match="num_workers"):
        aw.start_workers(abs, 0)


async def test_all_of_a_list_fails_at_the_first_failure_and_all_so_far_gives_none_for_it():
    async with aw.start_workers(divide(), 2) as work:
        assert await work.all() == []
        jobs = [work.submit(number) for number in (1, 0, 3)]
        assert isinstance(await capture_exception(work.all(jobs)), ZeroDivisionError)
        assert await work.all([jobs[2], jobs[0]]) == [4, 12]
        assert await work.all() == [12, None, 4]


async def test_race_gives_the_first_to_succeed():
    work = aw.start_workers(lambda job: job(), 2)
    assert isinstance(await capture_exception(work.race()), aw.AllFailed)
    slow, bad = work.submit(loop_forever), work.submit(raise_error)
    work.submit(lambda: sleep_and_return(0.05, "winner"))
    assert await work.race() == "winner"
    assert isinstance(await capture_exception(work.race([bad])), aw.AllFailed)
    assert not slow.done()
    await work.terminate()


async def test_all_waits_for_held_jobs_and_clear_finishes_them():
    work = aw.start_workers(divide(), 1)
    work.submit(1)
    await work.pause()
    work.submit(2)
    everything = work.all()
    await asyncio.sleep(0.1)
    assert not everything.done()
    cleared = work.clear()
    assert isinstance(await capture_exception(work.submit(3)), aw.Closed)
    await cleared
    assert await everything == await work.all() == [12, 6]
