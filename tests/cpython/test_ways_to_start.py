import os
import sys

import pytest

from anyworker.backends.process import cpus

UNGUARDED = """
    from dataclasses import dataclass

    @dataclass
    class Point:
        x: int

    OFFSET = 10
    def move(x):
        return Point(x + OFFSET)

    with open("runs", "a") as runs:
        runs.write("once")
    with aw.Pool(2) as pool:
        print(pool.map(move, range(2)).result() == [Point(10), Point(11)])
"""
# Every interpreter of the test loads this at its start, the fork server too.
LIKE_MACOS = """
import os
from anyworker.backends.process import forkserver, memory
forkserver.START_METHOD = "spawn"
memory.MAX_OPEN_BLOCKS = 0
del os.sched_getaffinity
"""


@pytest.mark.parametrize("as_command", [False, True])
def test_a_program_with_no_main_guard_runs_only_once(program, tmp_path, as_command):
    assert program(UNGUARDED, as_command=as_command).output() == ["True"]
    assert (tmp_path / "runs").read_text() == "once"


def test_workers_can_be_spawned_and_do_without_shared_memory(program, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(LIKE_MACOS)
    more = """
    with aw.Pool(1) as pool:
        print(pool.submit(lambda: "--multiprocessing-fork" in sys.orig_argv).result())
        print(pool.submit(bytes.upper, b"a" * 2**22).result() == b"A" * 2**22)
        for job in pool.submit(os._exit, 3), pool.options(timeout=0.05).submit(time.sleep, 60):
            print(job.catch(lambda error: type(error).__name__).result())
        pool.submit(__import__("asyncio").sleep, 0).result()
    """
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    assert program(UNGUARDED + more, PYTHONPATH=path).output() == [*["True"] * 3, "WorkerLost", "JobTimeout"]
    assert (tmp_path / "runs").read_text() == "once"


@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_workers_are_spawned_after_the_first_working_directory_is_deleted(
    program, tmp_path, is_deleted_first
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(LIKE_MACOS)
    lines = program(
        f"""
        os.mkdir("first")
        os.chdir("first")
        if {is_deleted_first}:
            os.rmdir("../first")
        with aw.Pool(1) as pool:
            pool.start().result()
        os.chdir({str(tmp_path)!r})
        if not {is_deleted_first}:
            os.rmdir("first")
        with aw.Pool(1) as pool:
            print(pool.submit(os.getcwd).result())
    """,
        PYTHONPATH=str(tmp_path / "site"),
    ).output()
    assert lines == [str(tmp_path)]


def test_small_default_socket_buffers_are_enlarged(program):
    lines = program("""
        import socket

        OPTIONS = socket.SO_SNDBUF, socket.SO_RCVBUF
        socketpair, created_sockets = socket.socketpair, []

        def create_pair_like_macos():
            pair = socketpair()
            for sock in pair:
                for option in OPTIONS:
                    sock.setsockopt(socket.SOL_SOCKET, option, 8192)
            created_sockets.extend(sock.dup() for sock in pair)
            return pair

        with aw.Pool(1) as first_pool, aw.Pool(1) as second_pool:
            first_pool.start().result()
            socket.socketpair = create_pair_like_macos
            second_pool.start().result()
            sizes = [sock.getsockopt(socket.SOL_SOCKET, each) for sock in created_sockets for each in OPTIONS]
        for sock in created_sockets:
            sock.close()
        print(min(sizes))
    """).output()
    assert int(lines[0]) >= 128 * 1024


def test_a_new_worker_has_the_callers_environment_and_no_input(program):
    lines = program(
        """
        def look():
            return os.getenv("ADDED"), os.getenv("REMOVED"), sys.argv, sys.flags.dev_mode, sys.stdin.read()

        aw.Pool(1).submit(int).result()
        os.environ["ADDED"] = os.environ.pop("REMOVED")
        print(*aw.Pool(1).submit(look).result())
    """,
        REMOVED="yes",
    ).output()
    assert lines == ["yes None ['script.py'] True "]


def test_a_caller_that_ignores_its_children_still_hears_of_deaths(program):
    lines = program("""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with aw.Pool(1) as pool:
            print(pool.submit(os._exit, 3).catch(str).result(20))
    """).output()
    assert "exited with code 3" in lines[0]


@pytest.mark.parametrize("python", ["'/nowhere/python'", "'/bin/false'", "None"])
def test_an_interpreter_that_cannot_start_is_a_startup_error(program, python):
    lines = program(f"""
        sys.executable = {python}
        with aw.Pool(2) as pool:
            print(pool.submit(int).catch(lambda error: type(error).__name__).result(20))
    """).output()
    assert lines == ["StartupError"]


def test_blas_threads_are_capped_unless_the_user_set_them(program):
    lines = program("""
        def threads(_):
            import numpy
            numpy.ones((300, 300)) @ numpy.ones((300, 300))
            return len(os.listdir("/proc/self/task")) - threading.active_count() + 1

        with aw.Pool(4) as pool:
            print(max(pool.map(threads, range(4)).result()))
        for name in "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS":
            os.environ[name] = "7"
            with aw.Pool(4) as pool:
                print(*pool.map(os.getenv, ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]).result())
            del os.environ[name]
    """).output()
    share = max(1, cpus.count_usable() // 4)
    assert int(lines[0]) <= share
    assert lines[1:] == [f"7 {share}", "None None"]


def test_the_default_size_follows_the_cpu_affinity(program):
    lines = program("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(aw.Pool().workers)
    """).output()
    assert lines == ["1"]


@pytest.mark.parametrize(
    ("flags", "variable", "expected"),
    [
        ((), "37", 37),
        (("-X", "cpu_count=41"), "37", 41),
        (("-X", "cpu_count=default"), "37", 1),
        (("-E",), "37", 1),
        ((), "default", 1),
    ],
)
def test_the_default_size_follows_pythons_cpu_count_override(program, flags, variable, expected):
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(aw.Pool().workers)
    """
    assert program(code, flags=flags, PYTHON_CPU_COUNT=variable).output() == [str(expected)]


def version1(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "400000 100000"}, 2),
        ("0::/my pod", {"my pod/cpu.max": "200000 100000"}, 2),
        ("4:cpu,cpuacct:/", version1("cpu", "-1"), 16),
        ("4:cpu,cpuacct:/docker/seen-from-the-host", version1("cpu", "400000"), 4),
        ("5:cpuset:/a\n4:cpu:/b\n0::/", version1("cpu/a", "100000") | version1("cpu/b", "500000"), 5),
    ],
)
def test_the_usable_cpus_follow_a_containers_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in ({"../../../proc/self/cgroup": membership} | files).items():
        file = (tmp_path / "sys/fs/cgroup" / name).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    assert cpus.count_usable(tmp_path) == expected


def test_a_map_and_a_stream_draw_a_tqdm_bar(program):
    code, out, errors = program("""
        with aw.Pool(2) as pool:
            pool.map(abs, range(50), progress=True).result()
            list(pool.stream(str, range(70), progress=True))
    """).finish()
    assert (code, out) == (0, "")
    for shown in "abs: 100%", "50/50", "str: 100%", "70/70":
        assert shown in errors
    assert "Warning" not in errors
