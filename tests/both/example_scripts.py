"""Run an example as `__main__`, where its functions and classes are pickled by value and not imported."""

import contextlib
import io
import logging
import os
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(path, *arguments, cwd, python=sys.executable, expected_status=0):
    """Returns a CompletedProcess. On Pyodide the script's `asyncio.run` blocks, which needs JSPI."""
    argv = [str(path), *map(str, arguments)]
    if sys.platform == "emscripten":
        result = run_in_this_interpreter(argv, cwd)
    else:
        environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
        result = subprocess.run(
            [python, *argv], cwd=cwd, env=environment, capture_output=True, encoding="utf-8", check=False
        )
    assert result.returncode == expected_status, result.stderr
    if expected_status == 0:
        assert "Traceback" not in result.stderr, result.stderr
    return result


def run_in_this_interpreter(argv, cwd):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    logger = logging.getLogger("anyworker")
    original_argv, original_level, status = sys.argv, logger.level, 0
    try:
        sys.argv = argv
        with contextlib.chdir(cwd), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as error:
        status = error.code
    finally:
        sys.argv = original_argv
        logger.setLevel(original_level)
    return subprocess.CompletedProcess(
        argv, status, *(s.buffer.getvalue().decode() for s in (stdout, stderr))
    )
