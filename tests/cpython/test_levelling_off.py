"""Each program measures itself after a warm-up and again at its end, and prints the differences."""

MEASURE = """
        import gc, psutil

        def measure(*pids):
            gc.collect()
            each = [psutil.Process(pid) for pid in (os.getpid(), *pids)]
            return sum(one.memory_info().rss for one in each) / 2**20, sum(one.num_fds() for one in each)

        def report(before, *pids):
            print(*(now - then for now, then in zip(measure(*pids), before)))
"""


def growth(program, code):
    (line,) = program(MEASURE + code, flags=()).output()
    return map(float, line.split())


def test_half_a_million_calls_leave_nothing_behind(program):
    megabytes, descriptors = growth(
        program,
        """
        with aw.Pool(1) as pool:
            for round in range(250):
                if round == 25:
                    before = measure(worker := pool.submit(os.getpid).result())
                assert sum(job.result() for job in [pool.submit(abs, -1) for _ in range(2000)]) == 2000
            report(before, worker)
    """,
    )
    assert megabytes < 8  # 20 bytes a call would show.
    assert descriptors == 0


def test_a_hundred_pools_leave_nothing_behind(program):
    megabytes, descriptors = growth(
        program,
        """
        for round in range(110):
            if round == 10:
                before = measure(server)
            with aw.Pool(2, initializer=len, initargs=[bytes(2**19)]) as pool:
                pool.start().result()
                server = pool.submit(os.getppid).result()
                if round % 2:
                    pool.submit(time.sleep, 60)
                    pool.terminate()
        assert not psutil.Process(server).children()
        assert threading.active_count() < 10
        report(before, server)
    """,
    )
    assert megabytes < 8
    assert descriptors <= 0


def test_memory_stays_flat_over_a_long_stream(program):
    megabytes, descriptors = growth(
        program,
        """
        with aw.Pool(2) as pool:
            pool.start().result()
            for number in pool.stream(abs, iter(range(5_000_000))):
                if number == 1_000_000:
                    before = measure()
                elif number == 4_900_000:
                    report(before)
    """,
    )
    assert megabytes < 25  # A pointer for each item would show.
    assert descriptors < 20  # Chunks that are under way may be in shared memory.


def test_a_dropped_pool_finishes_its_jobs_and_ends_its_workers(program):
    lines = program("""
        import gc, psutil

        gc.disable()
        jobs = [aw.Pool(1).submit(lambda: time.sleep(0.05) or os.getpid()) for _ in range(3)]
        for job in jobs:
            while psutil.pid_exists(job.result()):
                time.sleep(0.01)
        print(len({job.result() for job in jobs}))
    """).output()
    assert lines == ["3"]
