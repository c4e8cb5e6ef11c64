"""A worker starts, or its calls fail with the cause, whatever the network and the host do."""

import itertools

from caller import Caller, lay_out

ONE_ERROR = """
    async with aw.Pool(1) as pool:
        error = await error_of(pool.submit(abs, -1))
    error
"""


def test_downloads_are_retried_and_workers_then_restart_with_no_network(page, served, serve):
    caller = Caller(page, serve(served))
    page.context.route("**/*.wasm", lambda route: route.fulfill(status=503))

    kind, message = caller.run(ONE_ERROR)
    assert (kind, "pyodide.asm.wasm (HTTP 503)" in message) == ("StartupError", True)

    attempts = itertools.count()
    page.context.route("**/*.wasm", lambda route: route.continue_() if next(attempts) else route.abort())
    caller.run("pool = aw.Pool(1, packages=['micropip']); await pool.start()")
    page.context.route("http://**", lambda route: route.abort())
    assert caller.run("""
        from importlib.metadata import version
        kind, _ = await error_of(pool.options(timeout=0.1).submit(exec, "while True: pass"))
        kind, await pool.submit(version, "micropip") > "0"
    """) == ("JobTimeout", True)


def test_a_script_that_throws_and_a_host_without_workers_are_named(page, tmp_path, site, serve):
    files = {"broken.mjs": "Promise.withMissingFunction();"}
    caller = Caller(page, serve(lay_out(tmp_path, site, files)))

    caller.run("os.environ['ANYWORKER_WORKER_URL'] = 'broken.mjs'")
    kind, message = caller.run(ONE_ERROR)
    assert (kind, "withMissingFunction" in message) == ("StartupError", True)

    page.evaluate("delete window.Worker")
    kind, message = caller.run(ONE_ERROR)
    assert (kind, "SharedWorker" in message) == ("StartupError", True)

    assert caller.run("""
        import importlib, pyodide
        pyodide.__version__ = "0.28.0"
        async def import_again():
            importlib.reload(aw.runtime)
        await error_of(import_again())
    """) == ("ImportError", "anyworker needs Pyodide 0.28.1 or later, not 0.28.0")
