"""What Windows does by other means than POSIX. `./build.sh test windows` runs these."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import anyworker as aw


def start_subprocess():
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("in_event_loop", [False, True])
def test_ctrl_c_interrupts_result(timeout, in_event_loop):
    async def wait_in_event_loop():
        job.result(timeout)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    loop = asyncio.new_event_loop()
    with aw.Pool(1) as pool:
        job = pool.submit(time.sleep, 20)
        # Windows delivers Ctrl-C in the same way: it calls the C handler on another thread.
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(wait_in_event_loop()) if in_event_loop else job.result(timeout)
        assert not job.done()
        job.cancel()
    loop.close()
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("cause", ["timeout", "worker_exit", "server_death"])
def test_a_subprocess_of_a_job_ends_with_its_worker(cause):
    with aw.Pool(1) as pool:
        child = psutil.Process(pool.submit(start_subprocess).result())
        if cause == "timeout":
            pool.options(timeout=0.05).submit(time.sleep, 60).catch(str).result()
        elif cause == "worker_exit":
            pool.submit(os._exit, 3).catch(str).result()
        else:
            child.parent().parent().kill()
        child.wait(10)


def test_a_subprocess_of_a_job_survives_a_normal_close():
    with aw.Pool(1) as pool:
        child = psutil.Process(pool.submit(start_subprocess).result())
    with pytest.raises(psutil.TimeoutExpired):
        child.wait(0.5)
    child.kill()


def test_workers_end_when_the_caller_is_killed():
    code = "import anyworker, os; p = anyworker.Pool(1); print(p.submit(os.getpid).result(), flush=True);"
    code += "p.submit(sum, range(10**12)).result()"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        caller.kill()
    worker.wait(10)


def test_a_crash_is_reported_with_its_status_code():
    access_violation = 0xC0000005 - 2**32
    with aw.Pool(1) as pool, pytest.raises(aw.WorkerLost, match="crashed with status 0xC0000005"):
        pool.submit(os._exit, access_violation).result()
