"""A page with Pyodide in it, for tests that need a page or a server of their own."""

import ast
import shutil
import textwrap
from pathlib import Path

HERE = Path(__file__).parent
SECONDS_PER_RUN = 90

PRELUDE = """
import js, os, pyodide_js, sys
from pathlib import Path
from pyodide.code import eval_code_async

async def error_of(awaitable):
    try:
        value = await awaitable
    except Exception as error:
        return type(error).__name__, str(error)
    raise AssertionError(f"expected a failure, got {value!r}")
"""
RUN = """([code, seconds]) => Promise.race([
    runPython(code),
    new Promise((_, fail) => setTimeout(fail, seconds * 1000, `still running after ${seconds} s`)),
])"""


def lay_out(folder, site, files=None):
    """Make a site of the caller's page, links to the built Pyodide, and `files`."""
    (folder / "pyodide").mkdir(parents=True)
    for path in (site / "pyodide").iterdir():
        (folder / "pyodide" / path.name).symlink_to(path)
    for name in "caller.html", "caller.mjs":
        shutil.copy(HERE / name, folder)
    for name, text in (files or {}).items():
        (folder / name).unlink(missing_ok=True)  # Never write through a link.
        (folder / name).write_text(text)
    return folder


def lay_out_module(folder, site, files):
    """The same, with the JavaScript module."""
    lay_out(folder, site, files)
    for name in "anyworker.mjs", "anyworker", "anyworker-worker.mjs":
        (folder / name).symlink_to(site / name)
    return folder


class Caller:
    def __init__(self, page, url, query="pyodide=./pyodide/", install="pyodide_js.loadPackage('anyworker')"):
        self.page = page
        page.on("console", lambda message: print(f"[console.{message.type}] {message.text}"))
        page.goto(f"{url}/caller.html?{query}")
        page.evaluate(RUN, [PRELUDE, SECONDS_PER_RUN])
        self.run(f"await {install}\nimport anyworker as aw")

    def run(self, code):
        """Run Python in `__main__`, and return the value of its last expression, which must be a literal."""
        code = f"repr(await eval_code_async({textwrap.dedent(code)!r}, globals()))"
        return ast.literal_eval(self.page.evaluate(RUN, [code, SECONDS_PER_RUN]))
