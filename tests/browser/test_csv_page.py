"""The CSV page, against the same example run as a script on CPython."""

import pytest
from example_scripts import EXAMPLES, run_script
from playwright.sync_api import expect

RECORD_PARTIAL_COUNTS = """() => {
    window.partialCounts = [];
    const body = document.querySelector("tbody");
    const record = () => partialCounts.push(body.rows[0].cells[1].textContent);
    new MutationObserver(record).observe(body, { childList: true });
}"""


@pytest.fixture(scope="module")
def csv_page(watched_page):
    with watched_page("csv.html", viewport={"width": 360, "height": 740}) as page:
        expect(page.locator("#sample")).to_be_enabled()
        yield page


def download_summary(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the summary").click(timeout=120_000)
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_the_sample_shows_partial_results_and_gives_the_scripts_output(csv_page, tmp_path):
    csv_page.evaluate(RECORD_PARTIAL_COUNTS)
    csv_page.get_by_role("button", name="Generate a sample").click()
    run_script(EXAMPLES / "csv_summary.py", "sample.csv", "--sample", 150_000, cwd=tmp_path)

    name, content = download_summary(csv_page)

    assert content == (tmp_path / name).read_bytes()
    counts = [int(text.replace(",", "")) for text in csv_page.evaluate("partialCounts")]
    assert 0 < counts[0] < counts[-1] == 150_000
    assert csv_page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_chosen_file_in_another_encoding_is_rejected_until_the_option_is_set(csv_page, tmp_path):
    path = tmp_path / "größen.csv"
    path.write_bytes('<b>Größe</b>;Ort\r\n1.5;"Köln;\r\nSüd"\r\n\r\n;Bonn\r\n4;\r\n'.encode("cp1252"))
    run_script(EXAMPLES / "csv_summary.py", path, "--encoding", "windows-1252", cwd=tmp_path)

    csv_page.locator("#file").set_input_files(path)
    expect(csv_page.get_by_role("status")).to_contain_text("größen.csv: The file is not valid utf-8")
    expect(csv_page.locator("#download")).to_be_hidden()
    csv_page.locator("#encoding").select_option("windows-1252")
    name, content = download_summary(csv_page)

    assert content == (tmp_path / name).read_bytes()
    expect(csv_page.locator("tbody code")).to_have_text(["<b>Größe</b>", "Ort"])
