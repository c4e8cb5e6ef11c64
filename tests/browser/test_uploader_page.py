"""The uploader page, against the receipts of its endpoint."""

import gzip
import hashlib
import json
import math
import random
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from tools.static_server import static_server

NAMES = ["<img src=x onerror=alert(1)>.txt", "Ünï & 50% #1?.bin", *(f"photo-{n}.raw" for n in range(5))]
FILES = {name: random.Random(name).randbytes(20_000) for name in NAMES} | {"empty": b""}
DROP = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


def choose_files(page, files):
    chosen = [{"name": name, "mimeType": "text/plain", "buffer": content} for name, content in files.items()]
    page.locator("#files").set_input_files(chosen)


class UploadInterceptor:
    """Holds a page's uploads, so that the test decides when each proceeds."""

    def __init__(self, page, allowed_count=0):
        self._page, self._allowed_count, self._routes = page, allowed_count, []
        page.route("**/uploads?*", self._handle_route)

    def _handle_route(self, route):
        self._routes.append(route)
        if self._allowed_count:
            self._allowed_count -= 1
            self._routes.pop().continue_()

    def wait_for_request(self):
        while not self._routes:
            self._page.wait_for_timeout(50)

    def take_request(self):
        self.wait_for_request()
        return self._routes.pop(0)

    def abort_all(self):
        while self._routes:
            self.take_request().abort()

    def allow_all(self):
        self._allowed_count = math.inf
        while self._routes:
            self.take_request().continue_()


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()


def check_receipts(page, files):
    """The endpoint has each file once, and after them a manifest that lists them."""
    expect(page.locator("#batches h3")).to_contain_text("Manifest uploaded")
    *receipts, last = page.evaluate("fetch('uploads').then((response) => response.json())")["receipts"]
    expected = [{"name": name, "sha256": hash_bytes(content)} for name, content in files.items()]
    assert sorted(receipts, key=str) == sorted(expected, key=str)
    assert last == {"name": "manifest.json", "sha256": hash_bytes(json.dumps(expected).encode())}


def test_dropped_files_all_arrive_through_a_reload_and_with_a_second_tab(watched_page):
    with watched_page("uploader.html", uploads=True) as first:
        uploads = UploadInterceptor(first, allowed_count=2)
        first.evaluate(DROP, [[name, list(content)] for name, content in FILES.items()])
        expect(first.get_by_role("status")).to_have_text("Uploaded 2 of 8.")
        uploads.wait_for_request()

        first.reload()
        uploads.abort_all()  # Those were the old page's.
        uploads.wait_for_request()
        expect(first.get_by_role("status")).to_have_text("Uploaded 2 of 8.")
        with first.context.expect_page() as opened:
            first.get_by_role("link", name="open a second tab").click()
        second = opened.value
        expect(first.locator("#elsewhere")).not_to_have_text("0")
        uploads.allow_all()

        for page in first, second:
            expect(page.get_by_role("status")).to_have_text("Uploaded 8 of 8.")
            assert page.locator("#batches code").all_inner_texts() == list(FILES)
        check_receipts(first, FILES)
        assert first.evaluate("caches.open('uploader-files').then((cache) => cache.keys())") == []
        assert int(first.locator("#here").inner_text()) > 2
        assert first.locator("#here").inner_text() == second.locator("#elsewhere").inner_text()

        second.get_by_role("button", name="Remove all").click()
        expect(first.get_by_role("status")).to_have_text("No files yet.")


def test_an_outage_is_retried_automatically_and_a_refusal_on_request(page, site):
    files = {"notes.txt": b"tide " * 1000, "log.txt": b"ebb"}
    with static_server(site, uploads=True) as url:
        uploads = UploadInterceptor(page)
        page.goto(f"{url}/uploader.html")
        choose_files(page, files | {"film.mov": bytes(10**7 + 1)})
        expect(page.locator("#refused")).to_contain_text(
            "film.mov was not added. This page takes files of up"
        )

        uploads.take_request().abort()
        for _ in files:
            uploads.take_request().fulfill(status=403)
        expect(page.get_by_role("status")).to_have_text("Uploaded 0 of 2. 2 failed.")
        expect(page.locator("#batches")).to_contain_text("The endpoint answered HTTP 403")

        uploads.allow_all()
        page.get_by_role("button", name="Retry failed").click()
        expect(page.get_by_role("status")).to_have_text("Uploaded 2 of 2.")
        check_receipts(page, files)


def test_on_a_static_host_the_page_shows_an_alert_and_files_wait(page, serve, site):
    page.set_viewport_size({"width": 340, "height": 800})
    page.goto(f"{serve(site)}/uploader.html")
    expect(page.get_by_role("alert")).to_contain_text("This host has no upload endpoint.")

    page.get_by_role("button", name="Add sample files").click()

    expect(page.locator("#waiting")).to_have_text("24")
    assert page.evaluate("document.documentElement.scrollWidth") == 340


@pytest.mark.parametrize("body", [b"", b"no gzip", gzip.compress(b"another file", mtime=0)], ids=len)
def test_the_endpoint_refuses_a_damaged_file(tmp_path, body):
    query = f"id=1&name=a&sha256={hash_bytes(b'the file')}"
    with static_server(tmp_path, uploads=True) as url, pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(urllib.request.Request(f"{url}/uploads?{query}", body, method="PUT"))
