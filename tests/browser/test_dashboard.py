"""The dashboard and the OpenAPI page of a manager that is mounted under a prefix."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import anyworker as aw
from anyworker.queue.client import create_token
from anyworker.server.access import Keeper
from tests.browser.dashboard_page import click, sign_in
from tools.manager_server import ONE_PER_PATH, TOKEN, ManagerServer

MARKUP = "<img src=x>a/b %2F ü"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ManagerServer(tmp_path_factory.mktemp("manager"), ONE_PER_PATH) as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}/{create_token()}"


@pytest.fixture
def page(page):
    """It must throw nothing, obey its content policy, and contact no other host."""
    problems = []
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request.url))
    yield page
    assert problems == []


def test_it_asks_for_an_admin_token_and_keeps_it_only_in_the_tab(page, url):
    sign_in(page, url, "wröng ☃")
    expect(page.locator("#error")).to_have_text("The token is wrong")
    sign_in(page, url, Keeper(TOKEN).sign(["add"], 600))
    expect(page.locator("#error")).to_contain_text("allows admin")
    sign_in(page, url)
    expect(page.get_by_text("No queue has jobs yet")).to_be_visible()
    assert "default-src 'none'" in page.reload().headers["content-security-policy"]
    expect(page.get_by_text("No queue has jobs yet")).to_be_visible()
    assert page.evaluate("[localStorage.length, document.cookie, location.search]") == [0, "", ""]
    click(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert TOKEN not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_job_is_followed_from_failure_through_retry_to_its_result_and_text_stays_text(page, url):
    is_fixed, may_finish = threading.Event(), threading.Event()

    def handle(job):
        if not is_fixed.is_set():
            raise ValueError(MARKUP)
        aw.progress(1, 4, MARKUP)
        may_finish.wait(120)
        return {"order": 2**63 + 1}

    worker, dialog = aw.Worker(), page.get_by_role("dialog")
    worker.register(MARKUP, handle)
    with aw.Queue(MARKUP, url, token=TOKEN) as queue, worker:
        queue.add(MARKUP, MARKUP, f"{MARKUP}\ud800", attempts=1).result()
        with ThreadPoolExecutor() as executor:  # This thread's event loop is Playwright's.
            executor.submit(worker.start, queue).result().result()
        sign_in(page, url)
        click(page, "1 failed")
        expect(page.locator("#jobs")).to_contain_text(f"ValueError: {MARKUP}")
        page.locator("#jobs button").click()
        expect(dialog.locator("pre")).to_contain_text([MARKUP, "in handle"])
        is_fixed.set()
        click(dialog, "Retry")
        expect(dialog).to_contain_text(f"1 of 4 · {MARKUP}")
        expect(page.locator("#workers .badge")).to_have_text(MARKUP)
        expect(page.locator("#workers button")).to_contain_text(MARKUP)
        may_finish.set()
        expect(dialog).to_contain_text(f'"order": {2**63 + 1}')
        expect(page.locator("figcaption")).to_contain_text(re.compile(r"peak (?!0/s)"))
        expect(page.locator("#workers")).to_contain_text("idle")
        assert page.locator("main img, dialog img").count() == 0


def test_jobs_are_paged_and_cancelled_and_a_queue_is_paused_in_a_narrow_window(page, url):
    page.set_viewport_size({"width": 340, "height": 700})
    with aw.Queue("q" * 200, url, token=TOKEN) as queue:
        queue.add_many("t" * 200, range(11), [f"job-{number}" for number in range(11)]).result()
        sign_in(page, url)
        click(page, "Pause")
        expect(page.get_by_text("paused")).to_be_visible()
        click(page, "Resume")
        expect(page.get_by_text("paused")).to_be_hidden()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        click(page, "Next")
        click(page, "job-10")
        click(page, "Cancel")
        click(page, "Close")
        expect(page.get_by_role("button", name="1 cancelled")).to_be_visible()
        assert queue.get("job-10").result().state == "cancelled"


def test_a_suspended_workflow_shows_its_progress_and_is_linked_from_its_child(page, url):
    dialog = page.get_by_role("dialog")
    with aw.Queue("q", url, token=TOKEN) as queue, aw.Worker() as worker:

        @queue.task
        def remind():
            pass

        @queue.workflow
        async def wait_for_approval():
            await remind.options(id="reminder", delay=3600).submit()

        worker.register_tasks(queue)
        wait_for_approval.options(id="order").enqueue().result()
        with ThreadPoolExecutor() as executor:
            executor.submit(worker.start).result().result()
        sign_in(page, url)
        click(page, "2 delayed")
        expect(page.locator("#jobs li")).to_contain_text([" · due ", "waiting for a signal or a child job"])
        expect(page.locator("#jobs progress")).to_have_count(1)
        page.locator("#jobs button").first.click()
        click(dialog, "order")
        expect(dialog).to_contain_text("waiting for a signal or a child job")


def test_the_tail_shows_matching_messages_and_outlives_a_restart(page, tmp_path):
    with ManagerServer(tmp_path) as server:
        sign_in(page, server.url)
        page.get_by_label("Channel pattern").fill("prod:(*")
        click(page, "Follow")
        expect(page.locator("#tail-status")).to_have_text("Following prod:(*")
        server.kill()
        expect(page.locator("#error")).to_have_text("The manager does not respond")
        expect(page.locator("#tail-status")).not_to_contain_text("Following")
        server.start()
        expect(page.locator("#tail-status")).to_contain_text("Following")
        with aw.Bus(server.url, token=TOKEN) as bus:
            bus.publish("test:(", 1)
            bus.publish(f"prod:({MARKUP}", MARKUP)
        expect(page.locator("#messages li")).to_have_text([re.compile(rf'prod:\({MARKUP}"{MARKUP}"')])
        expect(page.locator("#error")).to_be_hidden()


def test_the_openapi_page_works_offline(page, url):
    page.goto(f"{url}/docs")
    expect(page.get_by_text("Add Job")).to_be_visible()
