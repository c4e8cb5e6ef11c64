"""Typed tasks: declaring them, converting their values, and `map`."""

import asyncio
import dataclasses
import enum
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any
from uuid import UUID

import pydantic
import pytest

import anyworker as aw
from anyworker.testing import MemoryRunner
from queue_support import run_job, start_tasks, wait_for_count

in_memory = pytest.mark.parametrize("store", ["memory"], indirect=True)


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Point:
    x: Decimal
    tags: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Point3D(Point):
    z: int = 0


class Invoice(pydantic.BaseModel):
    number: UUID = pydantic.Field(alias="invoiceNumber")
    scan: bytes
    points: list[Point]


TYPED_VALUES = [
    (datetime, datetime(2027, 1, 2, 3, 4, 5, 6, UTC)),
    (datetime, datetime(2027, 1, 2)),
    (date, date(2027, 1, 2)),
    (time, time(3, 4)),
    (timedelta, timedelta(days=-1, microseconds=1)),
    (Decimal, Decimal("0.10")),
    (UUID | None, UUID(int=7)),
    (Color, Color.RED),
    (Path, Path("a b/é")),
    (bytes, b"\xff\x00"),
    (set[Point], {Point(Decimal(1)), Point(Decimal(2), ("a",))}),
    (frozenset[int], frozenset({1, 2})),
    (tuple[int, date], (1, date(2027, 1, 2))),
    (dict[int, list[Decimal]], {1: [Decimal("1.5")]}),
    (dict[UUID, Color], {UUID(int=1): Color.RED}),
    (dict[str, Any], {"$bytes": b"\xff", "list": [None]}),
    (Iterable[Path], [Path("a")]),
    (Invoice, Invoice(invoiceNumber=UUID(int=1), scan=b"\xfe", points=[Point(Decimal(1))])),
]


def declare_echo(queue, annotation, name="echo"):
    async def echo(value: annotation) -> annotation:
        return value

    return queue.task(echo, name=name)


async def test_annotated_values_come_back_equal_and_of_their_type(queue):
    tasks = [declare_echo(queue, each, f"echo{index}") for index, (each, _) in enumerate(TYPED_VALUES)]
    values = [value for _, value in TYPED_VALUES]
    async with await start_tasks(queue):
        results = await aw.Promise.all(
            [task.submit(value) for task, value in zip(tasks, values, strict=True)]
        )
    assert results == values
    assert list(map(type, results)) == list(map(type, values))


@in_memory
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (dict[str, Any], {"total": Decimal(1)}),
        (str | UUID, UUID(int=1)),
        (Point, Point3D(Decimal(1))),
        (Any, {1}),
    ],
)
async def test_a_value_that_would_come_back_changed_is_refused(queue, annotation, value):
    with pytest.raises(aw.SerializationError, match="value"):
        await declare_echo(queue, annotation).enqueue(value)


@in_memory
async def test_a_wrong_argument_fails_at_enqueue_and_names_the_parameter(queue):
    @queue.task
    def bill(customer: UUID, amounts: list[int]): ...

    with pytest.raises(TypeError, match=r"amounts\[1\] does not fit.*integer, not '2'"):
        bill.enqueue(UUID(int=1), [1, "2"])
    with pytest.raises(TypeError, match=r"bill\(\).*'amounts'"):
        bill.enqueue(UUID(int=1))
    with pytest.raises(TypeError, match="In item 1: customer"):
        bill.map([UUID(int=1), "x"], [[], []])
    assert (await queue.counts())["waiting"] == 0


@in_memory
async def test_data_is_an_object_by_parameter_name_in_both_directions(queue):
    @queue.task(name="total")
    def add(first: Decimal, second: Decimal = Decimal(1), /, *rest: Decimal, **named: int) -> Decimal:
        return first + second + sum(rest) + sum(named.values())

    job = await add.enqueue(Decimal("1.5"), Decimal(2), Decimal(3), bonus=4)
    assert (job.type, job.data) == (
        "total",
        {"first": "1.5", "second": "2", "rest": ["3"], "named": {"bonus": 4}},
    )
    async with await start_tasks(queue):
        assert await job.wait() == Decimal("10.5")
        assert (await run_job(queue, "total", {"first": "0.5", "rest": [2]})).value == Decimal("3.5")


@in_memory
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"day": "soon"}, "day does not fit"),
        ({"date": 1}, "day is missing, and 'date' is not a"),
        ([1], "object"),
    ],
)
async def test_stored_data_that_does_not_fit_fails_its_job_at_once(queue, data, message):
    @queue.task
    def report(day: date): ...

    async with await start_tasks(queue):
        job = await run_job(queue, "report", data)
    assert (job.state, job.attempts) == ("failed", 1)
    assert message in job.errors[0]


@in_memory
async def test_a_result_that_does_not_fit_fails_its_job_at_once(queue):
    @queue.task
    def count() -> int:
        return "many"

    async with await start_tasks(queue):
        with pytest.raises(aw.JobFailed, match="the result does not fit") as failure:
            await count.submit()
    assert len(failure.value.errors) == 1


@in_memory
async def test_an_unsupported_annotation_is_named(queue):
    with pytest.raises(TypeError, match="annotation of value in echo"):
        declare_echo(queue, asyncio.Lock).enqueue(asyncio.Lock())
    with pytest.raises(TypeError, match="annotation of value in echo"):
        await start_tasks(queue)


@in_memory
async def test_calling_a_task_calls_its_function(queue):
    assert queue.task(divmod)(7, 2) == (3, 1)
    assert (await queue.counts())["waiting"] == 0


@in_memory
async def test_wrong_declarations_fail_at_once(queue):
    declare_echo(queue, int)
    with pytest.raises(ValueError, match="task named 'echo' already"):
        declare_echo(queue, str)
    with pytest.raises(TypeError, match="'retries' is not among the options attempts"):
        queue.task(retries=3)(abs)
    with pytest.raises(ValueError, match="attempts must be at least 1"):
        queue.task(attempts=0)(abs)
    with pytest.raises(TypeError, match="async def"):
        queue.workflow(abs)


@in_memory
async def test_options_apply_to_the_job(queue):
    echo = declare_echo(queue, int)
    await echo.options(id="a", priority=2).options(delay=60, concurrency_key="k", headers={"h": 1}).enqueue(1)
    job = await queue.get("a")
    assert (job.state, job.priority, job.concurrency_key, job.headers) == ("delayed", 2, "k", {"h": 1})


@in_memory
async def test_giving_up_on_submit_and_map_leaves_the_jobs(queue):
    echo = declare_echo(queue, int)
    promises = [echo.submit(1), echo.map([2, 3])]
    await wait_for_count(queue, "waiting", 3)
    assert [promise.cancel() for promise in promises] == [True, True]
    async with await start_tasks(queue):
        await wait_for_count(queue, "completed", 3)


async def test_a_repeated_map_runs_only_what_has_not_completed(queue):
    calls = []

    @queue.task(attempts=1)
    async def invert(number: int) -> Decimal:
        calls.append(number)
        if calls == [1, 2]:
            raise OSError("first time")
        return 1 / Decimal(number)

    mapper = invert.options(id="run/1")
    async with await start_tasks(queue, 1):
        one, failure, quarter = await mapper.map([1, 2, 4], errors="return")
        assert (one, type(failure), quarter) == (1, aw.JobFailed, Decimal("0.25"))
        await queue.remove("run/1.0")
        assert await mapper.map([1, 2, 4]) == [1, Decimal("0.5"), Decimal("0.25")]
        for items in [1, 2, 5], [1, 2], [1, 2, 4, 8]:
            with pytest.raises(ValueError, match="'run/1' has been used for a map over other items"):
                await mapper.map(items)
    assert calls == [1, 2, 4, 1, 2]
    assert await queue.get("run/1.3") is None


@in_memory
async def test_a_map_tells_items_of_any_stored_type_apart(queue):
    mapper = declare_echo(queue, IPv4Address).options(id="scan")
    async with await start_tasks(queue):
        await mapper.map([IPv4Address(1)])
        with pytest.raises(ValueError, match="other items"):
            await mapper.map([IPv4Address(2)])


@in_memory
async def test_unset_fields_stay_unset_unless_their_default_could_change(queue):
    class Patch(pydantic.BaseModel):
        name: str | None = None
        tags: list[str] = []

    class Stamped(Patch):
        day: date = pydantic.Field(default_factory=date.today)

    echo, changed = declare_echo(queue, Patch), Patch()
    changed.tags.append("a")
    assert (await echo.enqueue(Patch(name="a"))).data == {"value": {"name": "a"}}
    assert (await echo.enqueue(changed)).data["value"]["tags"] == ["a"]
    assert "day" in (await declare_echo(queue, Stamped, "stamped").enqueue(Stamped())).data["value"]


@in_memory
async def test_a_time_in_a_repeated_hour_keeps_its_offset(queue):
    class Zone(tzinfo):
        def utcoffset(self, moment):
            return timedelta(hours=2 - moment.fold)

    job = await declare_echo(queue, datetime).enqueue(datetime(2027, 10, 31, 2, 30, tzinfo=Zone(), fold=1))
    assert job.data == {"value": "2027-10-31T02:30:00+01:00"}


@in_memory
async def test_a_map_larger_than_its_batches_keeps_the_order_and_reports_progress(queue):
    echo, reports = declare_echo(queue, int), []
    async with await start_tasks(queue, 64):
        assert await echo.map(range(2100)).on_progress(reports.append) == list(range(2100))
        assert await echo.map([]) == []
    assert reports[-1] == aw.Progress(2100, 2100)


@in_memory
async def test_a_task_runs_in_a_pool_and_can_call_another_task(queue, cell):
    cell("").queue = queue
    main = cell("""
        from decimal import Decimal

        @queue.task
        def halve(amount: Decimal) -> Decimal:
            return amount / 2

        @queue.task
        def quarter(amount: Decimal) -> Decimal:
            return halve(halve(amount))
    """)
    async with aw.Pool(1) as pool, aw.Worker() as worker:
        worker.register(main.quarter, pool=pool)
        await worker.start()
        assert await main.quarter.submit(Decimal(1)) == Decimal("0.25")
        assert pool.stats().completed == 1


async def test_the_memory_runner_skips_backoff_and_restores_the_store():
    queue, calls = aw.Queue("test", "memory://original"), []

    @queue.task(backoff=timedelta(hours=1))
    def succeed_third_time() -> int:
        calls.append(None)
        return 1 // (len(calls) // 3)

    with MemoryRunner(queue) as runner:
        job = await succeed_third_time.enqueue()
        for expected_count in 1, 2:
            await runner.run_until_idle(skip=timedelta(minutes=40))
            assert len(calls) == expected_count
        await runner.run_until_idle()
        assert await job.wait() == 1
    assert await queue.get(job.id) is None
