"""A job's record as lua/shared/layout.lua defines it.

It has big-endian numbers, five NUL-terminated names and, optionally, the numbers of a workflow.
"""

from functools import lru_cache
from itertools import zip_longest
from struct import Struct
from typing import Any

from anyworker.stores.records import HistoryEntry, JobOptions, JobRecord

# The padding stands for the fields that only Lua uses.
_OWN_NUMBERS = Struct(">q4xqq")
_SHARED_NUMBERS = Struct(">i5x?3xqiiqqqiqq")
_WORKFLOW_NUMBERS = Struct(">i16xqq4x")
_create_tuple = tuple.__new__


def _encode_optional(number: int | None) -> int:
    return -1 if number is None else number


def encode_record(
    job: JobRecord,
    keep_ms: int | None = None,
    is_count_exempt: bool = False,
    token: str = "",
    lease_end: int = -1,
) -> str:
    own = _OWN_NUMBERS.pack(job.sequence, _encode_optional(job.created_at), _encode_optional(job.due_at))
    shared = _SHARED_NUMBERS.pack(
        *(job.expiry_count, is_count_exempt, _encode_optional(keep_ms), job.attempts, job.run_count),
        *(_encode_optional(job.started_at), _encode_optional(job.finished_at), lease_end),
        *(job.priority, job.max_attempts, _encode_optional(job.timeout_ms)),
    )
    names = (job.concurrency_key or "", job.state, token, job.type, job.parent_id or "")
    return (own + shared).decode("latin-1") + "\0".join(names) + "\0"


@lru_cache(256)
def encode_options(options: JobOptions) -> str:
    """Returns the record of a new job, without its sequence and times."""
    job = JobRecord(
        id="",
        type=options.type,
        state="delayed" if options.delay_ms else "waiting",
        priority=options.priority,
        sequence=0,
        attempts=0,
        max_attempts=options.max_attempts,
        run_count=0,
        expiry_count=0,
        timeout_ms=options.timeout_ms,
        concurrency_key=options.concurrency_key,
        headers=None,
        parent_id=None,
        created_at=None,
        due_at=None,
        started_at=None,
        finished_at=None,
        is_leased=False,
        progress=None,
    )
    return encode_record(job, options.keep_ms, options.is_count_exempt)


def decode_text(text: bytes | None) -> str | None:
    """As Latin-1, so that a damaged text can be read too."""
    return None if text is None else text.decode("latin-1")


def decode_jobs(reply: list[Any]) -> list[JobRecord]:
    """Decodes the result of `build_reply` in lua/shared/reply.lua."""
    ids, records, data_texts, extras = reply
    if not records:
        return []
    jobs = []
    unpack_own, shared_offset, shared = _OWN_NUMBERS.unpack_from, _OWN_NUMBERS.size, b""
    for job_id, record, data in zip_longest(ids.decode("latin-1").split(" "), records, data_texts):
        sequence, created_at, due_at = unpack_own(record)
        if record[shared_offset:] != shared:  # Most jobs of a claim have it in common.
            shared = record[shared_offset:]
            (
                expiry_count, _, _, attempts, run_count, started_at, finished_at, _,
                priority, max_attempts, timeout_ms,
            ) = _SHARED_NUMBERS.unpack_from(shared)  # fmt: skip
            names = shared[_SHARED_NUMBERS.size :].decode("latin-1")
            key, state, token, job_type, parent_id, workflow = names.split("\0", 5)
            history_length, child_count, child_permille = (
                _WORKFLOW_NUMBERS.unpack(shared[-len(workflow) :]) if workflow else (0, 0, 0)
            )
        values = (
            job_id, job_type, state, priority, sequence, attempts, max_attempts, run_count, expiry_count,
            None if timeout_ms < 0 else timeout_ms,
            key or None,
            None,
            parent_id or None,
            None if created_at < 0 else created_at,
            None if due_at < 0 else due_at,
            None if started_at < 0 else started_at,
            None if finished_at < 0 else finished_at,
            token != "",
            None, history_length, child_count, child_permille,
            None if data is None else data.decode("latin-1"),
            None, (), (),
        )  # fmt: skip
        jobs.append(_create_tuple(JobRecord, values))
    for position, headers, progress, result, errors, history in extras:
        jobs[position - 1] = jobs[position - 1]._replace(
            headers=decode_text(headers),
            progress=decode_text(progress),
            result=decode_text(result),
            errors=[text.decode("latin-1") for text in errors if text is not None] or (),
            history=[decode_history_entry(text or b"") for text in history] or (),
        )
    return jobs


def decode_history_entry(entry: bytes) -> HistoryEntry:
    kind, _, text = entry.decode("latin-1").partition(" ")
    return _create_tuple(HistoryEntry, (kind, text))
