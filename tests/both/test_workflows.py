"""Workflows: their operations, their failures, and the rules for their own code."""

import asyncio
import contextlib
import gc
import time
from datetime import timedelta

import pytest

import anyworker as aw
from anyworker.queue.steps import Signal, encode_signal
from anyworker.stores.requests import SendSignal
from anyworker.tasks.queue import get_client
from anyworker.testing import MemoryRunner
from queue_support import start_tasks, wait_for_count

in_memory = pytest.mark.parametrize("store", ["memory"], indirect=True)
run_once = aw.run_step.options(attempts=1)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def record(calls):
    """A step that logs its argument and returns it."""

    def record(value):
        calls.append(value)
        return value

    return record


@pytest.fixture
def square(queue):
    @queue.task(attempts=1)
    async def square(number):
        return number * number

    return square


async def run_to_end(queue, workflow, *args):
    """Skips all timers, with a replay after each."""
    with MemoryRunner(queue) as runner:
        job = await workflow.enqueue(*args)
        await runner.run_until_idle()
        assert (await queue.get(job.id)).state in ("completed", "failed")
        return await job.wait()


async def wait_for_state(queue, job_id, state, run_count=1):
    deadline = time.monotonic() + 20
    while not (job := await queue.get(job_id)) or job.state != state or job.run_count < run_count:
        assert time.monotonic() < deadline, job
        await asyncio.sleep(0.005)
    return job


async def test_steps_children_timers_and_signals_work_with_one_slot(queue, square, record, calls):
    @queue.workflow
    async def add_squares(count):
        return sum(await square.map(range(count))) + await square.submit(10)

    @queue.workflow()
    async def main(count):
        total = await add_squares.submit(await aw.run_step(record, count))
        await aw.sleep(0.02)
        return [total, await aw.wait_for_signal("go"), await aw.wait_for_signal("go")]

    job = await main.enqueue(4)
    assert await job.send_signal("go", b"early")
    async with await start_tasks(queue, 1):
        assert (await wait_for_state(queue, job.id, "delayed", run_count=3)).attempts == 0
        assert await queue.send_signal(job.id, "go", {"late": True})
        assert await job.wait() == [114, b"early", {"late": True}]
    assert calls == [4]
    assert [await job.send_signal("go"), await queue.send_signal("unknown", "go")] == [False, False]


async def test_a_signal_wins_a_race_with_a_running_step(queue):
    started = asyncio.Event()

    async def wait_forever():
        started.set()
        await asyncio.Event().wait()

    @queue.workflow
    async def main():
        return await aw.Promise.race([aw.run_step(wait_forever), aw.wait_for_signal("stop")])

    async with await start_tasks(queue):
        job = await main.enqueue()
        await started.wait()
        await job.send_signal("stop", "stopped")
        assert await job.wait() == "stopped"


async def test_cancelling_cancels_descendants_and_a_retry_resumes_them(queue, record, calls):
    @queue.workflow
    async def leaf():
        await aw.run_step(record, "leaf")
        return await aw.wait_for_signal("go")

    @queue.workflow
    async def branch():
        return await leaf.options(id="leaf").submit()

    @queue.workflow
    async def root():
        return await branch.submit()

    async with await start_tasks(queue):
        job = await root.enqueue()
        await wait_for_count(queue, "delayed", 3)
        await job.cancel()
        assert (await queue.counts())["cancelled"] == 3
        await queue.retry(job.id)
        await wait_for_count(queue, "delayed", 3)
        await queue.send_signal("leaf", "go", 7)
        assert await job.wait() == 7
    assert calls == ["leaf"]


async def test_a_retry_resumes_at_the_children_that_failed(queue, calls):
    broken = {1, 3}

    @queue.task(attempts=1)
    async def check(number):
        calls.append(number)
        assert number not in broken, "broken"
        return number

    @queue.workflow
    async def main():
        return await check.map(range(5))

    async with await start_tasks(queue):
        job = await main.enqueue()
        with pytest.raises(aw.JobFailed, match=r"of type 'check' failed. AssertionError: broken"):
            await job.wait()
        await wait_for_count(queue, "failed", 3)
        broken.clear()
        await queue.retry(job.id)
        assert await job.wait() == [0, 1, 2, 3, 4]
    assert sorted(calls) == [0, 1, 1, 2, 3, 3, 4]


async def test_progress_includes_that_of_children(queue):
    may_finish, reports = asyncio.Event(), asyncio.Queue()

    @queue.task
    async def work(is_slow):
        if is_slow:
            aw.progress(1, 4)
            await may_finish.wait()

    @queue.workflow
    async def main():
        aw.progress(1, 2, "working")
        await work.map([False, True])

    async with await start_tasks(queue):
        job = (await main.enqueue()).on_progress(reports.put_nowait)
        while await reports.get() != aw.Progress(2.25, 4, "working"):
            pass
        may_finish.set()
        await job.wait()
    assert (await queue.get(job.id)).progress == aw.Progress(3, 4, "working")


@in_memory
async def test_a_result_outlasts_the_removal_of_its_child(queue, square):
    @queue.workflow
    async def main():
        result = square.submit(3)
        await aw.wait_for_signal("go")
        return await result

    job = await main.enqueue()
    async with await start_tasks(queue):
        await wait_for_count(queue, "completed", 1)
    assert await queue.purge("completed") == 1
    await job.send_signal("go")
    async with await start_tasks(queue):
        assert await job.wait() == 9


@in_memory
async def test_failures_are_caught_alike_in_every_replay(queue, square, calls):
    def fail():
        calls.append(None)
        raise OSError("offline")

    @queue.workflow
    async def main():
        outcomes = await aw.Promise.all_settled(
            [
                aw.run_step.options(attempts=2, backoff=60)(fail),
                square.submit("x"),
                aw.wait_for_signal("a", 9),
            ]
        )
        await aw.sleep(timedelta(days=1))
        return [[type(each.error).__name__, len(getattr(each.error, "errors", []))] for each in outcomes]

    assert await run_to_end(queue, main) == [["JobFailed", 2], ["JobFailed", 1], ["TimeoutError", 0]]
    assert len(calls) == 2


@in_memory
async def test_a_retry_undoes_the_failure_and_forgets_its_handling(queue, record, calls):
    def charge():
        calls.append("charge")
        assert calls.count("charge") == 3

    @queue.workflow
    async def main():
        await aw.run_step(record, "reserve")
        try:
            await run_once(charge)
        except aw.JobFailed as error:
            await aw.run_step(lambda: record("alert"))
            raise aw.Fail("not paid") from error
        return await aw.run_step(lambda: record("ship"))

    async with await start_tasks(queue):
        job = await main.enqueue()
        for _ in range(2):
            with pytest.raises(aw.JobFailed, match="not paid"):
                await job.wait()
            await queue.retry(job.id)
        assert await job.wait() == "ship"
    assert calls == ["reserve", "charge", "alert", "charge", "alert", "charge", "ship"]


@in_memory
async def test_a_retry_after_a_timeout_waits_again(queue):
    @queue.workflow
    async def main():
        return await aw.wait_for_signal("go", timeout=60)

    with MemoryRunner(queue) as runner:
        job = await main.enqueue()
        await runner.run_until_idle()
        assert "'go' did not arrive within 60 s" in (await queue.get(job.id)).errors[0]
        await queue.retry(job.id)
        await runner.run_until_idle(skip=30)
        await job.send_signal("go", 1)
        await runner.run_until_idle()
        assert await job.wait() == 1


@in_memory
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ([(len, "a")], r"made the call 'len' .* history has the call 'record'"),
        ([(None, "b")], r"made the call 'record' .* history has the call 'record'"),
        ([(None, "a"), (None, "b")], r"made the call 'record' .* history has no such call"),
        ([], r"made the call 'go' .* history has the call 'record'"),
    ],
)
async def test_a_replay_that_differs_fails_before_it_runs_anything(queue, record, calls, changed, message):
    steps = [(None, "a")]

    @queue.workflow
    async def main():
        await asyncio.gather(
            *[aw.run_step(function or record, value) for function, value in steps], aw.Promise.resolve(0)
        )
        await aw.wait_for_signal("go")

    with MemoryRunner(queue) as runner:
        job = await main.enqueue()
        await runner.run_until_idle()
        steps = changed
        await job.send_signal("go")
        await runner.run_until_idle()
        with pytest.raises(aw.JobFailed, match=message):
            await job.wait()
        steps = [(None, "a")]
        await queue.retry(job.id)
        await runner.run_until_idle()
        await job.wait()
    assert calls == ["a"]


@in_memory
async def test_the_timeout_does_not_run_while_it_waits(queue):
    @queue.workflow(timeout=5, attempts=1)
    async def main():
        await aw.sleep(3600)
        return "woken"

    assert await run_to_end(queue, main) == "woken"


@in_memory
async def test_a_sleep_is_not_cut_short(queue):
    @queue.workflow
    async def main():
        start = await aw.run_step(time.monotonic)
        await aw.sleep(0.05)
        return await aw.run_step(time.monotonic) - start

    async with await start_tasks(queue):
        assert await main.submit() >= 0.05


@in_memory
async def test_asyncio_timers_and_task_groups_are_stored_too(queue, square):
    async def sleep_and_square(number):
        await asyncio.sleep(number * 3600)
        return await square.submit(number)

    @queue.workflow
    async def main():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(sleep_and_square(number)) for number in (2, 1)]
        try:
            async with asyncio.timeout(60):
                await aw.wait_for_signal("never")
        except TimeoutError:
            return [task.result() for task in tasks]

    assert await run_to_end(queue, main) == [4, 1]


@in_memory
async def test_a_wait_that_has_lost_a_race_takes_no_signal(queue):
    @queue.workflow
    async def main():
        reminder_count = 0
        while not await aw.Promise.race([aw.wait_for_signal("approval"), aw.sleep(timedelta(days=1))]):
            reminder_count += 1
        return reminder_count

    with MemoryRunner(queue) as runner:
        job = await main.enqueue()
        await runner.run_until_idle(skip=timedelta(days=2.5))
        await job.send_signal("approval", True)
        await runner.run_until_idle(skip=0)
        assert (await queue.get(job.id)).value == 2


@in_memory
async def test_an_enqueued_child_can_be_signalled_awaited_and_cancelled(queue):
    @queue.workflow
    async def child():
        return await aw.wait_for_signal("go")

    @queue.workflow
    async def main():
        first, second = await child.enqueue(), await child.enqueue()
        await first.send_signal("go", "signalled")
        await second.cancel()
        await aw.sleep(1)
        return [await first.wait(), await second.wait().catch(lambda error: type(error).__name__)]

    assert await run_to_end(queue, main) == ["signalled", "Cancelled"]


@in_memory
async def test_operations_that_are_never_awaited_still_run(queue, record, calls):
    task = queue.task(record)

    @queue.workflow
    async def main():
        aw.run_step(record, "step")
        aw.run_step(abs, 1).then(lambda _: aw.run_step(record, "chain"))
        task.enqueue("child")

    await run_to_end(queue, main)
    assert sorted(calls) == ["chain", "child", "step"]


@in_memory
async def test_a_step_changes_only_a_copy_of_its_arguments(queue):
    @queue.workflow
    async def main():
        items = [1, 2]
        popped = aw.run_step(list.pop, items)
        items.append(3)
        return [await popped, items]

    assert await run_to_end(queue, main) == [2, [1, 2, 3]]


@in_memory
async def test_a_finally_block_has_no_effect_when_the_workflow_leaves_memory(queue, record, calls):
    task = queue.task(record)

    @queue.workflow
    async def main():
        try:
            await aw.sleep(60)
            await aw.run_step(record, "body")
        finally:
            await task.submit("cleanup")

    await run_to_end(queue, main)
    assert calls == ["body", "cleanup"]


@in_memory
async def test_a_suspended_workflow_resumes_without_a_replay(queue, square, calls):
    @queue.workflow
    async def main():
        calls.append("start")
        return [await square.submit(number) for number in range(3)]

    async with await start_tasks(queue):
        assert await main.submit() == [0, 1, 4]
    assert calls == ["start"]


@in_memory
async def test_a_stopping_worker_leaves_the_next_step_to_another(queue, calls):
    async def stop_worker(index):
        calls.append(index)
        worker.stop()

    @queue.workflow
    async def main():
        for index in range(2):
            await aw.run_step(stop_worker, index)

    job = await main.enqueue()
    for expected_calls in [0], [0, 1]:
        worker = aw.Worker()
        worker.register(main)
        await worker.start()
        await worker.join()
        assert calls == expected_calls
    await job.wait()


async def test_a_worker_can_run_a_workflow_on_another_store_than_it_is_declared_on(record):
    declaring_queue, queue = aw.Queue("shop", "memory://declared"), aw.Queue("shop", "memory://actual")
    task = declaring_queue.task(record)

    @declaring_queue.workflow
    async def main():
        return await task.submit(7)

    async with aw.Worker() as worker:
        worker.register_tasks(declaring_queue)
        await worker.start("memory://actual")
        assert await (await queue.add("main")).wait() == 7


@in_memory
async def test_a_malformed_or_repeated_signal_is_ignored(queue):
    @queue.workflow
    async def main():
        return [await aw.wait_for_signal("go") for _ in range(2)]

    job = await main.enqueue()
    texts = [encode_signal(Signal(signal_id, "go", value)) for signal_id, value in ["a{", "b1", "b1", "c2"]]
    for text in "[]", *texts:
        await get_client(queue).submit(SendSignal("test", job.id, text))
    async with await start_tasks(queue):
        assert await job.wait() == [1, 2]


@in_memory
async def test_one_retry_resumes_failures_that_were_not_awaited_yet(queue):
    state = {"is_broken": True}

    @queue.task(attempts=1)
    async def check(number):
        assert not state["is_broken"]
        return number

    @queue.workflow
    async def main():
        promises = [check.options(delay=60 * (3 - number)).submit(number) for number in range(3)]
        return [await promise for promise in promises]

    with MemoryRunner(queue) as runner:
        job = await main.enqueue()
        await runner.run_until_idle()
        state["is_broken"] = False
        assert await queue.retry(job.id)
        await runner.run_until_idle()
        assert await job.wait() == [0, 1, 2]


@in_memory
@pytest.mark.parametrize("backoff", [0, 3600], ids=["the step fails", "the deadline passes"])
async def test_a_retry_restarts_an_asyncio_deadline(queue, calls, backoff):
    async def check():
        await asyncio.sleep(0.01)
        assert calls

    @queue.workflow
    async def main():
        await asyncio.wait_for(aw.run_step.options(backoff=backoff, attempts=2)(check), 60)

    with MemoryRunner(queue) as runner:
        job = await main.enqueue()
        await queue.add("unhandled", delay=7200)
        await runner.run_until_idle()
        calls.append("repaired")
        assert await queue.retry(job.id)
        await runner.run_until_idle()
        await job.wait()


@in_memory
async def test_signals_from_several_workflows_to_one_child_all_arrive(queue):
    @queue.workflow
    async def collect():
        return sorted([await aw.wait_for_signal("number") for _ in range(3)])

    @queue.workflow
    async def send(number):
        await (await collect.options(id="collector").enqueue()).send_signal("number", number)

    with MemoryRunner(queue) as runner:
        await queue.add_many("send", [{"number": number} for number in range(3)])
        await runner.run_until_idle()
        assert (await queue.get("collector")).value == [0, 1, 2]


@in_memory
async def test_a_workflow_that_swallows_its_cancellation_does_not_hang_its_worker(queue, caplog):
    @queue.workflow
    async def main():
        while True:
            with contextlib.suppress(BaseException):
                return await aw.wait_for_signal("go")

    with MemoryRunner(queue) as runner:
        await main.enqueue()
        await runner.run_until_idle()
    gc.collect()
    assert "ignores its cancellation" in caplog.text


def block_on_step():
    return aw.run_step(abs, 1).result()


MISUSES = {
    "The step '<lambda>' has called sleep": lambda queue: aw.run_step(lambda: aw.sleep(1)).catch(bool),
    "has called a task's submit": lambda queue: aw.run_step(queue.tasks["main"].submit),
    "cannot use a queue": lambda queue: queue.add("other"),
    "cannot use sockets, threads": lambda queue: asyncio.to_thread(abs, 1),
    "Pass it tasks": lambda queue: next(asyncio.as_completed([aw.sleep(1)])),
    "is the workflow's own": lambda queue: queue.tasks["main"].options(id="root").enqueue(),
    "cannot block": lambda queue: block_on_step(),
    "none of its operations can complete": lambda queue: asyncio.Event().wait(),
    "must be on their workflow's queue": lambda queue: aw.Queue("other", "memory://").task(abs).submit(1),
    "nested at most 100 deep": lambda queue: queue.tasks["main"].submit(),
}


@in_memory
@pytest.mark.parametrize("message", MISUSES)
async def test_a_misuse_fails_the_job_at_once_and_is_named(queue, message):
    @queue.workflow
    async def main():
        await MISUSES[message](queue)

    async with await start_tasks(queue):
        with pytest.raises(aw.JobFailed) as failure:
            await main.options(id="root").submit()
    assert len(failure.value.errors) == 1
    assert message in (await queue.jobs("failed"))[0].errors[0]


@in_memory
async def test_awaiting_a_promise_from_outside_fails(queue):
    never_finished = (await queue.add("unhandled")).wait()

    @queue.workflow
    async def main():
        await aw.Promise.race([never_finished, aw.sleep(60)])

    async with await start_tasks(queue):
        with pytest.raises(aw.JobFailed, match="not one of its operations"):
            await main.submit()


@in_memory
async def test_an_operation_outside_a_workflow_fails_its_job(queue):
    @queue.task
    async def not_a_workflow():
        await aw.sleep(1)

    with pytest.raises(aw.JobFailed, match="sleep works only in a workflow"):
        await run_to_end(queue, not_a_workflow)


@in_memory
@pytest.mark.parametrize(("limit", "value", "unit"), [("LENGTH", 20, "entries"), ("BYTES", 2000, "bytes")])
async def test_a_history_past_its_limit_fails_the_job(queue, monkeypatch, limit, value, unit):
    monkeypatch.setattr(f"anyworker.queue.history.MAX_HISTORY_{limit}", value)

    @queue.workflow
    async def main():
        while True:
            await aw.run_step(abs, 1)

    with pytest.raises(aw.JobFailed, match=f"limit of {value:,} {unit}"):
        await run_to_end(queue, main)
