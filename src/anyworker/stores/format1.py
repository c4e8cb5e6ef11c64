"""Converts the jobs of stored format 1, for the stores' migrations.

Format 1 kept the options, errors, progress, result and step data of a job in one JSON text, `meta`. Its `due`
was 0 for a waiting job, the end of the delay or lease for a delayed or running one, and otherwise the time at
which the job finished. Rates and schedules were jobs in two more queues:

- In `name%rates`, each job was a permit whose type is the `Rate.name`. One that is not waiting counts as a
  start, until its `due`.
- In `name%schedules`, the id is the schedule's name, and `meta` its next tick in Unix seconds.
"""

import json
from typing import Any, NamedTuple

from anyworker.stores.codec import to_json
from anyworker.stores.records import STATES, UNFINISHED_STATES, HistoryEntry, JobRecord

RATES_SUFFIX, SCHEDULES_SUFFIX = "%rates", "%schedules"


class Format1Job(NamedTuple):
    id: str
    type: str
    state: str
    priority: int
    seq: int
    due: int
    attempts: int
    meta: str


def convert_job(job: Format1Job) -> JobRecord:
    """The record has no `data`, which keeps its encoding. A running job keeps its lease until `due`."""
    state = next((state for state in STATES if state == job.state), "failed")
    record = JobRecord(
        id=job.id,
        type=job.type,
        state=state,  # type: ignore[arg-type]
        priority=job.priority,
        sequence=job.seq,
        attempts=job.attempts,
        max_attempts=1,
        run_count=job.attempts,
        expiry_count=0,
        timeout_ms=None,
        concurrency_key=None,
        headers=None,
        parent_id=None,
        created_at=None,
        due_at=job.due if state == "delayed" else None,
        started_at=None,
        finished_at=None if state in UNFINISHED_STATES else job.due,
        is_leased=state == "running",
        progress=None,
    )
    try:
        return _add_meta(record, job.meta)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        message = f"The record cannot be read: {error!r:.200}"
        return record._replace(
            state="failed",
            finished_at=job.due,
            is_leased=False,
            errors=[to_json({"message": message, "traceback": job.meta})],
        )


def _add_meta(record: JobRecord, text: str) -> JobRecord:
    meta = json.loads(text)
    if meta["format"] != 1:
        raise ValueError(f"meta.format must be 1, got {meta['format']!r:.20}")
    messages, tracebacks = meta.get("errors", []), meta.get("tracebacks", [])
    tracebacks = [None] * (len(messages) - len(tracebacks)) + tracebacks  # Only the last errors have one.
    return record._replace(
        max_attempts=min(int(meta["limit"]), 2**31 - 1),
        timeout_ms=round(meta["timeout"] * 1000) if "timeout" in meta else None,
        progress=to_json(meta["progress"]) if "progress" in meta else None,
        result=str(meta["value"]) if "value" in meta else None,
        errors=[
            to_json({"message": message, "traceback": traceback})
            for message, traceback in zip(messages, tracebacks, strict=False)
        ],
        history_length=int("resume" in meta),
        history=[_convert_steps(meta["resume"])] if "resume" in meta else (),
    )


def _convert_steps(resume: Any) -> HistoryEntry:
    """A composed job's finished steps become one call, whose key is their number."""
    key = str(resume["done"])
    calls = [{"key": key, "name": to_json(resume["steps"])}]
    return HistoryEntry(
        "step", to_json({"calls": calls, "outcomes": [{"key": key, "value": resume["data"]}]})
    )


def convert_schedule(meta: str) -> str:
    """The value of the queue's metadata of kind "schedule"."""
    return to_json({"next_tick": int(meta) if meta.isdecimal() else 0})
