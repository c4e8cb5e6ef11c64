"""Drive WebKitGTK's MiniBrowser through Selenium, on a virtual screen: it has no headless mode."""

import contextlib
import os
import shutil
import subprocess
import time

from pytest_pyodide.runner import _SeleniumBaseRunner
from selenium.webdriver import WebKitGTK, WebKitGTKOptions, WebKitGTKService

from tests.browser.suite_page import SECONDS_PER_PAGE

# WebDriver has no console to listen to, so the page keeps its output until it is asked.
START_PYTEST = """
const decoder = new TextDecoder();
const state = (window.pytestState = { output: [], outcome: null });
const write = (bytes) => {
    state.output.push(decoder.decode(bytes, { stream: true }));
    return bytes.length;
};
pyodide.setStdout({ write });
pyodide.setStderr({ write });
const report = (outcome) => (state.outcome = String(outcome));
setTimeout(() => pyodide.runPythonAsync(arguments[0]).then(report, report));
"""
NEWS = "return [pytestState.output.splice(0).join(''), pytestState.outcome]"


@contextlib.contextmanager
def virtual_screen():
    """Yields its DISPLAY."""
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE) as server:
        try:
            yield f":{int(server.stdout.readline())}"
        finally:
            server.terminate()


class WebKitRunner(_SeleniumBaseRunner):
    """A new browser, with one page."""

    browser = "safari"
    script_timeout = 120

    def __init__(self, display, port):
        self._display = display
        super().__init__(server_port=port)

    def get_driver(self, jspi=False):
        if not (executable := shutil.which("WebKitWebDriver")):
            raise FileNotFoundError("No WebKitWebDriver. On Debian: sudo apt-get install webkit2gtk-driver")
        environment = os.environ | {"DISPLAY": self._display, "GDK_BACKEND": "x11"}
        service = WebKitGTKService(executable, service_args=["--host=127.0.0.1"], env=environment)
        return WebKitGTK(WebKitGTKOptions(), service)

    def run_python(self, code):
        self.driver.execute_script(START_PYTEST, code)
        deadline = time.monotonic() + SECONDS_PER_PAGE
        while time.monotonic() < deadline:
            output, outcome = self.driver.execute_script(NEWS)
            print(output, end="", flush=True)
            if outcome:
                return outcome
            time.sleep(0.25)
        return f"still running after {SECONDS_PER_PAGE:g} s"
