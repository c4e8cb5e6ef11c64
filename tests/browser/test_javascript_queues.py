"""Queues, workers and buses through anyworker.mjs, under a strict policy."""

import re

import pytest
from caller import lay_out_module
from playwright.sync_api import expect

from anyworker.server.access import Keeper
from tools.manager_server import TOKEN, ManagerServer
from tools.static_server import static_server

TASKS = """
import asyncio
from dataclasses import dataclass
from datetime import date
import anyworker as aw

queue = aw.Queue("tasks")
alias = queue

@dataclass
class Receipt:
    day: date
    content: bytes

@queue.task
def create_receipt(day: date, content: bytes) -> Receipt:
    return Receipt(day.replace(year=day.year + 1), content[::-1])

@queue.task(attempts=2, backoff=0)
def invert(number: int) -> float:
    return 1 / number

@queue.task
async def report_and_block():
    aw.progress(1, 2, "half")
    await asyncio.Event().wait()

@queue.workflow
async def echo_signal():
    return await aw.wait_for_signal("reply")
"""
TWO_QUEUES = """
import anyworker as aw

first, second = aw.Queue("first"), aw.Queue("second")

@first.task(name="get_name")
def get_first_name(): return "first"

@second.task(name="get_name")
def get_second_name(): return "second"
"""
FILES = {
    "index.html": "<!doctype html>",
    "shop.html": "<!doctype html><progress></progress><button>Approve</button><output></output>"
    '<script type="module" src="shop.mjs"></script>',
    "tasks.py": TASKS,
    "two_queues.py": TWO_QUEUES,
    "no_tasks.py": "import anyworker as aw\nqueue = aw.Queue()",
}
POLICY = "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; connect-src 'self' ws://127.0.0.1:*"
LOAD = """async (options) => {
    const { load } = await import("./anyworker.mjs");
    self.python = await load({ pyodide: "pyodide/", workerUrl: "anyworker-worker.mjs", ...options });
    self.captureError = (promise) => promise.then((value) => `resolved with ${value}`, String);
}"""


@pytest.fixture(scope="module")
def directory(site, tmp_path_factory, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "javascript.md").read_text()
    manual = manual.replace("const job =", "const job = self.job =")
    manual_files = dict(re.findall(r'(?:"|// )(shop\.\w+)"*\n(.*?)```', manual, re.DOTALL))
    directory = lay_out_module(tmp_path_factory.mktemp("queues"), site, FILES | manual_files)
    (directory / "anyworker-stores").symlink_to(site / "anyworker-stores")
    return directory


@pytest.fixture(scope="module")
def url(directory):
    with static_server(directory, {"Content-Security-Policy": POLICY}) as url:
        yield url


@pytest.fixture(scope="module")
def context(browser):
    with browser.new_context() as context:
        yield context


def open_tab(context, url, **load_options):
    page = context.new_page()
    page.on("console", lambda message: print(message.text))
    page.goto(url)
    page.evaluate(LOAD, load_options)
    return page


def evaluate(page, code):
    return page.evaluate(f"async () => {{{code}}}")


@pytest.fixture(scope="module")
def tab(context, url):
    """It runs tasks.py on IndexedDB. `queue` is that file's queue."""
    page = open_tab(context, url)
    evaluate(page, "self.queue = (await python.worker('tasks.py')).queue")
    return page


@pytest.fixture
def run(tab):
    return lambda code: evaluate(tab, code)


@pytest.fixture(scope="module")
def manager(url, tmp_path_factory):
    with ManagerServer(tmp_path_factory.mktemp("manager"), origins=[url]) as manager:
        yield manager


@pytest.fixture(scope="module")
def other_tab(context, url, manager):
    """Its default store is the manager."""
    token = Keeper(TOKEN).sign(["add", "work", "signal", "publish", "subscribe"], 3600)
    return open_tab(context, url, store=manager.url, token=token)


def test_the_manuals_workflow_survives_a_reload(page, directory, serve):
    page.goto(f"{serve(directory)}/shop.html")
    expect(page.locator("progress")).to_have_js_property("value", 1)
    created_at = page.evaluate("job.createdAt")

    page.reload()
    expect(page.locator("progress")).to_have_js_property("value", 1)
    page.get_by_role("button").click()

    assert page.evaluate("[job.createdAt, job.progress.done]") == [created_at, 2]
    expect(page.locator("output")).to_have_text(
        re.findall(r"; // (.*)", (directory / "shop.mjs").read_text())[-1]
    )


def test_a_failed_download_of_the_queues_code_is_repeated_at_the_next_use(page, url):
    page.context.route("**/anyworker_queues-*", lambda route: route.fulfill(status=503), times=1)
    requested = []
    page.context.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    page.evaluate(LOAD, {})

    error, counts = evaluate(
        page,
        """
        const error = await captureError(python.queue());
        const [queue] = await Promise.all([python.queue(), python.bus()]);
        await queue.add("anything");
        return [error, await queue.counts()];
        """,
    )

    assert error.startswith("StartupError: Could not load the package anyworker-queues")
    assert counts["waiting"] == 1
    wheels = sorted(re.findall(r"/(\w+)-[^/\s]*\.whl", " ".join(requested)))
    assert wheels == ["anyworker_pools", "anyworker_queues", "anyworker_queues", "cloudpickle", "cronsim"]


def test_a_job_is_a_snapshot_with_its_options(run):
    job = run("""
        const queue = await python.queue("plain", { headers: { user: 7 }, keep: Infinity });
        const options = { id: "é/1", delay: 60, priority: 2, concurrencyKey: "key", headers: { trace: "a" } };
        await queue.add("resize", { sizes: [1, 2.5], image: Uint8Array.of(255) }, options);
        return structuredClone(await queue.get("é/1"));
    """)

    assert (job["dueAt"] - job["createdAt"]).total_seconds() == 60
    assert list(job["data"].pop("image")) == [255]
    expected = {"type": "resize", "state": "delayed", "data": {"sizes": [1, 2.5]}, "priority": 2}
    expected |= {"concurrencyKey": "key", "headers": {"user": 7, "trace": "a"}, "finishedAt": None}
    assert {name: job[name] for name in expected} == expected


def test_jobs_are_listed_cancelled_retried_and_removed(run):
    assert run("""
        const queue = await python.queue("managed");
        await Promise.all(["a", "b", "c"].map((id) => queue.add("idle", null, { id })));
        const listIds = async (...args) => (await queue.jobs(...args)).map(({ id }) => id).join("");
        return [
            await listIds("waiting", { after: "a", limit: 1 }),
            await queue.cancel("a"),
            await listIds("cancelled"),
            await queue.retry("a"),
            await queue.remove("b"),
            await queue.get("b"),
            (await queue.counts()).waiting,
        ];
    """) == ["b", True, "a", True, True, None, 2]


@pytest.mark.parametrize("source", ["queue", "(await python.queue('tasks'))"])
def test_a_tasks_arguments_and_result_have_their_stored_form(run, source):
    results = run(f"""
        const data = {{ day: "2030-01-02", content: Uint8Array.of(1, 255) }};
        const job = await {source}.add("create_receipt", data);
        const results = [await job.wait(), (await {source}.get(job.id)).value];
        return results.map(({{ day, content }}) => [day, ...content]);
    """)

    assert results == [["2031-01-02", 255, 1]] * 2


def test_a_task_fails_after_its_own_number_of_attempts(run):
    error, errors = run("""
        const job = await queue.add("invert", { number: 0 });
        return [await captureError(job.wait()), (await queue.get(job.id)).errors];
    """)

    assert re.match("JobFailed: .* ZeroDivisionError", error)
    assert len(errors) == 2


def test_a_wait_gets_earlier_progress_and_ends_with_a_cancellation(run):
    progress, error, was_cancelled = run("""
        const job = await queue.add("report_and_block");
        while (!(await queue.get(job.id)).progress);
        let outcome;
        const progress = await new Promise((onProgress) => (outcome = job.wait({ onProgress })));
        return [progress, ...(await Promise.all([captureError(outcome), job.cancel()]))];
    """)

    assert progress == {"done": 1, "total": 2, "message": "half"}
    assert error.startswith("Cancelled: ")
    assert was_cancelled


def test_aborting_a_wait_leaves_the_job_alone(run):
    assert run("""
        const job = await queue.add("echo_signal");
        const error = await job.wait({ signal: AbortSignal.timeout(50) }).catch(({ name }) => name);
        await queue.sendSignal(job.id, "reply", { isApproved: true });
        return [error, await job.wait(), await job.sendSignal("reply")];
    """) == ["TimeoutError", {"isApproved": True}, False]


def test_garbage_collection_ends_neither_a_wait_nor_a_worker(tab, run):
    run("""
        const job = await (await python.queue("tasks")).add("echo_signal", {}, { id: "dropped" });
        self.outcome = captureError(job.wait());
    """)

    tab.request_gc()

    assert run("await queue.sendSignal('dropped', 'reply', 5); return outcome") == "resolved with 5"


@pytest.mark.parametrize("source", ["python.queue('tasks')", "python.worker('tasks.py').then(stopWorker)"])
def test_closing_a_queue_ends_only_its_own_waits_and_calls(run, source):
    wait_error, call_error, result = run(f"""
        const stopWorker = (worker) => worker.stop().then(() => worker.queue);
        const closing = await {source};
        const job = await closing.add("echo_signal");
        const outcome = captureError(job.wait());
        await closing.counts();
        await closing.close();
        await queue.sendSignal(job.id, "reply", 1);
        return [await outcome, await captureError(closing.counts()), await (await queue.get(job.id)).wait()];
    """)

    assert (wait_error[:7], call_error[:7], result) == ("Closed:", "Closed:", 1)


def test_a_worker_runs_the_chosen_queue_until_it_is_stopped(run):
    assert run("""
        const worker = await python.worker("two_queues.py", { queue: "second", concurrency: 1 });
        const result = await (await worker.queue.add("get_name")).wait();
        worker.stop({ grace: 0 });
        await worker.join();
        const { id } = await worker.queue.add("get_name");
        return [result, (await worker.queue.get(id)).state];
    """) == ["second", "waiting"]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("python.queue({ name: 'a' })", "TypeError: name must be a string"),
        ("python.queue('a', { store: 'sqlite:///a.db' })", "ValueError: store must be a URL .*indexeddb://"),
        ("python.bus({ store: location.origin })", "ValueError: A manager needs a token"),
        ("python.worker('no_tasks.py')", "ValueError: no_tasks.py has no global aw.Queue with a task"),
        ("python.worker('two_queues.py')", r"ValueError: queue must name .*\['first', 'second'\]"),
        ("python.worker('missing.py')", "StartupError: Could not load .*missing.py: HTTP 404"),
        ("queue.add('invert', { number: 'x' })", "TypeError: .*number"),
        ("queue.add('invert', {})", "TypeError: .*number"),
        ("queue.add('invert', [1])", r"TypeError: data does not fit invert\(\): it must be an object"),
        ("queue.add('other', { at: new Date() })", r'SerializationError: .* the data of other at \["at"\]'),
        ("queue.add('other', [new Set()])", r"SerializationError: Cannot store data\[0\]"),
        ("queue.add('other', 1, { retries: 1 })", "TypeError: .*'retries'"),
        ("queue.add('other', 1, { signal: AbortSignal.abort() })", "AbortError"),
        ("python.bus().then((bus) => bus.subscribe(1))", "TypeError: pattern must be a string"),
    ],
)
def test_bad_input_is_named_in_a_rejection(run, call, expected):
    assert re.match(expected, run(f"return captureError({call})"))


def test_messages_reach_another_tab_in_order(run, other_tab):
    run("self.messages = await (await python.bus()).subscribe('cart:*')")

    evaluate(
        other_tab,
        """
        const bus = await python.bus({ store: "indexeddb://anyworker" });
        await bus.publish("user:1", "does not match");
        await Promise.all(Array.from({ length: 300 }, (_, index) => bus.publish("cart:7", index)));
        """,
    )

    assert run("""
        const received = [];
        for await (const message of messages) if (received.push(message) === 300) return received;
    """) == [{"channel": "cart:7", "data": index, "afterGap": False} for index in range(300)]


@pytest.mark.parametrize(
    ("action", "expected"),
    [("controller.abort('left')", "left"), ("messages.return()", True), ("bus.close()", True)],
)
def test_a_pending_read_ends_with_its_subscription(run, action, expected):
    outcome = run(f"""
        const [bus, controller] = [await python.bus(), new AbortController()];
        const messages = await bus.subscribe("silent", {{ signal: controller.signal }});
        const outcome = messages.next().then(({{ done }}) => done, String);
        await bus.publish("other");
        {action};
        return outcome;
    """)

    assert outcome == expected


def test_a_slow_subscriber_is_told_of_dropped_messages(run):
    assert run("""
        const bus = await python.bus({ buffer: 1, store: "memory://" });
        const messages = await bus.subscribe("count");
        for (const number of [1, 2, 3]) await bus.publish("count", number);
        for await (const { data, afterGap } of messages) if (data === 3) return afterGap;
    """)


def test_a_files_workflow_runs_through_the_manager_that_load_names(other_tab, manager):
    outcome = evaluate(
        other_tab,
        """
        const worker = await python.worker("tasks.py");
        const job = await (await python.queue("tasks")).add("echo_signal");
        await job.sendSignal("reply", "remote");
        return [worker.queue.store, await job.wait(), await worker.stop({ grace: 0 })];
        """,
    )

    assert outcome == [manager.url, "remote", None]


def test_a_message_goes_through_a_manager(run, other_tab, manager):
    evaluate(other_tab, "self.messages = await (await python.bus()).subscribe('news')")

    run(f"await (await python.bus({{ store: '{manager.url}', token: '{TOKEN}' }})).publish('news', [1])")

    assert evaluate(other_tab, "return (await messages.next()).value.data") == [1]


@pytest.mark.parametrize(
    "call",
    [
        "python.queue('a', { token: 'wrong' }).then((queue) => queue.add('a'))",
        "python.bus({ token: 'wrong' }).then((bus) => bus.subscribe('a'))",
        "python.queue().then((queue) => queue.remove('a'))",
    ],
)
def test_a_wrong_or_narrow_token_is_unauthorized(other_tab, call):
    assert evaluate(other_tab, f"return captureError({call})").startswith("Unauthorized: ")
