"""Whole pages that use anyworker.mjs: the manual's, the examples, and how they may be hosted."""

import gzip
import re
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest
from caller import lay_out_module
from playwright.sync_api import expect

BOOT_MS = 150_000
# CPU time, since on a busy machine the clock also runs while the page's thread waits for a core.
CLOCK = "ThreadTime"
LOAD_IN_THE_PAGE = "async () => void (await (await import('./pyodide/pyodide.mjs')).loadPyodide())"


def read_manual_files(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "javascript.md").read_text()
    first_blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", manual, re.DOTALL)))
    return {"index.html": first_blocks["html"], "jobs.py": first_blocks["python"]}


def requests_of(page):
    urls = []
    page.context.on("request", lambda request: request.url.startswith("blob:") or urls.append(request.url))
    return urls


def busy_seconds(page):
    """Gives a function that tells how long the page's own thread has worked so far."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    return lambda: {it["name"]: it["value"] for it in session.send("Performance.getMetrics")["metrics"]}[
        CLOCK
    ]


def test_the_manuals_page_works_under_a_sub_path_in_under_450_kb(page, site, serve, tmp_path, pytestconfig):
    files = read_manual_files(pytestconfig)
    lay_out_module(tmp_path / "some" / "app", site, files)
    home, requested = f"{serve(tmp_path)}/some/app/", requests_of(page)

    page.goto(home)

    promised = re.search(r"; // (.*)", files["index.html"])[1]
    expect(page.locator("output")).to_have_text(promised, timeout=BOOT_MS)
    assert [url for url in requested if not url.startswith(home) and "favicon" not in url] == []
    paths = {tmp_path / urlsplit(url).path[1:] for url in requested}
    wheels = [path for path in paths if path.suffix == ".whl"]
    scripts = [path for path in paths if path.suffix == ".mjs" and path.parent.name != "pyodide"]
    assert sorted(wheel.name.split("-")[0] for wheel in wheels) == ["anyworker_pools", "cloudpickle"]
    sizes = [it.stat().st_size for it in wheels] + [len(gzip.compress(it.read_bytes())) for it in scripts]
    print(sum(sizes), "bytes beyond Pyodide")
    assert sum(sizes) < 450_000


def test_the_module_pyodide_and_the_whole_wheel_may_be_on_another_origin(page, site, serve, tmp_path):
    (tmp_path / "jobs.py").write_text("from anyworker import Queue\ndef name(): return Queue.__name__")
    other, home = serve(site, {"Access-Control-Allow-Origin": "*"}), serve(tmp_path)
    [wheel] = site.glob("pyodide/anyworker-*.whl")
    requested = requests_of(page)
    page.goto(home)

    name = page.evaluate(f"""async () => {{
        const {{ load }} = await import("{other}/anyworker.mjs");
        const pyodide = "{other}/pyodide/";
        const python = await load({{ pyodide, packages: [pyodide + "{wheel.name}"] }});
        return (await python.pool("jobs.py")).submit("name");
    }}""")

    assert name == "Queue"
    assert [url for url in requested if not url.startswith((other, home)) or "_pools" in url] == []


@pytest.mark.parametrize(
    ("pattern", "response", "cause"),
    [
        (
            "**/host.mjs*",
            {"body": "Promise.missingFunction();", "content_type": "text/javascript"},
            "Promise.missingFunction is not a function",
        ),
        ("**/pyodide.asm.wasm", {"status": 503}, "pyodide.asm.wasm did not load"),
        ("**/pyodide.asm.wasm", {"body": "<html>", "content_type": "text/html"}, "MIME type"),
    ],
)
def test_a_startup_failure_is_reported_with_its_cause(page, site, serve, tmp_path, pattern, response, cause):
    page.context.route(pattern, lambda route: route.fulfill(**response))
    page.goto(serve(lay_out_module(tmp_path, site, {"index.html": "<!doctype html>"})))

    error = page.evaluate("""async () => {
        const { load } = await import("./anyworker.mjs");
        const timeout = new Promise((resolve) => setTimeout(resolve, 20_000, "timed out"));
        return Promise.race([load({ pyodide: "pyodide/" }).catch(String), timeout]);
    }""")

    assert error.startswith("StartupError: ")
    assert cause in error


def test_the_one_script_page_loads_off_its_thread_counts_and_stops(watched_page):
    with watched_page("primes.html") as page:
        busy = busy_seconds(page)
        started = busy()
        output = page.locator("output")
        page.wait_for_function("!document.querySelector('#count').disabled", polling=200, timeout=BOOT_MS)
        ours = busy() - started

        page.get_by_label("Primes below").fill("1000")
        page.get_by_role("button", name="Count").click()
        expect(output).to_have_text("168 primes")
        assert page.locator("progress").evaluate("bar => bar.value") == 1

        page.get_by_label("Primes below").fill("1000000000")
        page.get_by_role("button", name="Count").click()
        expect(output).to_have_text("Counting…")
        page.get_by_role("button", name="Stop").click()
        expect(output).to_have_text("Stopped")

        started = busy()
        page.evaluate(LOAD_IN_THE_PAGE)
        plain = busy() - started
        print(f"The page's thread worked {ours:.3f} s, against {plain:.3f} s for a plain load")
        assert ours < plain / 4


def test_the_vite_example_builds_and_runs(page, site, serve, tmp_path, pytestconfig):
    root, example = pytestconfig.rootpath, tmp_path / "examples" / "vite"
    shutil.copytree(
        root / "examples/vite", example, ignore=shutil.ignore_patterns("dist", "node_modules", "public")
    )
    shutil.copytree(root / "web", tmp_path / "web")
    shutil.copytree(site / "pyodide", example / "public" / "pyodide")
    for command in "install --prefer-offline --no-audit --no-fund --ignore-scripts", "run build":
        subprocess.run(["npm", *command.split()], cwd=example, check=True)

    page.goto(f"{serve(example)}/dist/")
    page.get_by_label("Text").fill("ebb flow ebb", timeout=BOOT_MS)

    expect(page.locator("output")).to_have_text('{"ebb":2,"flow":1}', timeout=BOOT_MS)
