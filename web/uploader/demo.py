"""The page's Python: a workflow for each batch of files, which any tab may continue."""

import asyncio
import gzip
import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlencode
from uuid import uuid4

import js
from pyodide.ffi import to_js
from pyodide.http import pyfetch

import anyworker as aw

CONCURRENCY = 2
EVENTS = "created", "started", "retrying", "completed", "failed"
CHECK_SECONDS = 1
OFFLINE_SECONDS = 2
CACHE_NAME = "uploader-files"

queue = aw.Queue("upload-batches", lease=3)  # Short, so that a closed tab's jobs soon go to another.
pool = aw.Pool(CONCURRENCY)


@dataclass
class File:
    """Its content is in Cache Storage, which every tab and worker can read, so jobs stay small."""

    id: str
    name: str
    size: int

    @property
    def cache_key(self) -> str:
        return f"{js.location.origin}/{self.id}"


@dataclass
class Receipt:
    tab: str
    sent_size: int


@queue.workflow
async def upload_batch(files: list[File]) -> list[Receipt]:
    run_in_pool = aw.run_step.options(pool=pool)
    digests = await aw.Promise.all([run_in_pool(hash_file, file) for file in files])
    receipts = await upload_file.map(files, digests)
    await upload_manifest.submit(files, digests)
    await aw.run_step(delete_contents, files)
    return receipts


@queue.task(attempts=5)
async def upload_file(file: File, sha256: str) -> Receipt:
    return await send_file(file.id, file.name, sha256, await pool.submit(compress_file, file))


@queue.task(attempts=5, priority=1)  # Ahead of the files of later batches.
async def upload_manifest(files: list[File], digests: list[str]) -> Receipt:
    entries = [{"name": file.name, "sha256": digest} for file, digest in zip(files, digests, strict=True)]
    content = json.dumps(entries).encode()
    sha256 = hashlib.sha256(content).hexdigest()
    return await send_file(f"{files[0].id}-manifest", "manifest.json", sha256, gzip.compress(content))


async def read_content(file: File) -> bytes:
    cache = await js.caches.open(CACHE_NAME)
    if not (response := await cache.match(file.cache_key)):
        raise aw.Fail(f"The browser has deleted its copy of {file.name}")
    return (await response.arrayBuffer()).to_bytes()


async def hash_file(file: File) -> str:
    return hashlib.sha256(await read_content(file)).hexdigest()


async def compress_file(file: File) -> bytes:
    return gzip.compress(await read_content(file))


async def delete_contents(files: list[File]) -> None:
    cache = await js.caches.open(CACHE_NAME)
    for file in files:
        await cache.delete(file.cache_key)


async def send_file(upload_id: str, name: str, sha256: str, body: bytes) -> Receipt:
    query = urlencode({"id": upload_id, "name": name, "sha256": sha256})
    try:
        response = await pyfetch(f"uploads?{query}", method="PUT", body=to_js(body))
    except OSError:
        raise aw.Retry(OFFLINE_SECONDS) from None  # Being offline uses up no attempt.
    if not response.ok:
        error = ConnectionError if response.status >= 500 else aw.Fail
        raise error(f"The endpoint answered HTTP {response.status}")
    return Receipt(js.sessionStorage.uploaderTab, len(body))


class Uploader:
    """It calls `on_update(json)` when a job changes, and `on_remove(id)` when one is deleted."""

    def __init__(self, on_update, on_remove) -> None:
        self.on_update, self.on_remove = on_update, on_remove
        self.worker = aw.Worker(CONCURRENCY)
        self.states: dict[str, str] = {}

    async def store_file(self, name: str, blob) -> File:
        if not js.isSecureContext:
            raise RuntimeError("Cache Storage needs HTTPS or localhost.")
        file = File(uuid4().hex, name, blob.size)
        cache = await js.caches.open(CACHE_NAME)
        await cache.put(file.cache_key, js.Response.new(blob))
        return file

    async def add_batch(self, files) -> None:
        await upload_batch.enqueue(list(files))

    async def start_worker(self) -> None:
        self.worker.register_tasks(queue)
        await self.worker.start()

    async def list_jobs(self, state: str):
        page = []
        while page := await queue.jobs(state, after=page[-1] if page else None):
            for job in page:
                yield job

    async def retry_failed(self) -> None:
        """A workflow that is retried retries its failed children."""
        for job in [job async for job in self.list_jobs("failed") if job.type == upload_batch.name]:
            await queue.retry(job.id)

    async def remove_all(self) -> None:
        # A job can move to a state that has been purged already.
        while states := [state for state, count in (await queue.counts()).items() if count]:
            for state in states:
                await queue.purge(state)
        await js.caches.delete(CACHE_NAME)
        await self.reload_jobs()

    async def watch_jobs(self) -> None:
        """Events are only hints, so the list is read again whenever the counts disagree with it."""
        for event in EVENTS:
            await queue.on(event, self.show_job)
        while True:
            if Counter(await queue.counts()) != Counter(self.states.values()):
                await self.reload_jobs()
            await asyncio.sleep(CHECK_SECONDS)

    async def reload_jobs(self) -> None:
        missing_ids = set(self.states)
        for state in await queue.counts():
            async for job in self.list_jobs(state):
                missing_ids.discard(job.id)
                self.show_job(job)
        for job_id in missing_ids:  # A job is also missing if its state changed during the listing.
            if not await queue.get(job_id) and self.states.pop(job_id, None):
                self.on_remove(job_id)

    def show_job(self, job: aw.Job) -> None:
        self.states[job.id] = job.state
        fields = "id", "type", "state", "parent_id", "data", "value", "errors"
        self.on_update(json.dumps({name: getattr(job, name) for name in fields}, default=vars))
