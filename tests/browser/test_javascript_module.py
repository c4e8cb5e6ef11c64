"""What a page gets from anyworker.mjs. One page, with no JSPI and a strict policy, serves every test."""

import pytest
from caller import lay_out_module

from tools.static_server import static_server

JOBS = """
import datetime, itertools
import anyworker as aw

class Spilled(Exception):
    pass

def echo(value): return value
def show(value): return repr(value)
def evaluate(code): return eval(code)

def spill(what):
    raise Spilled(what)

def steps(count):
    for done in range(1, count + 1):
        aw.progress(done, count, "step")
    return "finished"

def spin():
    aw.progress(0)
    while True:
        pass

def configure(*args):
    global settings
    settings = args

def get_settings(): return settings
def invert(number): return 1 / number
def count_uses(uses): return uses.append(None) or len(uses)
def spin_if_true(flag): return flag and spin()
def read_file(file): return [file.read(2), file.seek(-1, 2), file.read(), file.writable()]

def generate(*expressions):
    for index, code in enumerate(expressions):
        aw.progress(index + 1)
        yield eval(code)

def count_forever():
    for number in itertools.count():
        aw.progress(number)
        yield number

class Counter:
    def __init__(self, total):
        self.total = total

    @aw.command
    def add(self, amount):
        aw.progress(0)
        self.total += amount
        return self.total

    @aw.query
    def read(self):
        return self.total
"""
# A file's top level runs beside the bridge. This one counts what a leak there would add to.
CENSUS = """
import gc, pyodide_js
from anyworker import Promise
gc.collect()
promises = sum(isinstance(it, Promise) for it in gc.get_objects())
pyodide_js._module.enable_pyproxy_allocation_tracing()
raise RuntimeError(f"{promises} {pyodide_js._module.pyproxy_alloc_map.size}")
"""
PROJECT_MAIN = """
from pathlib import Path
import units
from geometry.plane import shapes

def summarize(_=None):
    relative, sibling = Path("app/data/rates.csv"), Path(__file__).parent / "data/rates.csv"
    return [units.FACTOR, shapes.describe(), relative.read_text(), sibling.read_text()]

queries = {"summarize": summarize}
"""
FILES = {
    "census.py": CENSUS,
    "index.html": "<!doctype html>",
    "jobs.py": JOBS,
    "script.py": "commands = {'put': lambda self, it: setattr(self.state, 'it', it)}\n"
    "queries = {'get': lambda self: self.state.it}",
    "broken.py": "def oops(:",
    "queue_user.py": "from anyworker import Queue",
    "quits.py": "raise SystemExit(2)",
    "unlisted_import.py": "import unlisted",
    "fallback.py": "\n<!DOCTYPE html><title>App</title>",
    "main.py": PROJECT_MAIN,
    "units.py": "FACTOR = 10",
    "shapes.py": "from .. import NAME\nfrom units import FACTOR\ndef describe(): return [NAME, FACTOR]",
    "package_init.py": "NAME = 'geometry'",
    "empty.py": "",
    "rates.csv": "1,2",
}
START = """
    delete Promise.withResolvers; // Chrome before 119 and Node.js 20 lack it.
    Object.assign(self, await import("./anyworker.mjs"));
    const files = {
        "./app/main.py": "main.py",
        "app/units.py": new URL("units.py", location),
        "app/geometry/__init__.py": "package_init.py",
        "app/geometry/plane/__init__.py": "empty.py",
        "app/geometry/plane/shapes.py": "shapes.py",
        "app/data/rates.csv": "rates.csv",
        "lib/gc.py": "empty.py?gc",
    };
    const workerUrl = "anyworker-worker.mjs";
    self.python = await load({ pyodide: "pyodide", packages: ["numpy"], files, workerUrl });
    self.pool = await python.pool("jobs.py", { workers: 1, initializer: "configure", initargs: [1, "a"] });
    self.sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
    self.collect = async (stream) => {
        const values = [];
        try {
            for await (const value of stream) values.push(value);
        } catch (error) {
            values.push(String(error).split("\\n")[0]);
        }
        return values;
    };
    self.failure = (promise) => promise.then((value) => `resolved with ${value}`, String);
    self.show = (value) =>
        typeof value === "bigint" ? `${value}n`
        : Object.is(value, -0) ? "-0"
        : Object(value) !== value ? String(value)
        : value[Symbol.iterator] ? `${value.constructor.name}(${Array.from(value, show)})`
        : `{${Object.entries(value).map(([key, each]) => `${key}:${show(each)}`)}}`;
"""
POLICY = {"Content-Security-Policy": "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'"}
NO_JSPI = "for (const name of ['Suspending', 'promising', 'Suspender']) delete WebAssembly[name];\n"


@pytest.fixture(scope="module")
def tab(browser, site, tmp_path_factory):
    loader = {"pyodide/pyodide.mjs": NO_JSPI + (site / "pyodide/pyodide.mjs").read_text()}
    folder = lay_out_module(tmp_path_factory.mktemp("module"), site, FILES | loader)
    with static_server(folder, POLICY) as url, browser.new_context() as context:
        page = context.new_page()
        page.on("console", lambda message: print(message.text))
        page.goto(url)
        page.evaluate(f"async () => {{{START}}}")
        yield page


@pytest.fixture
def run(tab):
    return lambda code: tab.evaluate(f"async () => {{{code}}}")


@pytest.mark.parametrize(
    ("value", "in_python", "back"),
    [
        (
            "[null, undefined, true, 'é', 1, 1.5]",
            "[None, None, True, 'é', 1, 1.5]",
            "Array(null,null,true,é,1,1.5)",
        ),
        ("[NaN, -Infinity, -0, 1e18]", "[nan, -inf, -0.0, 1e+18]", f"Array(NaN,-Infinity,-0,{10**18})"),
        ("[5n, -(2n ** 70n)]", f"[5, -{2**70}]", f"Array(5,-{2**70}n)"),
        (
            "{constructor: 1, ['__proto__']: [2]}",
            "{'constructor': 1, '__proto__': [2]}",
            "{constructor:1,__proto__:Array(2)}",
        ),
        (r"{'\0': ['set', []]}", r"{'\x00': ['set', []]}", "Map(Array(\0,Array(set,Array())))"),
        ("new Map([[1, new Set(['a'])]])", "{1: {'a'}}", "Map(Array(1,Set(a)))"),
        ("[new ArrayBuffer(1), Uint8Array.of()]", r"[b'\x00', b'']", "Array(Uint8Array(0),Uint8Array())"),
        ("Float32Array.of(1, 2, 3).subarray(1)", "array('f', [2.0, 3.0])", "Float32Array(2,3)"),
        ("BigInt64Array.of(-1n)", "array('q', [-1])", "BigInt64Array(-1n)"),
    ],
)
def test_values_cross_as_plain_data(run, value, in_python, back):
    both_ways = (
        f"const it = {value}; return [await pool.submit('show', it), show(await pool.submit('echo', it))]"
    )
    assert run(both_ways) == [in_python, back]


def test_numpy_results_are_typed_arrays_and_numbers(run):
    code = "[(np := __import__('numpy')).arange(4.).reshape(2, 2).T, np.int32(7), a := np.arange(2), a > 0]"
    assert run(f'return show(await pool.submit("evaluate", "{code}"))') == (
        "Array(Array(Float64Array(0,2),Float64Array(1,3)),7,Int32Array(0,1),Array(false,true))"
    )


def test_arguments_are_copied_at_the_call_and_stay_usable(run):
    assert run("""
        const value = { list: [1], bytes: Uint8Array.of(1) };
        const echoed = pool.submit("echo", value);
        value.list[0] = value.bytes[0] = 2;
        return [show(await echoed), show(value)];
    """) == ["{list:Array(1),bytes:Uint8Array(1)}", "{list:Array(2),bytes:Uint8Array(2)}"]


def test_a_value_that_cannot_cross_is_named_and_fails_only_its_call(run):
    *errors, deepest = run("""
        const loop = {};
        loop.self = loop;
        let deep = 1;
        for (let depth = 0; depth < 100; depth++) deep = new Map([[1, deep]]);
        return Promise.all([
            pool.submit("echo", { rows: [1, () => {}] }),
            pool.map("echo", [1, document.body]),
            pool.submit("echo", 1, new (class Point {})()),
            pool.submit("echo", Symbol()),
            pool.submit("echo", loop),
            pool.submit("evaluate", "{'when': [datetime.date.min]}"),
            pool.submit("evaluate", "(loop := []).append(loop) or loop"),
            pool.submit("echo", deep),
        ].map(failure));
    """)
    assert [error.removeprefix("SerializationError: Cannot send ") for error in errors] == [
        'argument 1 of echo at ["rows"][1]: a JavaScript Function is not plain data',
        "the items of echo at [1]: a JavaScript HTMLBodyElement is not plain data",
        "argument 2 of echo: a JavaScript Point is not plain data",
        "argument 1 of echo: a JavaScript Symbol is not plain data",
        'argument 1 of echo at ["self"]["self"]["self"]: it contains itself, or is over 100 deep',
        "the result at ['when'][0] to JavaScript: a Python date is not plain data",
        "the result at [0][0][0] to JavaScript: it contains itself, or is over 100 deep",
    ]
    assert deepest == "resolved with [object Map]"


def test_an_exception_is_an_error_with_its_name_and_the_workers_traceback(run):
    is_error, text, traceback = run("""
        const error = await pool.submit("spill", "milk").catch((error) => error);
        return [error instanceof Error && error instanceof PythonError, String(error), error.traceback];
    """)
    assert (is_error, text) == (True, "Spilled: milk")
    assert 'jobs.py", line 13, in spill\n    raise Spilled(what)' in traceback


@pytest.mark.parametrize(
    ("call", "kind", "named"),
    [
        ("pool.submit('ecko')", "AttributeError", "jobs.py has no function or class 'ecko'"),
        ("pool.options({ timeuot: 1 }).submit('echo', 1)", "TypeError", "timeuot"),
        ("pool.options({ signal: new AbortController() }).submit('echo', 1)", "TypeError", "AbortSignal"),
        ("pool.map('echo', 5)", "TypeError", "iterable"),
        ("python.pool('jobs.py', { workers: 0 })", "ValueError", "workers"),
        ("python.pool('missing.py')", "StartupError", "missing.py: HTTP 404"),
        ("python.pool('broken.py')", "SyntaxError", "/broken.py"),
        ("python.pool('pyodide/')", "StartupError", "/pyodide/: it is a directory"),
        ("python.stateWorker('pyodide')", "StartupError", "/pyodide: the response is an HTML page"),
        ("python.pool('fallback.py')", "StartupError", "/fallback.py: the response is an HTML page"),
        ("python.pool('http://')", "TypeError", "http:// is not a valid URL"),
        ("python.pool('unlisted_import.py')", "ModuleNotFoundError", "load({ files })"),
        ("python.pool('queue_user.py')", "ModuleNotFoundError", 'List "anyworker" in load({ packages })'),
        ("python.pool('lib/gc.py')", "ImportError", "lib/gc.py: <module 'gc'"),
        ("python.pool('jobs.py', { initializer: 'setpu' })", "AttributeError", "'setpu'"),
        ("python.pool('jobs.py', { initargs: [1] })", "TypeError", "initializer"),
        ("pool.stream('echo', 5).next()", "TypeError", "iterable"),
        ("pool.stream('echo', [], { orderd: false }).next()", "TypeError", "orderd"),
        ("pool.submitGenerator('ecko').next()", "AttributeError", "'ecko'"),
        ("load({ pyodide: 'pyodide/', files: 'jobs.py' })", "TypeError", "files must be an array"),
        ("python.pool('quits.py')", "ImportError", "quits.py"),
        ("load({ pyodide: 'nowhere/' })", "StartupError", "nowhere/pyodide.mjs"),
        ("load({ pyodide: 'pyodide/', packages: ['gone-1-py3-none-any.whl'] })", "StartupError", "gone"),
        ("load({ pyodide: 'pyodide/', pakages: [] })", "TypeError", "pakages"),
    ],
)
def test_a_mistake_is_a_rejection_that_names_it(run, call, kind, named):
    error = run(f"return failure({call})")
    assert error.startswith(f"{kind}: ")
    assert named in error


def test_progress_comes_in_order_and_before_the_result(run):
    of_job, of_map, mapped = run("""
        const ofJob = [], ofMap = [];
        ofJob.push(await pool.options({ onProgress: (it) => ofJob.push(it) }).submit("steps", 3));
        return [ofJob, ofMap, await pool.options({ onProgress: (it) => ofMap.push(it) }).map("echo", "abc")];
    """)
    assert of_job[-2:] == [{"done": 3, "total": 3, "message": "step"}, "finished"]
    assert (of_map[-1]["done"], mapped) == (3, ["a", "b", "c"])


def test_an_abort_frees_the_only_worker_from_an_endless_job(run):
    assert run("""
        const stop = new AbortController();
        const stoppable = pool.options({ signal: stop.signal, onProgress: () => stop.abort("enough") });
        const calls = [stoppable.submit("spin"), stoppable.submit("spin"), pool.submit("echo", 1)];
        return [...(await Promise.all(calls.map(failure))), await failure(stoppable.submit("spin"))];
    """) == ["enough", "enough", "resolved with 1", "enough"]


def test_a_pool_and_a_state_worker_use_the_modules_packages_and_data_in_files(run):
    of_pool, of_state_worker = run("""
        const project = await python.pool("app/main.py", { workers: 1 });
        const state = await python.stateWorker("main.py", { maxWorkers: 1 }); // By its URL.
        const results = await Promise.all([project.submit("summarize"), state.call("summarize")]);
        await Promise.all([project.close(), state.close()]);
        return results;
    """)
    assert of_pool == of_state_worker == [10, ["geometry", 10], "1,2", "1,2"]


def test_the_initializer_runs_with_its_arguments(run):
    assert run("return pool.submit('get_settings')") == [1, "a"]


def test_a_file_argument_arrives_as_a_read_only_binary_file(run):
    assert run("return show(await pool.submit('read_file', new File(['abcde'], 'a.txt')))") == (
        "Array(Uint8Array(97,98),4,Uint8Array(101),false)"
    )


def test_a_shared_value_is_sent_once_and_works_anywhere_in_the_arguments(run):
    nested, mapped, use_counts = run("""
        const table = await pool.share({ rows: [1, 2] });
        const uses = await pool.share([]);
        const counts = [await pool.submit("count_uses", uses), await pool.submit("count_uses", uses)];
        return [await pool.submit("echo", [{ table }]), await pool.map("echo", [table, table]), counts];
    """)
    assert (nested, mapped) == ([{"table": {"rows": [1, 2]}}], [{"rows": [1, 2]}] * 2)
    assert use_counts == [1, 2]


def test_a_freed_shared_value_reaches_only_earlier_jobs(run):
    assert run("""
        const shared = await pool.share("text");
        const earlier = pool.submit("echo", shared);
        shared.free();
        shared.free();
        return [await earlier, await failure(pool.submit("echo", shared))];
    """) == ["text", "SerializationError: Cannot send argument 1 of echo: the shared value has been freed"]


@pytest.mark.parametrize("release", ["shared.free()", "delete self.shared"])
def test_the_worker_releases_a_shared_value_that_is_freed_or_collected(tab, run, release):
    is_stored = """pool.submit("evaluate", `any(
        value == 'marker' for value, _ in __import__('sys').modules['anyworker.serialization.shared']
        .received.values())`)"""
    assert run(f"await pool.submit('echo', self.shared = await pool.share('marker')); return {is_stored}")
    run(release)
    tab.request_gc()
    assert run(f"""
        for (let attempt = 0; attempt < 100; attempt++, await sleep(50)) if (!await {is_stored}) return true;
    """)


def test_a_stream_gives_every_result_in_order(run):
    assert run("return collect(pool.stream('echo', Array(20000).keys()))") == list(range(20000))


def test_a_stream_takes_options_and_reports_progress(run):
    assert run("""
        let progress;
        const watched = pool.options({ onProgress: ({ done }) => (progress = done) });
        return [await collect(watched.stream("echo", "ab", { indexed: true })), progress];
    """) == [[[0, "a"], [1, "b"]], 2]


def test_a_stream_delivers_results_while_its_async_input_waits(run):
    assert run("""
        let controller;
        const stream = pool.stream("echo", new ReadableStream({ start: (given) => (controller = given) }));
        controller.enqueue("first");
        const first = await stream.next();
        controller.close();
        return [first.value, (await stream.next()).done];
    """) == ["first", True]


def test_closing_the_pool_ends_a_stream_that_waits_for_input(run):
    assert run("""
        const idlePool = await python.pool("jobs.py");
        const values = collect(idlePool.stream("echo", new ReadableStream()));
        await sleep(100);
        await idlePool.close();
        return Promise.race([values, sleep(10_000)]);
    """) == ["Closed: The pool was closed before this stream ended"]


def test_a_stream_reads_little_ahead_and_closes_its_input_on_break(run):
    read_count, is_closed = run("""
        let readCount = 0, isClosed = false;
        function* count() {
            try {
                for (;;) yield readCount++;
            } finally {
                isClosed = true;
            }
        }
        for await (const value of pool.stream("echo", count())) {
            await sleep(100);
            if (value === 2) break;
        }
        return [readCount, isClosed];
    """)
    assert 3 <= read_count <= 20
    assert is_closed


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        ("stream('invert', [1, 0, 1])", "ZeroDivisionError: division by zero"),
        ("stream('invert', [1, new Date()])", "SerializationError: Cannot send item 1 of invert"),
        ("stream('invert', (function* () { yield 1; throw new RangeError('input'); })())", "RangeError"),
        ("submitGenerator('generate', '1', '1 / 0')", "ZeroDivisionError: division by zero"),
        ("submitGenerator('generate', '1', 'object()', '2')", "SerializationError: Cannot send the result"),
    ],
)
def test_a_streams_error_follows_the_earlier_values(run, stream, error):
    value, message = run(f"return collect(pool.{stream})")
    assert value == 1
    assert message.startswith(error)


def test_a_generator_job_gives_its_values_and_progress(run):
    assert run("""
        let progress;
        const watched = pool.options({ onProgress: ({ done }) => (progress = done) });
        return [show(await collect(watched.submitGenerator("generate", "None", "b'a'"))), progress];
    """) == ["Array(null,Uint8Array(97))", 2]


def test_a_slow_consumer_pauses_a_generator_job_and_break_stops_it(run):
    yielded_count, running_count = run("""
        let stats;
        for await (const _ of pool.submitGenerator("count_forever")) {
            await sleep(1000);
            stats = await pool.stats();
            break;
        }
        await pool.submit("echo", 1); // It needs the only worker.
        return [stats.workers[0].progress.done, stats.running];
    """)
    assert yielded_count <= 2048
    assert running_count == 1


@pytest.mark.parametrize(
    "stream", ["stream('spin_if_true', [0, 1])", "submitGenerator('generate', '0', 'spin()')"]
)
def test_an_abort_rejects_a_pending_read_and_frees_the_worker(run, stream):
    assert run(f"""
        const controller = new AbortController();
        const stream = pool.options({{ signal: controller.signal }}).{stream};
        const first = await stream.next();
        setTimeout(() => controller.abort("aborted"), 100);
        return [first.value, await failure(stream.next()), await pool.submit("echo", 1)];
    """) == [0, "aborted", 1]


def test_a_state_worker_comes_from_a_class_and_tells_of_a_command_that_an_abort_came_too_late_for(run):
    assert run("""
        const counter = await python.stateWorker("jobs.py", { className: "Counter", args: [10] });
        const stop = new AbortController();
        const stoppable = counter.options({ signal: stop.signal, onProgress: () => stop.abort() });
        const outcomes = [await stoppable.call("add", 1), stop.signal.aborted];
        const early = new AbortController();
        counter.call("add", 2);
        const waiting = failure(counter.options({ signal: early.signal }).call("add", 100));
        early.abort("enough");
        outcomes.push(await waiting, await counter.call("read"));
        await counter.close();
        await counter.close();
        return [...outcomes, await failure(counter.call("read"))];
    """) == [11, True, "enough", 13, "Closed: It has been closed"]


def test_a_state_worker_comes_from_a_script_and_ends_when_it_is_dropped(tab, run):
    before = tab.workers
    assert run("""
        self.box = await python.stateWorker("script.py", { maxWorkers: 1 });
        box.call("put", { a: 1 });
        return box.call("get");
    """) == {"a": 1}
    [worker] = [each for each in tab.workers if each not in before]

    with worker.expect_event("close", timeout=60_000):
        run("delete self.box")
        tab.request_gc()


def test_calls_travel_in_batches_and_leave_nothing_behind(tab, run):
    [host] = [worker for worker in tab.workers if "host.mjs" in worker.url]
    host.evaluate("""() => {
        self.messages = 0;
        addEventListener("message", () => messages++);
    }""")
    burst = """
        const { signal } = new AbortController();
        const watched = pool.options({ signal, onProgress() {} });
        const one = (_, n) => [watched.submit("echo", Int8Array.of(n)), failure(pool.submit("spill", n))];
        await Promise.all(Array.from({ length: 100 }, one).flat());
        return (await python.pool("census.py").catch((error) => error)).message;
    """
    before, after = ([int(count) for count in run(burst).split()] for _ in range(2))

    assert host.evaluate("messages") == 4
    assert after == pytest.approx(before, abs=20)  # Promises and proxies. Fetching the census makes a few.


def test_stats_are_plain_objects(run):
    stats = run("await pool.start(); return pool.stats()")
    assert (stats["running"], [worker["state"] for worker in stats["workers"]]) == (0, ["idle"])


def test_terminating_python_rejects_what_is_unfinished_and_ends_every_worker(tab, run):
    assert run("""
        const spinning = pool.options({ onProgress: python.terminate }).submit("spin");
        return [await failure(spinning), await failure(pool.submit("echo", 1))];
    """) == ["Terminated: Python was terminated", "Closed: Python has ended, and takes no more calls"]
    for worker in tab.workers:
        if worker in tab.workers:
            with worker.expect_event("close", timeout=60_000):
                pass
