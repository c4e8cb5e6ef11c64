"""Pyodide's scripts and its compiled WebAssembly, kept by the caller so that workers need no network."""

import asyncio
from collections.abc import Callable
from typing import Any

import js
import pyodide_js
from pyodide.ffi import JsException, to_js

from anyworker.backends.browser import page
from anyworker.backends.browser.page import IN_NODE

RETRY_DELAYS_SECONDS = (0.2, 0.5, 1.0)
TIMEOUT_SECONDS = 120

_runtime: asyncio.Future[Any] | None = None


def get_index_url() -> str:
    return page.resolve_url(pyodide_js._api.config.indexURL)


def load_runtime() -> asyncio.Future[Any]:
    global _runtime
    if _runtime is None or (_runtime.done() and _runtime.exception()):
        _runtime = page.start_task(_download_runtime())
    return asyncio.shield(_runtime)


async def _download_runtime() -> Any:
    extension = "js" if pyodide_js.version.startswith("0.") else "mjs"
    loader, glue, wasm = (
        f"{get_index_url()}pyodide.{suffix}" for suffix in ("mjs", f"asm.{extension}", "asm.wasm")
    )
    if IN_NODE:  # Workers read them from the disk.
        to_url = page.import_node_module("url").pathToFileURL
        return to_js({"loader": [to_url(loader).href], "glue": [to_url(glue).href]})
    downloads = (loader, _create_blob_url), (glue, _create_blob_url), (wasm, js.WebAssembly.compileStreaming)
    loader_copy, glue_copy, compiled = await asyncio.gather(
        *(page.start_task(_download(*each)) for each in downloads)
    )
    first = 1 if page.get_served_worker_url() else 0  # That page's policy forbids blob: scripts.
    return to_js(
        {"loader": [loader_copy, loader][first:], "glue": [glue_copy, glue][first:], "compiled": compiled}
    )


async def _create_blob_url(response: Any) -> str:
    blob = await response.blob()
    return str(js.URL.createObjectURL(blob.slice(0, blob.size, "text/javascript")))


async def _download(url: str, read: Callable[[Any], Any]) -> Any:
    cache_mode = "force-cache"  # The page has downloaded it already.
    signal = js.AbortSignal.timeout(TIMEOUT_SECONDS * 1000)
    for delay in *RETRY_DELAYS_SECONDS, 0:
        try:
            response = await js.fetch(url, cache=cache_mode, signal=signal)
            if response.ok:
                return await read(response)
            problem = f"HTTP {response.status}"
        except JsException as error:
            problem = str(error)
        cache_mode = "reload"
        await asyncio.sleep(delay)
    raise OSError(f"could not download {url} ({problem})")
