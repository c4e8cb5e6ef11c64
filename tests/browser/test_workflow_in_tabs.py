"""A workflow that fans out, sleeps and waits for a signal, while the tab that runs it goes away."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from caller import Caller

import anyworker as aw
from tools.manager_server import TOKEN, ManagerServer

CHILD_COUNT = 1000
EXPECTED_RESULT = (sum(number**2 for number in range(CHILD_COUNT)), "approved")
# Both runtimes run this. `runs` lists what has run in this process.
PROGRAM = """
import asyncio

queue, runs, is_stalled = aw.Queue("squares", store, lease=1), [], asyncio.Event()

def list_numbers(count: int) -> list[int]:
    runs.append("list_numbers")
    return list(range(count))

@queue.task
async def square(number: int) -> int:
    if number == stalled_number:
        is_stalled.set()
        await asyncio.Event().wait()
    runs.append(number)
    return number**2

@queue.workflow
async def sum_squares(count: int) -> tuple[int, str]:
    squares = await square.map(await aw.run_step(list_numbers, count))
    await aw.sleep(0.2)
    await aw.run_step(announce_wait)
    return sum(squares), await aw.wait_for_signal("approval")

async def announce_wait() -> None:
    runs.append("announce_wait")
    is_stalled.set()

worker = aw.Worker(concurrency=1)
worker.register_tasks(queue)
"""
ENQUEUE = f"_ = await sum_squares.options(id='sum').enqueue({CHILD_COUNT})"
RUN_UNTIL_STALLED = "await worker.start(); await is_stalled.wait()"


def load_tab(page, origin, store, stalled_number=None):
    """The child for `stalled_number` never returns in this tab."""
    tab = Caller(page, origin, install="pyodide_js.loadPackage(['anyworker', 'pydantic'])")
    tab.run(f"os.environ['ANYWORKER_TOKEN'], store, stalled_number = {(TOKEN, store, stalled_number)}")
    tab.run(PROGRAM)
    return tab


def test_a_workflow_survives_reloads_and_repeats_no_finished_work(page, serve, served):
    origin, store = serve(served), "indexeddb://squares"
    tab = load_tab(page, origin, store, stalled_number=400)
    tab.run(ENQUEUE)
    runs = tab.run(f"{RUN_UNTIL_STALLED}; runs")

    tab = load_tab(page, origin, store)
    runs += tab.run(f"""
        {RUN_UNTIL_STALLED}
        while (await queue.get("sum")).state != "delayed":
            await asyncio.sleep(0.01)
        runs
    """)

    tab = load_tab(page, origin, store)
    result, last_runs = tab.run("""
        await worker.start()
        await queue.send_signal("sum", "approval", "approved")
        await (await queue.get("sum")).wait(), runs
    """)

    assert (result, last_runs) == (EXPECTED_RESULT, [])
    assert sorted(runs, key=str) == sorted(["list_numbers", *range(CHILD_COUNT), "announce_wait"], key=str)


def test_a_cpython_worker_finishes_a_workflow_that_a_tab_began(page, serve, served, tmp_path, monkeypatch):
    async def finish_workflow(store):
        program = {"aw": aw, "store": store, "stalled_number": None, "__name__": __name__}
        exec(PROGRAM, program)
        async with program["queue"] as queue:
            await program["worker"].start()
            await queue.send_signal("sum", "approval", "approved")
            result = await (await queue.get("sum")).wait()
            await program["worker"].stop()
        return result, program["runs"]

    origin = serve(served)
    monkeypatch.setenv("ANYWORKER_TOKEN", TOKEN)
    with ManagerServer(tmp_path, origins=[origin]) as manager:
        tab = load_tab(page, origin, manager.url, stalled_number=100)
        tab.run(ENQUEUE)
        tab_runs = tab.run(f"{RUN_UNTIL_STALLED}; runs")
        page.close()
        with ThreadPoolExecutor(1) as executor:  # Playwright's event loop is running on this thread.
            result, runs = executor.submit(
                asyncio.run, asyncio.wait_for(finish_workflow(manager.url), 90)
            ).result()

    assert result == EXPECTED_RESULT
    assert tab_runs == ["list_numbers", *range(100)]
    assert sorted(runs, key=str) == sorted([*range(100, CHILD_COUNT), "announce_wait"], key=str)
