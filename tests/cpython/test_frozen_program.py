"""A program that PyInstaller has really built."""

import os
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.timeout(240),
    # A build is slow, and the newest CPython that build.sh fetches has no shared library for PyInstaller.
    pytest.mark.skipif(sys.version_info >= (3, 12), reason="built only on the oldest CPython"),
]

APP = """
import multiprocessing, os, sys
from dataclasses import dataclass

@dataclass
class Point:
    x: int

def create_point(x):
    return Point(x + 10)

if __name__ == "__main__":
    depth = int(os.environ["DEPTH"])
    os.environ["DEPTH"] = str(depth + 1)
    if depth > 2:  # A regression must not launch copies without end.
        sys.exit("recursive launch")
    if start_method := os.environ["START_METHOD"]:
        from anyworker.backends.process import forkserver

        forkserver.START_METHOD = start_method
        multiprocessing.freeze_support()

    import anyworker as aw

    with aw.Pool(2) as pool:
        print(pool.map(create_point, range(2)).result())
        print(pool.submit(os._exit, 3).catch(lambda error: type(error).__name__).result())
        print(pool.submit(lambda: sys.argv[1:]).result())
"""
# Optional imports that are installed for other tests. Bundling them would take minutes.
EXCLUDED_MODULES = "tqdm", "numpy", "joblib", "IPython", "redis", "fastapi", "websockets", "setuptools"


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frozen")
    (directory / "app.py").write_text(APP)
    exclusions = [f"--exclude-module={name}" for name in EXCLUDED_MODULES]
    command = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", *exclusions, "app.py"]
    subprocess.run(command, cwd=directory, check=True)
    return directory / "dist" / "app" / "app"


def run_app(executable, start_method):
    environment = os.environ | {"DEPTH": "0", "START_METHOD": start_method}
    return subprocess.run(
        [executable, "argument"], env=environment, capture_output=True, text=True, timeout=50, check=False
    )


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_frozen_program_that_calls_freeze_support_runs_jobs(executable, start_method):
    process = run_app(executable, start_method)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.splitlines() == ["[Point(x=10), Point(x=11)]", "WorkerLost", "['argument']"]


def test_a_frozen_program_without_freeze_support_fails_and_names_it(executable):
    process = run_app(executable, "")
    assert process.returncode == 1
    assert "StartupError" in process.stderr
    assert "must call multiprocessing.freeze_support()" in process.stderr
    assert "recursive launch" not in process.stderr
