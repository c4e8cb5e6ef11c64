"""`start_workers` with a URL: a Python file, or an ordinary JavaScript worker."""

from importlib.resources import files

import pytest
from caller import Caller

STRICT_POLICY = {"Content-Security-Policy": "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'"}

SERVED_FILES = {
    "add.py": "def on_message(data): return data['a'] + data['b']",
    "sum.js": "function sum({a, b}) { return a + b }",
    "classic.js": "importScripts('sum.js'); self.onmessage = ({data}) => self.postMessage(sum(data))",
    "sum.mjs": "export const sum = ({a, b}) => a + b",
    "module.js": "import {sum} from './sum.mjs'; self.onmessage = ({data}) => self.postMessage(sum(data))",
    "json.js": "onmessage = ({data}) => postMessage(JSON.stringify(data))",
    "echo.js": "onmessage = ({data}) => postMessage(data)",
    "anyworker-plain-worker.js": (files("anyworker") / "backends/browser/plain_worker.js").read_text(),
    "twice.js": """
        onmessage = ({data}) => {
            postMessage(data);
            for (const end = Date.now() + 200; Date.now() < end; );
            postMessage("extra");
        };
    """,
    "twice_async.js": """
        addEventListener("message", async ({data}) => {
            await new Promise((resolve) => setTimeout(resolve, 150));
            postMessage(data);
            await new Promise((resolve) => setTimeout(resolve, 100));
            postMessage("extra");
        });
    """,
    "posts_then_throws.js": "onmessage = ({data}) => { postMessage(data); throw new Error('extra') }",
    "rejects.js": "onmessage = async ({data}) => { if (data) throw new Error(data); postMessage('ok') }",
    "stray.js": "onmessage = ({data}) => { postMessage(data); setTimeout(postMessage, 50, 'late') }",
    "relative.js": """
        onmessage = async () => {
            const request = new XMLHttpRequest();
            request.open("GET", "sum.mjs", false);
            request.send();
            postMessage([location.search, (await fetch("sum.mjs")).status, request.status]);
        };
    """,
    "overlap.js": """
        let running = 0;
        onmessage = () => { running++; setTimeout(() => postMessage(running--), 5) };
    """,
    "picky.js": """
        let jobs = 0;
        onmessage = ({data}) => { jobs++; if (data) throw new Error(data); postMessage(jobs) };
    """,
    "throws.js": "throw new Error('no tide table')",
    "broken.js": "onmessage = (",
}

CAPTURE_WARNINGS = """
    import asyncio, logging.handlers
    records = asyncio.Queue()
    logging.getLogger("anyworker").addHandler(logging.handlers.QueueHandler(records))
"""


def outcomes(caller, arguments, *jobs):
    """For each job, given as Python source, its value or its error as text."""
    return caller.run(f"""
        async with aw.start_workers({arguments}, num_workers=1) as work:
            settled = await aw.Promise.all_settled([work.submit(data) for data in [{", ".join(jobs)}]])
        [f"{{type(each.error).__name__}}: {{each.error}}" if each.error else each.value for each in settled]
    """)


@pytest.mark.parametrize("arguments", ["'add.py'", "'classic.js?v=2'", "'module.js', module=True"])
def test_a_script_at_a_relative_url_answers_each_job(caller, arguments):
    assert outcomes(caller, arguments, "{'a': 7, 'b': 2}", "{'a': 'x', 'b': 'y'}") == [9, "xy"]


def test_javascript_gets_the_data_without_its_functions(caller):
    data = "{'a': [1, print, None], 'callback': lambda: 1, 'b': {'f': len}}"

    assert outcomes(caller, "'json.js'", data) == ['{"a":[1,null,null],"b":{}}']


def test_data_of_any_size_comes_back_from_javascript(caller):
    values = [None, 0, "é" * 300_000, {"a": [None, True, 1.5]}, b"\0\xff"]

    assert outcomes(caller, "'echo.js'", *map(repr, values)) == values


def test_data_that_javascript_cannot_take_fails_that_job_alone(caller):
    refused, after = outcomes(caller, "'echo.js'", "Path('tides')", "1")

    assert refused.startswith("SerializationError")
    assert after == 1


def test_a_javascript_worker_gets_one_job_at_a_time(caller):
    assert outcomes(caller, "'overlap.js'", *["0"] * 20) == [1] * 20


@pytest.mark.parametrize(
    "arguments", ["'twice.js'", "'twice.js', module=True", "'twice_async.js'", "'posts_then_throws.js'"]
)
def test_a_handler_calls_later_output_never_settles_the_next_job(caller, arguments):
    assert outcomes(caller, arguments, "1", "2", "3") == [1, 2, 3]


def test_a_stray_message_is_logged(caller):
    caller.run(CAPTURE_WARNINGS)
    results, warning = caller.run("""
        async with aw.start_workers("stray.js", num_workers=1) as work:
            first, warning = await work.submit(1), await records.get()
            results = [first, await work.submit(2)]
        results, warning.getMessage()
    """)

    assert results == [1, 2]
    assert "stray.js" in warning
    assert "'late'" in warning


def test_relative_urls_resolve_against_the_script(caller):
    assert outcomes(caller, "'relative.js?v=2'", "0") == [["?v=2", 200, 200]]


def test_an_async_handler_that_rejects_fails_only_its_job(caller):
    rejected, after = outcomes(caller, "'rejects.js'", "'invalid input'", "''")

    assert rejected.startswith("RemoteError")
    assert "invalid input" in rejected
    assert after == "ok"


def test_scripts_run_under_a_strict_policy_with_or_without_the_served_wrapper(page, served, serve):
    caller = Caller(page, serve(served, STRICT_POLICY))
    caller.run(CAPTURE_WARNINGS)

    for arguments in "'classic.js'", "'module.js', module=True":
        assert outcomes(caller, arguments, "{'a': 7, 'b': 2}") == [9]
        assert "anyworker-plain-worker.js" in caller.run("records.get_nowait().getMessage()")

    caller.run("os.environ['ANYWORKER_WORKER_URL'] = 'anyworker-worker.mjs'")
    for arguments in "'twice.js'", "'twice.js', module=True":
        assert outcomes(caller, arguments, "1", "2", "3") == [1, 2, 3]


def test_a_host_without_web_workers_is_named_as_the_cause(caller):
    caller.run("worker_class = js.Worker; del js.Worker")
    try:
        [error] = outcomes(caller, "'echo.js'", "1")
    finally:
        caller.run("js.Worker = worker_class")

    assert error.startswith("StartupError")
    assert "Node.js" in error


def test_a_javascript_job_that_throws_fails_alone_and_its_worker_stays(caller):
    before, thrown, after = outcomes(caller, "'picky.js'", "''", "'too salty'", "''")

    assert (before, after) == (1, 3)
    assert thrown.startswith("RemoteError")
    assert "too salty" in thrown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("'absent.py'", "404"),
        ("'absent.js'", "absent.js"),
        ("'absent.js', module=True", "absent.js"),
        ("'throws.js'", "no tide table"),
        ("'throws.js', module=True", "no tide table"),
        ("'broken.js'", "SyntaxError"),
        ("'broken.js', module=True", "broken.js"),
        ("'module.js'", "module"),
    ],
)
def test_a_script_that_cannot_start_fails_every_job_with_the_cause(caller, arguments, cause):
    errors = outcomes(caller, arguments, "1", "2", "3")

    assert [cause in error for error in errors] == [True] * 3
