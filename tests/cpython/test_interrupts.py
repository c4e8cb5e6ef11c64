"""Ctrl-C that the program catches, as a notebook or a REPL does."""

import pytest

import anyworker as aw


def test_after_interrupts_at_random_moments_every_promise_settles_and_the_pool_works(program):
    lines = (
        program(
            """
        import random

        random.seed(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        pool, outcomes = aw.Pool(2), set()
        for _ in range(100):
            jobs = []
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.005))
                for _ in range(20_000):  # Python drops an interrupt that lands in a finalizer.
                    jobs.append(pool.submit(abs, 1))
            except KeyboardInterrupt:
                pass
            signal.setitimer(signal.ITIMER_REAL, 0)
            outcomes |= {type(each.error).__name__ for each in aw.Promise.all_settled(jobs).result(20)}
            assert pool.submit(abs, -1).result(20) == 1
        pool.terminate().result(20)
        print(outcomes - {"Terminated"})
    """,
            flags=(),
        )
        .finish()[1]
        .splitlines()
    )
    assert lines == ["{'NoneType'}"]


@pytest.mark.parametrize("warm", [False, True])
def test_an_interrupt_at_any_step_of_a_submit_leaves_nothing_behind(program, warm):
    lines = program(
        f"""
        import itertools, psutil

        def interrupt(frame, event, callee):
            # Python handles signals as a function begins, and after a call into C other than a `with`'s own.
            if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("anyworker."):
                if getattr(callee, "__name__", "") != "__enter__" and next(steps) == step:
                    raise KeyboardInterrupt

        server = psutil.Process(aw.Pool(1).submit(os.getppid).result())
        for step in itertools.count():
            pool, steps = aw.Pool(1), itertools.count()
            if {warm}:
                pool.start().result()
            try:
                sys.setprofile(interrupt)
                pool.submit(abs, 1)
                break
            except KeyboardInterrupt:
                assert pool.submit(abs, -1).result(5) == 1
            finally:
                sys.setprofile(None)
                pool.close().result(5)
        print(step > 20, server.children())
    """,
        flags=(),
    ).output()
    assert lines == ["True []"]


def test_an_interrupt_at_any_step_of_reading_a_result_loses_nothing(program):
    lines = program(
        """
        import itertools

        def interrupt(frame, event, callee):
            if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("anyworker."):
                names.add(frame.f_code.co_name)
                if getattr(callee, "__name__", "") != "__enter__" and next(steps) == step:
                    raise KeyboardInterrupt

        names = set()
        with aw.Pool(1) as pool:
            for step in [*range(120)] * 2:
                for _ in range(20):  # The job is now known to be short.
                    pool.submit(abs, 1).result(10)
                job, steps = pool.submit(abs, -step), itertools.count()
                try:
                    sys.setprofile(interrupt)
                    job.result(10)
                except KeyboardInterrupt:
                    pass
                finally:
                    sys.setprofile(None)
                assert job.result(10) == step
        print("handle_result" in names)
    """,
        flags=(),
    ).output()
    assert lines == ["True"]


def test_a_signal_handler_can_submit_large_arguments_in_the_middle_of_a_submit(program):
    lines = program("""
        def submit_nested(frame, event, callee):
            if event == "c_return" and frame.f_globals["__name__"].endswith("process.memory"):
                jobs.append(pool.submit(len, bytes(2**21)))

        with aw.Pool(1) as pool:
            jobs = [pool.submit(len, bytes(2**21))]
            sys.setprofile(submit_nested)  # It runs at the points where a handler or a finalizer could.
            outer = pool.submit(len, bytes(2**21))
            sys.setprofile(None)
            print(len(jobs) > 5, {job.result(20) for job in [outer, *jobs]})
    """).output()
    assert lines == [f"True {{{2**21}}}"]


@pytest.fixture
def interrupt_next_decoding(monkeypatch):
    def raise_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    return lambda: monkeypatch.setattr("anyworker.serialization.results.load_block", raise_once)


def test_an_interrupt_while_decoding_loses_no_value_of_a_generator(interrupt_next_decoding):
    with aw.Pool(1) as pool:
        stream = pool.submit_generator(range, 3)
        interrupt_next_decoding()
        with pytest.raises(KeyboardInterrupt):
            next(stream)
        assert list(stream) == [0, 1, 2]


def test_an_interrupt_while_decoding_ends_a_stream_with_an_error(interrupt_next_decoding):
    with aw.Pool(1) as pool:
        stream = pool.stream(abs, range(3))
        interrupt_next_decoding()
        with pytest.raises(KeyboardInterrupt):
            next(stream)
        with pytest.raises(aw.Terminated, match="KeyboardInterrupt"):
            next(stream)
