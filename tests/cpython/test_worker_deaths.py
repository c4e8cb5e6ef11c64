import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from processes import stop, wait_for_end, wait_until

import anyworker as aw


def die_while_sending(shared_memory):
    """Halfway through the result: in shared memory, or else in the socket."""
    from anyworker.backends.process import memory, sockets

    def write_half(sock, segment, write=sockets.write_segment):
        data, descriptor = segment
        if descriptor or len(data) > 2**20:
            write(sock, (data[: len(data) // 2], descriptor))
            os._exit(9)
        return write(sock, segment)

    sockets.write_segment = write_half
    if not shared_memory:
        memory.MAX_OPEN_BLOCKS = 0
    return bytes(2**23)


def die_while_filling_shared_memory():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    return bytes(2**23)


def die_and_leave_a_child():
    if not os.fork():
        time.sleep(60)
    os._exit(4)


@pytest.mark.parametrize(
    ("die", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "SIGTERM"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (os.abort, "SIGABRT"),
        (lambda: os._exit(0), "code 0"),
        (lambda: die_while_sending(shared_memory=True), "code 9"),
        (lambda: die_while_sending(shared_memory=False), "code 9"),
        (die_while_filling_shared_memory, "SIGXFSZ"),
        (die_and_leave_a_child, "code 4"),
    ],
)
def test_a_death_fails_only_its_own_job_and_the_others_run_once(tmp_path, die, cause):
    def work(number):
        with open(tmp_path / "runs", "a") as runs:
            runs.write(f"{number}\n")
        return die() if number == 7 else number

    with aw.Pool(2, initializer=resource.setrlimit, initargs=(resource.RLIMIT_CORE, (0, 0))) as pool:
        pool.map(abs, range(2)).result()
        jobs = [pool.submit(work, number) for number in range(100)]
        with pytest.raises(aw.WorkerLost, match=f"{cause}.* ran .*work"):
            jobs.pop(7).result()
        assert [job.result() for job in jobs] == [*range(7), *range(8, 100)]
        wait_until(lambda: [worker.state for worker in pool.stats().workers] == ["idle"] * 2)
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(100))


@pytest.mark.parametrize("size", [1, 2**22])
def test_an_idle_worker_killed_just_before_a_submit_fails_no_job(size):
    with aw.Pool(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        server = worker.parent()
        stop(server)  # So that the caller cannot have been notified yet.
        try:
            worker.kill()
            wait_for_end([worker])
            job = pool.submit(len, bytes(size))
        finally:
            server.resume()
        assert job.result() == size


def test_a_worker_killed_before_it_reads_its_job_fails_no_job():
    with aw.Pool(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        stop(worker)
        job = pool.submit(os.getpid)
        worker.kill()
        assert job.result() != worker.pid


def test_a_killed_fork_server_takes_its_workers_along_and_is_replaced(tmp_path):
    with aw.Pool(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        running = pool.submit(lambda: ((tmp_path / "began").touch(), time.sleep(60)))
        waiting = pool.submit(abs, -1)
        wait_until((tmp_path / "began").exists)
        worker.parent().kill()
        with pytest.raises(aw.WorkerLost, match="lost its parent"):
            running.result()
        assert waiting.result() == 1
        wait_for_end([worker])


def test_a_job_that_is_stopped_ends_with_all_that_it_started():
    def nest():
        import multiprocessing

        with aw.Pool(1) as inner, multiprocessing.Pool(1) as standard:
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
            aw.progress(inner.submit(abs, -1).result() + standard.apply(abs, [-2]))
            inner.submit(time.sleep, 60).result()

    with aw.Pool(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        reports = []
        job = pool.submit(nest).on_progress(reports.append)
        assert wait_until(lambda: reports, 40)[0].done == 3
        tree = worker.children(recursive=True)
        assert len(tree) >= 4
        job.cancel()
        wait_for_end([worker, *tree])


def test_a_timeout_ends_the_jobs_subprocess_too():
    with aw.Pool(1) as pool:
        child = psutil.Process(pool.submit(os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "60").result())
        with pytest.raises(aw.JobTimeout):
            pool.options(timeout=0.05).submit(os.waitpid, child.pid, 0).result()
        wait_for_end([child])


def test_closing_lets_a_worker_run_its_exit_handlers_and_end_its_own_pool(tmp_path):
    def prepare():
        import atexit

        atexit.register((tmp_path / "ended").touch)
        threading.inner = aw.Pool(1)
        return threading.inner.submit(os.getpid).result()

    with aw.Pool(1) as pool:
        inner_worker = psutil.Process(pool.submit(prepare).result())
    assert (tmp_path / "ended").exists()
    wait_for_end([inner_worker])
