import os
import signal

import pytest
from processes import has_ended, wait_for_end, wait_until


def test_work_maps_and_callbacks_finish_at_a_normal_exit(program):
    lines = program("""
        import atexit

        def slow(value):
            time.sleep(0.05)
            return value

        def say(value):
            sys.stdout.write(f"{value}\\n")

        async def later(value):
            return value

        pool = aw.Pool(2)
        pool.submit(slow, "chain").then(slow).then(lambda value: pool.submit(slow, value)).then(say)
        pool.submit(slow, "async").then(later).then(say)
        pool.map(abs, range(100_000)).then(len).then(say)
        aw.Pool(1).submit(slow, "dropped").then(say)
        threading.Timer(0.5, lambda: pool.submit(slow, "thread").then(say)).start()
        atexit.register(lambda: pool.submit(slow, "exit handler").then(say))
        pool.pause()
        pool.submit(say, "held")
    """).output()
    assert sorted(lines) == ["100000", "async", "chain", "dropped", "exit handler", "held", "thread"]


def test_a_callback_outlives_the_loop_that_registered_it(program):
    lines = program("""
        import asyncio

        async def main():
            aw.Pool(1).submit(abs, -1).then(print)

        asyncio.run(main(), debug=False)  # Debug mode would report the first pool's imports as slow.
    """).output()
    assert lines == ["1"]


def test_failures_that_nobody_looked_at_are_logged_once_by_the_end(program):
    code, _, errors = program("""
        def fail(word):
            raise ValueError(word * 2)

        pool = aw.Pool(1)
        kept = pool.submit(fail, "kept")
        pool.submit(fail, "dropped")
        pool.submit(fail, "caught").catch(str)
        pool.submit(time.sleep, 60).cancel()
    """).finish()
    assert code == 0
    assert errors.count("Unhandled promise rejection") == errors.count("in fail\n") == 2
    assert errors.count("keptkept") == errors.count("droppeddropped") == 1


@pytest.mark.parametrize(
    "statement", ["sys.last_value = error", "sys.last_value, sys.last_traceback = error, error.__traceback__"]
)
def test_an_exception_that_a_library_has_recorded_is_not_taken_for_a_crash(program, statement):
    lines = program(f"""
        try:
            raise KeyError
        except KeyError as error:
            {statement}
        aw.Pool(1).submit(lambda: (time.sleep(0.2), print("finished")))
    """).output()
    assert lines == ["finished"]


@pytest.mark.parametrize(
    "statement",
    [
        "atexit.register(compute)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), compute())).start()",
    ],
)
def test_a_pool_can_be_first_used_after_the_main_thread_has_ended(program, statement):
    lines = program(f"""
        import atexit

        def compute():
            with aw.Pool(1) as pool:
                print(pool.submit(abs, -7).result(20))

        {statement}
    """).output()
    assert lines == ["7"]


@pytest.mark.parametrize(
    "block",
    ["try:\n    raise KeyError\nfinally:\n    os.getpid()", "with open(__file__):\n    raise KeyError"],
)
def test_an_uncaught_exception_is_recognized_after_cleanup_code(program, block):
    code, _, errors = program(f"aw.Pool(1).submit(time.sleep, 600)\n{block}").finish(20)
    assert (code, errors.splitlines()[-1]) == (1, "KeyError")


def test_an_uncaught_exception_does_not_wait_for_the_work(program):
    code, _, errors = program("""
        aw.Pool(1).submit(time.sleep, 600)
        raise KeyError
    """).finish()
    assert (code, errors.count("Traceback"), errors.splitlines()[-1]) == (1, 1, "KeyError")


@pytest.mark.parametrize(
    "wait",
    [
        "jobs[-1].result()",
        "with pool: pass",
        "asyncio.run(asyncio.wait_for(jobs[-1], 600))",
        "pool.map(time.sleep, [60] * 1000).result()",
        "'at exit'",
    ],
)
def test_ctrl_c_ends_a_program_with_a_thousand_slow_jobs(program, wait):
    running = program(f"""
        import asyncio
        pool = aw.Pool(2)
        pool.start().result()
        jobs = [pool.submit(time.sleep, 60) for _ in range(1000)]
        ready = threading.Timer(0.1, print, ["ready"])
        ready.start()
        {wait}
    """)
    assert running.line() == "ready"
    descendants = running.descendants()
    os.killpg(running.process.pid, signal.SIGINT)  # As a terminal does.
    _, _, errors = running.finish(seconds=2)
    assert errors.count("\nKeyboardInterrupt") == 1, errors
    assert errors.count("Traceback") == 1 + ("asyncio" in wait)  # asyncio adds its CancelledError.
    assert len(descendants) == 3
    assert all(map(has_ended, descendants))


def test_workers_busy_in_c_code_end_with_a_killed_caller(program, tmp_path):
    def ours():
        return {name for name in os.listdir("/dev/shm") if "anyworker" in name or name.startswith("psm_")}

    earlier = ours()
    running = program("""
        def spin(name, data):
            open(name, "w").close()
            sum(range(10**15))

        pool = aw.Pool(2)
        for name in "ab":
            pool.submit(spin, name, bytes(2**23))
        time.sleep(60)
    """)
    wait_until(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
    descendants = running.descendants()
    running.process.kill()
    wait_for_end(descendants, seconds=2)
    assert ours() <= earlier


def test_a_signal_handler_can_terminate_a_pool_in_the_middle_of_a_submit(program):
    lines = program("""
        import random

        random.seed(1)
        signal.signal(signal.SIGALRM, lambda *_: pool.terminate())
        outcomes = set()
        for _ in range(20):
            pool, jobs = aw.Pool(2), []
            pool.start().result()
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.01))
            while "closed" not in repr(pool):
                jobs.append(pool.submit(abs, 1))
            outcomes |= {type(each.error).__name__ for each in aw.Promise.all_settled(jobs).result(20)}
            pool.close().result(20)
        print(*outcomes - {"NoneType", "Closed"})
    """).output()
    assert lines == ["Terminated"]


def test_an_unread_generator_does_not_delay_the_exit_or_the_jobs_behind_it(program):
    lines = program("""
        import itertools

        pool = aw.Pool(1)
        stream = pool.submit_generator(itertools.count)
        print(next(stream))
        pool.submit(abs, -1).then(print)
    """).output()
    assert lines == ["0", "1"]


def test_a_thread_can_read_a_generator_after_the_main_thread_has_ended(program):
    lines = program("""
        stream = aw.Pool(1).submit_generator(range, 5000)
        threading.Timer(0.3, lambda: print(len(list(stream)))).start()
    """).output()
    assert lines == ["5000"]
