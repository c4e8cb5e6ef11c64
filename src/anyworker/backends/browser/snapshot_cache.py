"""Keeping snapshots in Cache Storage. Whatever goes wrong there only costs a slower start."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import js
import pyodide_js
from pyodide.ffi import to_js

from anyworker.promise.executors import log

CACHE = "anyworker"
MAX_SNAPSHOTS = 6
READ_TIMEOUT_SECONDS = 5


class Snapshot(NamedTuple):
    memory: Any = None  # A Blob. None if there is no snapshot, in which case there may still be files.
    files: Any = None  # An update with one pack: the bytecode that the imports left, or installed packages.
    digest: str = ""  # Of `memory`, if that is from the cache. Workers check it.
    layout: str = ""  # For worker.mjs.
    modules: Mapping[str, str] = {}  # The path of each module that jobs have imported.
    excluded_packages: Sequence[str] = ()  # Those of them that a snapshot cannot hold.
    # An import would differ from the snapshot's if these variables differed, if one of these files existed,
    # or if the caller had a module of its own with one of these names.
    variables: Mapping[str, Sequence[str | None]] = {}  # Each with its value before and after the imports.
    missing_paths: Sequence[str] = ()
    top_level_names: Sequence[str] = ()
    uses_working_directory: bool = False


async def compute_key(layers: Sequence[Any]) -> str | None:
    """A digest of all that a snapshot depends on. Python reads the time zone and language as it boots."""
    if not hasattr(js, "caches"):
        return None
    zone = js.Intl.DateTimeFormat().resolvedOptions().timeZone
    settings = [pyodide_js._api.config.BUILD_ID, zone, js.Date.new().getFullYear(), js.navigator.language]
    # Without the times and the inodes, which differ on each visit.
    contents = [row[:3] for layer in layers for row in json.loads(layer.entries)]
    text = json.dumps([settings, js.crossOriginIsolated, contents])
    try:
        return await _compute_digest(
            js.Blob.new(to_js([text, *(pack for each in layers for pack in each.packs)]))
        )
    except Exception as error:
        log.info("No snapshot can be cached: %r", error)
        return None


async def load_snapshot(key: str) -> Snapshot | None:
    """An entry's body is the JSON of its fields, the pack of its files, and its memory."""
    try:
        async with asyncio.timeout(READ_TIMEOUT_SECONDS):
            response = await js.caches.match(_get_url(key), cacheName=CACHE)
            if response is None:
                return None
            text_end, files_end, digest = json.loads(response.headers.get("parts"))
            body = await response.blob()
            # A copy, since a Blob from the cache may become unreadable when its entry is deleted.
            head = js.Blob.new(js.Array.of(await body.slice(0, files_end).arrayBuffer()))
            if digest != await _compute_digest(head):
                return None
            entries, *fields = json.loads(await head.slice(0, text_end).text())
    except Exception as error:
        log.info("No snapshot could be read from Cache Storage: %r", error)
        return None
    files = entries and to_js({"entries": entries, "packs": [head.slice(text_end)]})
    return Snapshot(body.slice(files_end) if body.size > files_end else None, files, *fields)


async def save_snapshot(key: str, snapshot: Snapshot) -> None:
    memory, files, _, *fields = snapshot
    try:
        cache = await js.caches.open(CACHE)
        await cache.delete(_get_url(key))  # First, or the quota would need room for both.
        if memory or files:
            for request in list(await cache.keys())[: 1 - MAX_SNAPSHOTS]:
                await cache.delete(request)
            text = json.dumps([files and files.entries, memory and await _compute_digest(memory), *fields])
            head = js.Blob.new(to_js([text, *(files.packs if files else ())]))
            headers = to_js([["parts", json.dumps([len(text), head.size, await _compute_digest(head)])]])
            body = js.Blob.new(js.Array.of(head, memory or ""))
            await cache.put(_get_url(key), js.Response.new(body, headers=headers))
    except Exception as error:
        log.info("The snapshot could not be kept in Cache Storage: %r", error)


def _get_url(key: str) -> str:
    """Only a name: it is never fetched."""
    return f"{js.origin}/anyworker-snapshot/{key}"


async def _compute_digest(blob: Any) -> str:
    """In the form in which JavaScript prints an array of bytes."""
    digest = await js.crypto.subtle.digest("SHA-256", await blob.arrayBuffer())
    return ",".join(map(str, digest.to_bytes()))
