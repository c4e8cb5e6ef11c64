"""The smoke set, where tests/browser does not reach."""

import time

import psutil
import pytest

from tests.browser.suite_page import SECONDS_PER_PAGE, files_in, run_files


@pytest.mark.timeout(SECONDS_PER_PAGE + 60)
@pytest.mark.parametrize(
    "engine", ["chromium", "firefox", "webkit", "node", "pyodide029"], indirect=True, scope="module"
)
def test_smoke_set(engine):
    arguments = ["-k", "not indexeddb"] if engine.name == "node" else []
    run_files(engine.open_page(), files_in("smoke"), arguments=arguments)


CANCEL_AN_ENDLESS_JOB = """
import asyncio
import anyworker as aw

def endless():
    aw.progress(0)
    while True:
        pass

pool, running = aw.Pool(1), asyncio.Event()
job = pool.submit(endless).on_progress(lambda _: running.set())
await running.wait()
await asyncio.sleep(0.5)
job.cancel()
await pool.close()
"cancelled"
"""


@pytest.mark.timeout(180)
@pytest.mark.parametrize("engine", ["webkit"], indirect=True, scope="module")
def test_a_cancelled_loop_gives_its_core_back(engine):
    def seconds_of_cpu():
        return sum(process.cpu_times().user for process in psutil.Process().children(recursive=True))

    def is_idle():
        before = seconds_of_cpu()
        time.sleep(2)
        return abs(seconds_of_cpu() - before) < 0.1

    runner = engine.open_page()
    try:
        runner.load_package(["anyworker"])
        assert runner.run_python(CANCEL_AN_ENDLESS_JOB) == "cancelled"
        assert any(is_idle() for _ in range(20))
    finally:
        runner.quit()
