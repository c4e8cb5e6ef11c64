"""Where the page, Pyodide and the wheel come from, and what the page's policy allows."""

import re
import subprocess
import sys

import pytest
from caller import Caller, lay_out
from playwright.sync_api import expect

NO_BLOBS_NO_EVAL = {"Content-Security-Policy": "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'"}
ANY_ORIGIN = {"Access-Control-Allow-Origin": "*"}
WHERE_WORKERS_FIND_PYODIDE = """
    async with aw.Pool(1) as pool:
        found = await pool.submit(lambda: __import__("pyodide_js")._api.config.indexURL)
    found
"""
ONE_STORED_JOB = """
    async with aw.Queue() as queue, aw.Worker() as worker:
        worker.register("t", lambda job: job.data)
        await worker.start(queue)
        value = await (await queue.add("t", "done")).wait()
    value
"""


@pytest.fixture
def folder(tmp_path, site):
    return lay_out(tmp_path / "some" / "app", site)


@pytest.fixture
def http_server(tmp_path):
    command = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127.0.0.1:\d+", server.stdout.readline())[0]
        finally:
            server.terminate()


def test_the_first_page_of_the_manual_works(page, folder, serve, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "browser.md").read_text()
    (folder / "index.html").write_text(re.search(r"```html\n(.*?)```", manual, re.DOTALL)[1])

    page.goto(serve(folder))

    expect(page.locator("output")).to_have_text(str(sum(n * n for n in range(1000))))


def test_a_plain_server_a_sub_path_and_a_relative_pyodide_are_enough(page, folder, http_server):
    requested = []
    page.context.on("request", lambda request: requested.append(request.url.removeprefix("blob:")))
    home = f"{http_server}/some/app"
    caller = Caller(page, home)
    # As a single-page app does. Relative URLs now mean something else.
    page.evaluate("history.pushState(null, '', '/another/route/')")

    assert caller.run("""
        async with aw.Pool(1, packages=["micropip"]) as pool:
            squares = await pool.map(lambda n: n * n, range(4))
        squares, js.crossOriginIsolated
    """) == ([0, 1, 4, 9], False)
    assert any("micropip" in url for url in requested), "the workers' requests were not seen"
    assert [url for url in requested if not url.startswith(f"{http_server}/")] == []


def test_pyodide_and_the_wheel_may_come_from_another_origin(page, folder, serve):
    other = f"{serve(folder, ANY_ORIGIN)}/pyodide/"
    wheels = [other + wheel.name for wheel in folder.glob("pyodide/*-any.whl") if "_pools" not in wheel.name]
    caller = Caller(page, serve(folder), f"pyodide={other}", f"pyodide_js.loadPackage({wheels})")

    assert caller.run(WHERE_WORKERS_FIND_PYODIDE) == other
    assert caller.run(ONE_STORED_JOB) == "done"


def test_micropip_can_install_the_wheel(page, folder, serve):
    home = serve(folder)
    [wheel] = folder.glob("pyodide/anyworker-*.whl")
    url = f"{home}/pyodide/{wheel.name}"
    install = f"pyodide_js.loadPackage('micropip'); import micropip; await micropip.install({url!r})"

    assert Caller(page, home, install=install).run(WHERE_WORKERS_FIND_PYODIDE) == f"{home}/pyodide/"


def test_the_caller_may_itself_be_in_a_worker(page, folder, serve):
    caller = Caller(page, serve(folder), "pyodide=./pyodide/&in-worker")

    has_page, squares, printed = caller.run("""
        import contextlib, io
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            async with aw.Pool(2) as pool:
                squares = await pool.map(lambda n: n * n, range(4), progress=True)
        hasattr(js, "document"), squares, printed.getvalue()
    """)
    assert (has_page, squares) == (False, [0, 1, 4, 9])
    assert printed.endswith("4 of 4\n")
    assert caller.run(ONE_STORED_JOB) == "done"


def test_a_policy_against_blobs_and_eval_is_named_and_a_worker_file_satisfies_it(page, folder, site, serve):
    for name in "anyworker-worker.mjs", "anyworker-stores":
        (folder / name).symlink_to(site / name)
    caller = Caller(page, serve(folder, NO_BLOBS_NO_EVAL))
    one_job = """
        async with aw.Pool(1) as pool:
            error = await error_of(pool.submit(abs, -1))
        error
    """

    kind, message = caller.run(one_job)
    assert kind == "StartupError"
    assert "Content-Security-Policy" in message
    assert "ANYWORKER_WORKER_URL" in message
    kind, message = caller.run("await error_of(aw.Queue().add('t'))")
    assert (kind, "Content-Security-Policy" in message) == ("StoreError", True)

    caller.run("os.environ['ANYWORKER_WORKER_URL'] = 'misspelt.mjs'")
    kind, message = caller.run(one_job)
    assert kind == "StartupError"
    assert "misspelt.mjs" in message

    assert caller.run("""
        os.environ["ANYWORKER_WORKER_URL"] = "anyworker-worker.mjs"

        def may_eval():
            import js
            try:
                return js.eval("true")
            except Exception:
                return False

        async with aw.Pool(1, packages=["numpy"]) as pool:
            total = await pool.submit(lambda: int(__import__("numpy").arange(5).sum()))
            there = await pool.submit(may_eval)
        total, may_eval(), there
    """) == (10, False, False)
    assert caller.run(ONE_STORED_JOB) == "done"
