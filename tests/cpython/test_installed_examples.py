"""Copies of the examples, run as scripts outside the checkout, with anyworker installed as in the README."""

import re
import shutil
import subprocess
import sys

import pytest
from example_scripts import EXAMPLES, run_script

import anyworker as aw
from tools.manager_server import TOKEN

ROOT = EXAMPLES.parent
UV = [ROOT / ".build/uv/bin/uv", "--quiet", "--no-python-downloads"]

pytestmark = pytest.mark.timeout(180)  # With a cold cache, uv downloads the dependencies.


def create_git_url(directory):
    """Commit the working tree to a new repository, so that uncommitted changes are tested too."""
    repository = directory / "anyworker.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    git += ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "--quiet", "--message=Snapshot"], cwd=ROOT, check=True)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module", params=["wheel", "git_url"])
def project(request, tmp_path_factory):
    """A directory with a copy of the examples and `venv`, which has anyworker without extras."""
    directory = tmp_path_factory.mktemp(request.param)
    assert not directory.is_relative_to(ROOT)
    shutil.copytree(EXAMPLES, directory / "examples", ignore=shutil.ignore_patterns("__pycache__", "vite"))
    if request.param == "wheel":
        [requirement] = ROOT.glob("dist/*.whl")
    else:
        requirement = create_git_url(directory)
    subprocess.run([*UV, "venv", "--python", sys.executable, "venv"], cwd=directory, check=True)
    subprocess.run([*UV, "pip", "install", "--python", "venv", requirement], cwd=directory, check=True)
    return directory


@pytest.fixture
def python(project, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return project / "venv/bin/python"


def test_anyworker_is_imported_from_the_new_environment(project, python):
    command = [python, "-c", "import anyworker; print(anyworker.__file__)"]

    assert subprocess.check_output(command, cwd=project, text=True).startswith(str(project / "venv"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("source_report.py examples", r"(?s)Files parsed: [1-9].*Speed-up: \d"),
        ("doc_search.py greatest common divisor", r"greatest common divisor\n.* math\.gcd "),
        ("mandelbrot.py", "38;2;8;16;18m\N{LOWER HALF BLOCK}"),
        ("order_pipeline.py", r'Order 2: texted "Thank you! We got \$52\.00'),
    ],
    ids=["source_report", "doc_search", "mandelbrot", "order_pipeline"],
)
def test_the_script_prints_its_result(project, python, command, expected):
    result = run_script(*f"examples/{command}".split(), cwd=project, python=python)

    assert re.search(expected, result.stdout), result.stdout


async def test_the_prime_worker_runs_jobs_until_it_is_terminated(project, python, manager_url, monkeypatch):
    monkeypatch.setenv("ANYWORKER_TOKEN", TOKEN)
    command = [python, "examples/prime_worker.py", manager_url]

    with subprocess.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Working on <Queue 'primes'" in process.stderr.readline()
            async with aw.Queue("primes", manager_url) as queue:
                job = await queue.add("count", {"below": 1000})
                result = await job.wait()
        finally:
            process.terminate()
        log = process.stderr.read()

    assert (result["text"], result["by"]) == ("168 primes below 1,000", "CPython")
    assert (process.returncode, log) == (0, "")
