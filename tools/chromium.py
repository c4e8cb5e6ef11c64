"""Drive the Chromium on PATH, so that Playwright downloads no browser of its own."""

import contextlib
import shutil
import socket
from collections.abc import Iterator

from playwright.sync_api import Browser, BrowserContext, sync_playwright

# The shell opens a page for a tenth of the work, as it builds no window around it.
NAMES = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
QUIET_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def find_chromium() -> str:
    executable = next(filter(None, map(shutil.which, NAMES)), None)
    if executable is None:
        raise FileNotFoundError(f"None of {NAMES} is on PATH. On Debian: sudo apt-get install chromium")
    return executable


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=QUIET_FLAGS) as browser,
    ):
        yield browser


def open_profile(browser: Browser, directory: str, *flags: str) -> BrowserContext:
    """Another Chromium, whose storage is in `directory`. An ordinary context keeps its own in memory."""
    launch = browser.browser_type.launch_persistent_context
    return launch(directory, executable_path=find_chromium(), args=[*QUIET_FLAGS, *flags])


@contextlib.contextmanager
def freezable_context(browser: Browser) -> Iterator[BrowserContext]:
    """Another Chromium, on disk and without Playwright's pretence of focus, under which no tab freezes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags, kind = [*QUIET_FLAGS, f"--remote-debugging-port={port}"], browser.browser_type
    with (
        kind.launch(executable_path=find_chromium(), args=flags),
        kind.connect_over_cdp(f"http://127.0.0.1:{port}", no_defaults=True) as plain,
    ):
        yield plain.contexts[0]
