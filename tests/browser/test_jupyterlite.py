"""In a real JupyterLite, whose kernel is a Web Worker and whose files are on a drive of its own."""

import ast
import re

import pytest
from playwright.sync_api import expect

from tools.static_server import static_server

HAS_KERNEL = "() => !!window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
RUN_CELL = """async (code) => {
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    const request = kernel.requestExecute({ code });
    let shown = "None";
    request.onIOPub = ({ content }) => (shown = content.data?.["text/plain"] ?? shown);
    const { content } = await request.done;
    if (content.status !== "ok") throw new Error(`${content.ename}: ${content.evalue}`);
    return shown;
}"""
SAVE = """([path, content]) =>
    jupyterapp.serviceManager.contents.save(path, { type: "file", format: "text", content })"""
READ = """async (path) => {
    const { format, content } = await jupyterapp.serviceManager.contents.get(path, { content: true });
    return format === "base64" ? new TextDecoder().decode(Uint8Array.fromBase64(content)) : content;
}"""

may_start_the_kernel = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def lab(browser, pytestconfig):
    """One page for all the tests, since the kernel is slow to start. It must ask no other host."""
    site = pytestconfig.rootpath / ".build" / "notebook-site"
    with static_server(site) as url, browser.new_context() as context:
        elsewhere = []
        context.on("request", lambda request: url in request.url or elsewhere.append(request.url))
        page = context.new_page()
        page.goto(f"{url}/lab/index.html?path=sweep.ipynb")
        page.wait_for_function(HAS_KERNEL, timeout=0)
        run(page, "None")  # The status bar cannot be trusted to say when a slow start is over.
        yield page
        assert elsewhere == []


def run(lab, code):
    return ast.literal_eval(lab.evaluate(RUN_CELL, code))


@may_start_the_kernel
def test_the_sweep_notebook_runs_in_workers_and_shows_a_bar_and_a_plot(lab):
    started = []
    lab.on("worker", lambda worker: started.append(worker.url))

    lab.get_by_role("menuitem", name="Run", exact=True).click()
    lab.get_by_text("Run All Cells", exact=True).click()

    outputs = lab.locator(".jp-OutputArea-output")
    plot = outputs.locator("img")
    expect(plot).to_be_visible(timeout=150_000)
    expect(plot).to_have_js_property("naturalWidth", 570)
    assert plot.get_attribute("src").count("circle") == 16
    expect(outputs.locator("progress")).to_have_js_property("position", 1)
    done = ast.literal_eval(re.search(r"each worker: (.*)", "\n".join(outputs.all_text_contents()))[1])
    assert sum(done) == 16
    assert len(started) >= len(done)
    assert run(lab, "shares[7] == escaped_share(jobs[7])")


@may_start_the_kernel
def test_running_workers_get_modules_that_are_saved_in_the_editor(lab):
    run(lab, "import anyworker as aw; pool = aw.Pool(1); await pool.start(); None")
    assert run(lab, "await pool.submit(lambda: __import__('os').getcwd())") == "/drive"

    lab.evaluate(SAVE, ["new.py", "VALUE = 'new'"])
    lab.evaluate(SAVE, ["edited.py", "VALUE = 'old'"])
    assert run(lab, "await pool.submit(lambda: __import__('new').VALUE)") == "new"

    lab.evaluate(SAVE, ["edited.py", "VALUE = 'edited'"])
    assert run(lab, "pool.submit(lambda: __import__('edited').VALUE).result()") == "edited"


@may_start_the_kernel
def test_jobs_read_and_write_the_files_beside_the_notebook(lab):
    lab.evaluate(SAVE, ["input.csv", "a,é\n"])
    run(
        lab,
        """
from pathlib import Path
import anyworker as aw

def convert():
    Path("results").mkdir()
    Path("input.csv").rename("results/input.csv")
    Path("results/output.csv").write_text(Path("results/input.csv").read_text().upper())
    with open("results/input.csv", "a") as file:
        file.write("done")

async with aw.Pool(1) as own:
    await own.submit(convert)
""",
    )

    assert lab.evaluate(READ, "results/output.csv") == "A,É\n"
    assert lab.evaluate(READ, "results/input.csv") == "a,é\ndone"
    assert not run(lab, "Path('input.csv').exists()")
