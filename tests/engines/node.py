"""Run the suite in Pyodide under Node.js, with the interface of a page's runner."""

import json
import subprocess
from pathlib import Path

from tests.browser.suite_page import ROOT, SECONDS_PER_PAGE


class NodeRunner:
    def __init__(self, _host, port):
        self.base_url = f"http://127.0.0.1:{port}"
        self._setup = []

    def run_js(self, code):
        self._setup.append(code)

    def load_package(self, packages):
        self.run_js(f"await pyodide.loadPackage({json.dumps(packages)});")

    def run_python(self, code):
        command = ["node", Path(__file__).with_name("node_suite.mjs"), ROOT / ".build/test-site/pyodide"]
        request = json.dumps({"setup": "\n".join(self._setup), "code": code})
        try:
            process = subprocess.run(
                command, input=request.encode(), stdout=subprocess.PIPE, timeout=SECONDS_PER_PAGE, check=False
            )
        except subprocess.TimeoutExpired as error:
            print(error.stdout.decode())
            return f"still running after {SECONDS_PER_PAGE:g} s"
        print(output := process.stdout.decode())
        return f"exited with code {process.returncode}" if process.returncode else output.splitlines()[-1]

    def quit(self):
        """The process has already ended."""
