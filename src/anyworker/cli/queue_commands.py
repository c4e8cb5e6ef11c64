"""`add`, `jobs`, `retry` and `signal`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from anyworker import Cancelled, Job, JobFailed, Promise, Queue
from anyworker.cli import json_input
from anyworker.cli.exits import JOB_ERROR, CommandError
from anyworker.cli.terminal import format_json, print_diagnostic, print_output
from anyworker.stores.records import STATES

FIELDS = (
    "id",
    "type",
    "state",
    "attempts",
    "priority",
    "data",
    "value",
    "errors",
    "tracebacks",
    "concurrency_key",
    "headers",
    "parent_id",
)
JOB_OPTIONS = ("delay", "priority", "attempts", "timeout", "concurrency_key", "headers")
BATCH_SIZE = 100


def add_jobs(args: Namespace) -> int:
    if args.file is not None and args.data is not None:
        raise CommandError("Give either JSON or --file, not both")
    path = "-" if args.data == "-" else args.file
    items = [json_input.read_argument(args.data)] if path is None else json_input.read_file(path, args.arrays)
    if args.id is not None and len(items) != 1:
        raise CommandError(f"--id is for one job, and there are {len(items)}")
    options = {name: getattr(args, name) for name in JOB_OPTIONS}
    with Queue(args.queue, args.store) as queue:
        if len(items) == 1:
            added = [queue.add(args.type, items[0], args.id, **options).result()]
        else:
            added = queue.add_many(args.type, items, **options).result()
        if args.wait:
            return max((_wait_for_job(queue, job, args.json) for job in added), default=0)
    for job in added:
        print_output(args.json, _to_record(job), job.id)
    return 0


def _wait_for_job(queue: Queue, job: Job, as_json: bool) -> int:
    exit_code = 0
    try:
        job.value, job.state = job.wait().result(), "completed"
    except (JobFailed, Cancelled) as error:
        print_diagnostic(str(error))
        exit_code, job.state = JOB_ERROR, "failed" if isinstance(error, JobFailed) else "cancelled"
    if as_json:
        print_output(True, _to_record(queue.get(job.id).result() or job))  # Its record may have been pruned.
    elif not exit_code:
        print_output(False, None, format_json(job.value))
    return exit_code


def show_jobs(args: Namespace) -> int:
    if args.state and args.id is not None:
        raise CommandError("Give either an id or --state, not both")
    if args.after is not None and not args.state:
        raise CommandError("--after needs --state")
    with Queue(args.queue, args.store) as queue:
        if args.state:
            after = None if args.after is None else queue.get(args.after).result()
            if args.after is not None and (not after or after.state != args.state):
                raise CommandError(f"--after: no {args.state} job has the id {args.after!r}", JOB_ERROR)
            for job in queue.jobs(args.state, args.limit, after).result():
                error = f"  {job.errors[-1]!s:.120}" if job.errors else ""
                print_output(
                    args.json, _to_record(job), f"{job.id}  {job.type}  {format_json(job.data):.60}{error}"
                )
        elif args.id is None:
            counts = queue.counts().result()
            print_output(args.json, counts, *(f"{state:<10} {count}" for state, count in counts.items()))
        elif found := queue.get(args.id).result():
            print_output(args.json, _to_record(found), *_describe_job(found))
        else:
            hint = f". For a list, pass --state {args.id}" if args.id in STATES else ""
            raise CommandError(f"The queue {queue.name!r} has no job {args.id!r}{hint}", JOB_ERROR)
    return 0


def retry_jobs(args: Namespace) -> int:
    if bool(args.ids) == args.all:
        raise CommandError("Give either ids or --all")
    exit_code = 0
    with Queue(args.queue, args.store) as queue:
        # All are listed first, since a retried job may fail again.
        ids = list(dict.fromkeys(args.ids or _list_failed_ids(queue)))
        outcomes: list[bool] = []
        for start in range(0, len(ids), BATCH_SIZE):
            outcomes += Promise.all(list(map(queue.retry, ids[start : start + BATCH_SIZE]))).result()
        for job_id, is_queued in zip(ids, outcomes, strict=True):
            if is_queued:
                print_output(args.json, {"id": job_id}, job_id)
            elif not args.all:
                job, exit_code = queue.get(job_id).result(), JOB_ERROR
                state = job.state if job else f"not in the queue {queue.name!r}"
                print_diagnostic(f"Cannot retry {job_id!r}: it is {state}")
    return exit_code


def send_signal(args: Namespace) -> int:
    value = json_input.read_argument(args.value)
    with Queue(args.queue, args.store) as queue:
        if not queue.send_signal(args.id, args.name, value).result():
            # A token that allows only "signal" cannot read the job to tell which.
            reason = f"it has finished, or is not in the queue {queue.name!r}"
            raise CommandError(f"Cannot signal {args.id!r}: {reason}", JOB_ERROR)
    if args.json:
        print_output(True, {"id": args.id, "name": args.name, "value": value})
    return 0


def _list_failed_ids(queue: Queue) -> Iterator[str]:
    page: list[Job] = []
    while page := queue.jobs("failed", BATCH_SIZE, page[-1] if page else None).result():
        yield from (job.id for job in page)


def _to_record(job: Job) -> dict[str, Any]:
    progress = job.progress and job.progress._asdict()
    due_at = job.due_at and job.due_at.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {name: getattr(job, name) for name in FIELDS} | {"progress": progress, "due_at": due_at}


def _describe_job(job: Job) -> Iterator[str]:
    record = _to_record(job)
    for name in "id", "type", "state", "attempts", "priority":
        yield f"{name:<10} {record[name]}"
    if job.state == "delayed":
        yield f"{'due':<10} {record['due_at'] or 'at a signal, or when child jobs finish'}"
    if job.parent_id is not None:
        yield f"{'parent':<10} {job.parent_id}"
    if job.concurrency_key is not None:
        yield f"{'key':<10} {job.concurrency_key}"
    if job.headers:
        yield f"{'headers':<10} {format_json(job.headers)}"
    for name in "data", "progress", "value":
        if record[name] is not None:
            yield f"{name:<10} {format_json(record[name])}"
    first_traceback_index = len(job.errors) - len(job.tracebacks)
    for index, error in enumerate(job.errors):
        yield f"{f'error {index + 1}':<10} {error}"
        if index >= first_traceback_index:
            yield from (f"    {line}" for line in job.tracebacks[index - first_traceback_index].splitlines())
