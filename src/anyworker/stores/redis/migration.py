"""Opens a queue: creates it in format 2, or migrates it from format 1.

The queue is first marked as format 2 and migrating, which stops requests of both formats. Each batch is
written before it is deleted, and a repeated write has no effect. So any number of processes can migrate one
queue, and any of them can be killed.
"""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from anyworker.errors import StoreError
from anyworker.stores.format1 import RATES_SUFFIX, SCHEDULES_SUFFIX, Format1Job, convert_job, convert_schedule
from anyworker.stores.records import FORMAT, MAX_ERROR_COUNT
from anyworker.stores.redis.operations import encode_optional
from anyworker.stores.redis.records import encode_record
from anyworker.stores.redis.scripts import NONE, QUEUES_KEY, Script, get_key, pack_command
from anyworker.stores.redis.server import Server

MAX_BATCH_SIZE = 250
MAX_BATCH_BYTES = 2**20

_LOCK, _READ_BATCH, _WRITE_JOBS, _WRITE_PERMITS, _WRITE_SCHEDULES, _DELETE_BATCH = MIGRATION_SCRIPTS = [
    Script(f"migration/{name}")
    for name in ("lock", "read_batch", "write_jobs", "write_permits", "write_schedules", "delete_batch")
]
# SREM, as the first write, lets SADD pass at maxmemory.
_ADD_NAME_SOURCE = "redis.call('SREM', KEYS[1], '') return redis.call('SADD', KEYS[1], ARGV[1])"
_match_head = re.compile(
    r"([!-~]+) ([a-z]+) (-?\d{1,10}) (\d{1,15}) (\d{1,15}) ([!-~]+) (-?\d{1,9}) (.*)", re.DOTALL
).fullmatch
_match_member = re.compile(r"(\d{1,15}) (\d{1,15}) ").match


class _StoredJob(NamedTuple):
    job: Format1Job
    token: str
    member: str  # Of its state's sorted set.


def _parse_job(job_id: str, member: str, head: str) -> _StoredJob:
    if match := _match_head(head):
        job_type, state, priority, seq, due, token, attempts, meta = match.groups()
        job = Format1Job(job_id, job_type, state, int(priority), int(seq), int(due), int(attempts), meta)
        return _StoredJob(job, token, member)
    due, seq = map(int, match.groups()) if (match := _match_member(member)) else (0, 0)
    return _StoredJob(Format1Job(job_id, "unknown", "failed", 0, seq, due, 0, head), "", member)


def _encode_job(stored: _StoredJob) -> Sequence[str]:
    job = convert_job(stored.job)
    errors = job.errors[-MAX_ERROR_COUNT:]
    return (
        job.id,
        encode_record(job, token=stored.token, lease_end=stored.job.due)
        if job.is_leased
        else encode_record(job),
        encode_optional(job.progress),
        encode_optional(job.result and job.result.encode("ascii", "backslashreplace").decode()),
        job.history[0].text if job.history else NONE,
        str(len(errors)),
        *errors,
    )


def _encode_permit(stored: _StoredJob) -> Sequence[str]:
    job = stored.job
    return () if job.state == "waiting" else (job.type, str(job.due), job.id)


def _encode_schedule(stored: _StoredJob) -> Sequence[str]:
    return f"schedule {stored.job.id}", convert_schedule(stored.job.meta)


class Migrator:
    def __init__(self, server: Server, execute: Callable[[str, bytes], Any], queue: str) -> None:
        """`execute` takes a key, by which it chooses the node of a cluster, and a command."""
        self._server = server
        self._execute = execute
        self._queue = queue

    def open_queue(self, creates: bool) -> Generator[None, None, bool]:
        """Yields after each batch. Returns False if the queue does not exist and `creates` is False."""
        queue = self._queue
        if (status := self._lock(queue, creates)) != "migrating":
            return status == "open"
        self._execute(QUEUES_KEY, pack_command("EVAL", _ADD_NAME_SOURCE, "1", QUEUES_KEY, queue))
        rates, schedules = queue + RATES_SUFFIX, queue + SCHEDULES_SUFFIX
        for source in rates, schedules:
            self._lock(source, creates=True)
        yield from self._move_jobs(rates, _WRITE_PERMITS, _encode_permit)
        yield from self._move_jobs(schedules, _WRITE_SCHEDULES, _encode_schedule)
        yield from self._move_jobs(queue, _WRITE_JOBS, _encode_job)
        for source in rates, schedules:
            key = get_key(source, "bodies")
            self._execute(key, pack_command("UNLINK", key))
        for source in rates, schedules, queue:
            key = get_key(source, "about")
            self._execute(key, pack_command("HDEL", key, "migrating"))
        return True

    def _run_script(self, script: Script, queue: str, arguments: Sequence[str]) -> Any:
        command = script.pack(self._server.database, queue, arguments, self._server.is_cluster)
        return self._execute(get_key(queue, "about"), command)

    def _lock(self, queue: str, creates: bool) -> str:
        status: str = self._run_script(_LOCK, queue, [f"{creates:d}"]).decode("latin-1")
        if status not in ("absent", "migrating", "open"):
            raise StoreError(
                f"{self._server.label}: the queue has format {status:.20}, and this version of anyworker "
                f"supports format {FORMAT}. Upgrade anyworker."
            )
        return status

    def _move_jobs(
        self, source: str, write_script: Script, encode: Callable[[_StoredJob], Sequence[str]]
    ) -> Iterator[None]:
        while rows := self._run_script(_READ_BATCH, source, [str(MAX_BATCH_SIZE), str(MAX_BATCH_BYTES)]):
            batch = [_parse_job(*[text.decode("latin-1") for text in row]) for row in rows]
            self._run_script(write_script, self._queue, [text for stored in batch for text in encode(stored)])
            names = [name for stored in batch for name in (stored.job.id, stored.member)]
            self._run_script(_DELETE_BATCH, source, names)
            yield
