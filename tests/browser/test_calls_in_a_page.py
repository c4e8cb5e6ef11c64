"""JavaScript values, blocking and progress bars."""

import pytest
from caller import Caller
from playwright.sync_api import expect


@pytest.fixture(scope="module", autouse=True)
def running_pool(caller):
    caller.run("""
        from pyodide.code import run_js
        pool = aw.Pool(1)
        await pool.start()
    """)


@pytest.mark.parametrize(
    ("source", "arrives_as"),
    [
        ("({a: [1, 2.5, 'x', true], b: {c: null}})", "{'a': [1, 2.5, 'x', True], 'b': {'c': None}}"),
        ("new Map([[1, new Set([2])]])", "{1: {2}}"),
        ("new Uint8Array([104, 105])", "b'hi'"),
        ("new Uint8Array([104, 105]).buffer", "b'hi'"),
        ("new Float64Array([0.5])", "array('d', [0.5])"),
    ],
)
def test_plain_javascript_data_arrives_as_python_data(caller, source, arrives_as):
    assert caller.run(f"await pool.submit(repr, run_js({source!r}))") == arrives_as


@pytest.mark.parametrize(
    ("source", "named"),
    [("document.body", "HTMLBodyElement"), ("() => 1", "Function"), ("({deep: [new WeakMap()]})", "WeakMap")],
)
def test_any_other_javascript_value_fails_that_call_alone(caller, source, named):
    (kind, message), after = caller.run(
        f"await error_of(pool.submit(repr, run_js({source!r}))), await pool.submit(abs, -1)"
    )

    assert (kind, after) == ("SerializationError", 1)
    assert f"JavaScript {named}" in message


def test_result_blocks_through_jspi(caller):
    assert caller.run("""
        with aw.Pool(1) as blocking:
            values = blocking.submit(abs, -7).then(str).result(), list(blocking.stream(abs, [-1, -2]))
        values
    """) == ("7", [1, 2])


def test_without_jspi_result_fails_immediately_and_await_works(page, serve, served):
    page.add_init_script("delete WebAssembly.Suspending; delete WebAssembly.promising")

    message, was_done, value = Caller(page, serve(served)).run("""
        async with aw.Pool(1) as pool:
            job = pool.submit(abs, -7)
            try:
                job.result()
            except RuntimeError as error:
                outcome = str(error), job.done(), await job
        outcome
    """)
    assert "await" in message
    assert (was_done, value) == (False, 7)


@pytest.mark.parametrize("ending", ["pool.resume(); await mapping", "mapping.cancel(); pool.resume()"])
def test_a_progress_element_is_on_the_page_until_the_map_ends(caller, ending):
    bar = caller.page.locator("progress")

    caller.run("await pool.pause(); mapping = pool.map(abs, range(5), progress=True)")
    expect(bar).to_be_visible()
    expect(bar).to_have_attribute("max", "5")
    caller.run(ending)
    expect(bar).to_have_count(0)


def test_the_pages_own_progress_element_is_filled_and_kept(caller):
    assert caller.run("""
        holder = js.document.createElement("div")
        bar = holder.appendChild(js.document.createElement("progress"))
        await pool.map(abs, range(5), progress=bar)
        bar.value, bar.max, holder.contains(bar)
    """) == (5, 5, True)
