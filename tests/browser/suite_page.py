"""Run test files inside Pyodide, on a page with no special headers.

ANYWORKER_PYTEST_ARGS holds more arguments for the inner pytest, and ANYWORKER_PAGE_TIMEOUT the seconds that
one page may take. The inner output shows on failure, or as it comes with -s.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from pytest_pyodide import PlaywrightChromeRunner

from tools.manager_server import ONE_PER_PATH, TOKEN, ManagerServer
from tools.static_server import static_server

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SECONDS_PER_PAGE = float(os.environ.get("ANYWORKER_PAGE_TIMEOUT", "600"))
OUTPUT, OUTCOME = "pytest output:", "pytest outcome:"

# Both output and outcome leave by the console, which still works when the page's thread is stuck.
START_PYTEST = """
const decoder = new TextDecoder();
const write = (bytes) => {
    console.log(run.output + decoder.decode(bytes, { stream: true }));
    return bytes.length;
};
pyodide.setStdout({ write });
pyodide.setStderr({ write });
const report = (outcome) => console.log(run.outcome + outcome);
setTimeout(() => pyodide.runPythonAsync(run.code).then(report, report));
"""


def files_in(*folders):
    paths = [path for folder in folders for path in sorted((ROOT / "tests" / folder).rglob("test_*.py"))]
    return [path.relative_to(ROOT).as_posix() for path in paths]


def group_by_page(files, patterns):
    """Booting is slow, so files share a page: the first whose pattern is in their name."""
    pages = {page: [] for page in patterns}
    for file in files:
        pages[next(page for page, pattern in patterns.items() if re.search(pattern, file))].append(file)
    return pages


PAGES = group_by_page(
    files_in("both"),
    {
        "tasks": "test_tasks|workflow|order_pipeline",
        "arrays": "arrays",
        "drop_ins": "drop_ins",
        "examples": "doc_search|mandelbrot|source_report",
        "state": "state",
        "stores": "queue|store|bus|schedules",
        "values": "differential|functions_and_values|generators|map_and_stream|several_iterables",
        "pools": "",
    },
)


@contextlib.contextmanager
def serve_suite(folder, site="test-site"):
    """Yields the page's port. `site` is the folder under .build/ that has the Pyodide to use."""
    (folder / "pyodide").symlink_to(ROOT / ".build" / site / "pyodide")
    shutil.copy(HERE / "module_test.html", folder)
    with zipfile.ZipFile(folder / "project.zip", "w") as project:
        for path in [ROOT / "pyproject.toml", *ROOT.glob("tests/**/*"), *ROOT.glob("examples/**/*")]:
            if "__pycache__" not in path.parts:
                project.write(path, path.relative_to(ROOT))
    with static_server(folder) as url:
        yield urlsplit(url).port


@contextlib.contextmanager
def serve_managers(folder, port):
    """Yields the URL and token of the managers that the page on that port may use."""
    origins = [f"http://127.0.0.1:{port}", f"http://localhost:{port}"]
    with ManagerServer(folder, ONE_PER_PATH, origins) as managers:
        yield f"{managers.url} {TOKEN}"
    assert managers.log.read_text() == ""


def show(message):
    if message.text.startswith(OUTPUT):
        print(message.text.removeprefix(OUTPUT), end="", flush=True)
    elif not message.text.startswith(OUTCOME):
        print(f"[console.{message.type}] {message.text}")


class PlaywrightRunner(PlaywrightChromeRunner):
    """A new page, in any browser that Playwright drives."""

    script_timeout = 120

    def __init__(self, browser, port):
        super().__init__({self.browser: browser}, server_port=port)

    def run_python(self, code):
        page, run = self.driver, {"code": code, "output": OUTPUT, "outcome": OUTCOME}
        page.on("console", show)
        page.on("pageerror", lambda error: print(f"[page error] {error.stack or error}"))
        try:
            with page.expect_console_message(
                lambda message: message.text.startswith(OUTCOME), timeout=SECONDS_PER_PAGE * 1000
            ) as finished:
                page.evaluate(f"(run) => {{ {START_PYTEST} }}", run)
        except PlaywrightTimeout:
            return f"still running after {SECONDS_PER_PAGE:g} s"
        return finished.value.text.removeprefix(OUTCOME)


def run_files(runner, files, managers="", arguments=()):
    """Fails unless the files' tests pass. Either way it closes the runner's page."""
    arguments = [*files, *arguments, *shlex.split(os.environ.get("ANYWORKER_PYTEST_ARGS", ""))]
    call = f"await run_pytest({arguments!r}, {managers!r}, {runner.base_url!r})"
    code = (HERE / "pytest_in_page.py").read_text() + call
    try:
        runner.load_package(["anyworker", "pytest"])
        if set(files) & set(PAGES["tasks"]):  # Tasks import it at first use.
            runner.load_package(["pydantic"])
        # Workers load whatever the page has loaded, so numpy and the like come only where they are imported.
        for file in files:
            runner.run_js(f"await pyodide.loadPackagesFromImports({json.dumps((ROOT / file).read_text())});")
        outcome = runner.run_python(code)
    finally:
        runner.quit()
    if outcome != "passed":
        pytest.fail(f"{' '.join(files)}: {outcome}", pytrace=False)
