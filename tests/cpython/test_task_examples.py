"""The examples of tasks and workflows, as scripts that are interrupted, restarted and run side by side."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from example_scripts import EXAMPLES
from processes import wait_until

from tools.redis_server import RedisServer

# It logs each file that is read, and blocks on a file named "slow*" until the file "unblocked" exists.
INSTRUMENTATION = """
import hashlib, runpy

def file_digest(stream, algorithm, original=hashlib.file_digest):
    name = os.path.basename(stream.name)
    with open("reads.log", "a") as log:
        print(ascii(name)[1:-1], file=log)
    while name.startswith("slow") and not os.path.exists("unblocked"):
        time.sleep(0.01)
    return original(stream, algorithm)

hashlib.file_digest = file_digest
"""


@pytest.fixture
def start_example(program, monkeypatch):
    monkeypatch.delenv("ANYWORKER_STORE", raising=False)

    def start(name, *arguments, **variables):
        argv = [str(EXAMPLES / name), *arguments]
        code = f"{INSTRUMENTATION}\nsys.argv = {argv!r}\nrunpy.run_path(sys.argv[0], run_name='__main__')"
        return program(code, flags=("-W", "error"), **variables)

    return start


@pytest.fixture
def write_files(tmp_path):
    """Writes files under "data", and returns the lines that `sha256sum` would print for them."""

    def write(names, content=""):
        for name in names:
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name + content)
        return [f"{hashlib.sha256((name + content).encode()).hexdigest()}  {name}" for name in names]

    return write


@pytest.fixture
def read_log(tmp_path):
    (log := tmp_path / "reads.log").touch()
    return lambda: sorted(log.read_text().splitlines())


def read_checksums(process):
    exit_code, stdout, stderr = process.finish()
    assert (exit_code, len(stderr.splitlines())) == (0, 1), stderr
    return stdout.splitlines()


def test_checksums_resume_after_ctrl_c_without_rereading_finished_files(
    start_example, write_files, read_log, tmp_path
):
    names = ["a", "b", "c", "slow1", "slow2", "slow3", "slow4", "z"]
    expected = write_files(names)
    interrupted = start_example("checksum_files.py", "data")
    wait_until(lambda: read_log() == names[:-1])  # All four slots are blocked, so three files have finished.
    interrupted.process.send_signal(signal.SIGINT)
    exit_code, stdout, stderr = interrupted.finish()
    assert (exit_code, stdout) == (130, "")
    assert stderr.splitlines()[1:] == ["Interrupted. Run the same command to continue."]
    (tmp_path / "unblocked").touch()

    assert read_checksums(start_example("checksum_files.py", "data")) == expected
    assert read_log() == sorted(names + names[3:-1])


def test_two_processes_on_a_redis_share_the_files_and_both_print_all_checksums(
    start_example, write_files, read_log, tmp_path
):
    expected = write_files(names := [f"slow{index}" for index in range(9)])
    with RedisServer(tmp_path) as redis:
        processes = [start_example("checksum_files.py", "data", ANYWORKER_STORE=redis.url) for _ in range(2)]
        wait_until(lambda: len(read_log()) == 8)  # Each process has four slots.
        (tmp_path / "unblocked").touch()

        assert list(map(read_checksums, processes)) == [expected, expected]
    assert read_log() == names


def test_only_directories_with_changed_files_are_read_again(start_example, write_files, read_log, tmp_path):
    *_, unchanged, kept = write_files(["edited/a", "shrunk/b", "unchanged/c", "shrunk/d"])
    read_checksums(start_example("checksum_files.py", "data"))
    edited = write_files(["edited/a", "edited/e"], "new content")
    (tmp_path / "data/shrunk/b").unlink()

    assert read_checksums(start_example("checksum_files.py", "data")) == [*edited, kept, unchanged]
    assert read_log() == list("aabcdde")


def test_a_file_that_changes_while_it_is_read_is_reported(start_example, write_files, read_log, tmp_path):
    expected, _ = write_files(["a", "slow"])
    process = start_example("checksum_files.py", "data")
    wait_until(lambda: "slow" in read_log())
    write_files(["slow"], "new content")
    (tmp_path / "unblocked").touch()

    exit_code, stdout, stderr = process.finish()
    assert (exit_code, stdout.splitlines()) == (1, [expected])
    assert re.search(r"data/slow: .*has changed since it was listed", stderr)


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="It needs sha256sum")
def test_sha256sum_accepts_the_output_for_unusual_names(tmp_path):
    names = ["with space", "back\\slash", "line\nfeed", "Zoë", os.fsdecode(b"latin\xe9")]
    for name in names:
        (tmp_path / name).write_bytes(os.fsencode(name))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "cycle").symlink_to(tmp_path)

    output = subprocess.check_output([sys.executable, EXAMPLES / "checksum_files.py", "."], cwd=tmp_path)

    report = subprocess.check_output(["sha256sum", "--check", "--strict"], input=output, cwd=tmp_path)
    assert len(report.splitlines()) == len(names)


def test_an_empty_directory_has_no_checksums(start_example, tmp_path):
    (tmp_path / "data/empty").mkdir(parents=True)
    assert read_checksums(start_example("checksum_files.py", "data")) == []


def test_a_missing_directory_is_named_in_one_line(start_example, tmp_path):
    expected = f"Error: [Errno 2] No such file or directory: '{tmp_path / 'data'}'\n"
    assert start_example("checksum_files.py", "data").finish() == (1, "", expected)


def test_an_order_that_is_rejected_from_the_command_line_is_not_charged(start_example, cli):
    process = start_example("order_pipeline.py", "--manual")
    process.line()
    arguments = process.line().partition("run: anyworker ")[2].replace(" true ", " false ").split()
    wait_until(lambda: "Please approve" in process.line())

    assert cli(*arguments).read_lines() == []

    assert process.process.wait(20) == 0
    output = process.process.stdout.read()
    assert "Order 2: rejected" in output
    assert "Order 2: charged" not in output
