import asyncio

import pytest

import anyworker as aw
from support import capture_exception, raise_error


async def test_tasks_wait_for_start_and_then_run_one_at_a_time_in_order():
    tasks, steps, successes = aw.TaskQueue(), [], []

    async def slow(status):
        steps.append("begin")
        await asyncio.sleep(0.02)
        steps.append("end")

    tasks.on_success(lambda status: successes.append((status.id, status.length)))
    tasks.add("same", slow)
    second = tasks.add("same", lambda status: steps.append("second") or status.attempts)
    await asyncio.sleep(0.02)
    assert steps == []
    tasks.start()
    tasks.start()
    await tasks.join()
    assert (steps, await second) == (["begin", "end", "second"], 1)
    assert await tasks.add("late", lambda _: "woken") == "woken"
    assert successes == [("same", 1), ("same", 0), ("late", 0)]


async def test_retry_goes_to_the_back_drop_is_silent_and_an_error_stops_nothing():
    tasks, calls, successes = aw.TaskQueue(), [], []

    def flaky(status):
        calls.append((status.id, status.attempts))
        if status.attempts < 3:
            raise aw.Retry(0.01 * (status.attempts - 1))

    def dropped(status):
        calls.append((status.id, status.attempts))
        raise aw.Drop

    tasks.on_success(lambda status: successes.append(status.id))
    tasks.add("flaky", flaky)
    gone, broken = tasks.add("dropped", dropped), tasks.add("broken", raise_error)
    tasks.start()
    await tasks.join()
    assert calls == [("flaky", 1), ("dropped", 1), ("flaky", 2), ("flaky", 3)]
    assert successes == ["flaky"]
    assert [type(await capture_exception(each)) for each in (gone, broken)] == [aw.Cancelled, ValueError]


async def test_stop_lets_the_running_task_finish_and_clear_cancels_the_waiting():
    tasks = aw.TaskQueue()

    async def stopping(_):
        tasks.stop()
        await asyncio.sleep(0.01)
        return "finished"

    first, second = tasks.add(1, stopping), tasks.add(2, raise_error)
    tasks.start()
    assert await first == "finished"
    await asyncio.sleep(0.02)
    assert not second.done()
    tasks.clear()
    assert isinstance(await capture_exception(second), aw.Cancelled)
    await tasks.join()
    assert len(tasks) == 0


@pytest.mark.blocks
def test_it_works_from_plain_code():
    tasks = aw.TaskQueue()
    tasks.start()
    assert [tasks.add(n, lambda status: status.id) for n in range(100)][-1].result(30) == 99
