"""The example in examples/pyscript/."""

from playwright.sync_api import expect


def count_primes(page):
    expect(page.locator("output")).to_have_text("Ready.")
    with page.expect_worker():
        page.get_by_role("button", name="Count").click()
    expect(page.locator("output")).to_have_text("There are 664,579 primes below 10,000,000.")
    expect(page.locator("progress")).to_have_js_property("position", 1)


def test_a_pyscript_page_counts_on_a_pool_on_the_first_visit_and_the_next(watched_page):
    with watched_page("examples/pyscript/") as page:
        count_primes(page)
        page.reload()  # PyScript now starts Pyodide from a lock file that it has cached.
        count_primes(page)
