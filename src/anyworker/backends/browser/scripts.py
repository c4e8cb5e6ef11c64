"""Starting a worker from a script in the wheel, or from the copy that the page serves."""

import posixpath
import re
from functools import cache
from pkgutil import get_data
from typing import Any

import js
from pyodide.ffi import JsException, to_js

from anyworker.backends.browser import page
from anyworker.backends.browser.page import IN_NODE, WORKER_URL_SETTING

POOL_SCRIPT = "backends/browser/worker.mjs"
_RELATIVE_IMPORT = re.compile(r'(?<= from ")\.[^"]+')


def start_worker(script: str = POOL_SCRIPT, name: str = "anyworker") -> Any:
    """`script` is a path in the package. Raises `JsException` if no worker can start."""
    if problem := _describe_unsupported_host(script):
        raise JsException("NotSupportedError", problem)
    if IN_NODE:
        return _start_node_worker(name)
    return js.Worker.new(_get_served_url(script) or create_blob_url(script), type="module", name=name)


def _start_node_worker(name: str) -> Any:
    """Returns a port, since that has a Web Worker's interface for messages. `thread` is the worker itself."""
    channel = js.MessageChannel.new()
    url = js.URL.new(f"data:text/javascript,{js.encodeURIComponent(_read_script(POOL_SCRIPT))}")
    thread = page.import_node_module("worker_threads").Worker.new(
        url, name=name, workerData=channel.port2, transferList=js.Array.of(channel.port2)
    )
    port = channel.port1
    port.thread, port.terminate = thread, thread.terminate.bind(thread)
    thread.on("error", js.Reflect.set.bind(None, port, "error"))  # An "exit" event follows.
    return port


def _describe_unsupported_host(script: str) -> str | None:
    if IN_NODE and script != POOL_SCRIPT:
        return "could not start (under Node.js, only the store memory:// is available)"
    if IN_NODE and not hasattr(js.process, "getBuiltinModule"):
        return f"could not start (it needs Node.js 20.16, 22.3 or later, not {js.process.version})"
    if not IN_NODE and not hasattr(js, "Worker"):
        return (
            "could not start (the caller has no Worker constructor, as in a SharedWorker or a service worker)"
        )
    return None


def describe_load_failure(script: str = POOL_SCRIPT) -> str:
    """Browsers report no cause."""
    if problem := _describe_unsupported_host(script):
        return problem
    hint = "" if script == POOL_SCRIPT else "; beside it, copy anyworker/stores/ to anyworker-stores/"
    if url := _get_served_url(script):
        advice = f"{WORKER_URL_SETTING} must name a file of the page's origin{hint}"
        return f"could not be loaded from {url} ({advice})"
    return (
        "could not be loaded (if the page's Content-Security-Policy forbids blob: workers, serve a copy of "
        f"anyworker/{POOL_SCRIPT} and set {WORKER_URL_SETTING} to its URL{hint})"
    )


def _get_served_url(script: str) -> str | None:
    url = page.get_served_worker_url()
    return url if not url or script == POOL_SCRIPT else str(js.URL.new(f"anyworker-{script}", url).href)


def _read_script(script: str) -> str:
    return (get_data("anyworker", script) or b"").decode()


@cache
def create_blob_url(script: str) -> str:
    """A blob URL cannot resolve relative imports, so each module that it imports becomes a blob too."""
    directory = posixpath.dirname(script)
    source = _RELATIVE_IMPORT.sub(
        lambda path: create_blob_url(posixpath.normpath(f"{directory}/{path[0]}")), _read_script(script)
    )
    return str(js.URL.createObjectURL(js.Blob.new(to_js([source]), type="text/javascript")))
