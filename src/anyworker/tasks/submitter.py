"""The ways to give a task work: as jobs of its queue, or inside a workflow, as that job's children."""

from collections.abc import Iterable
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar, overload

from anyworker.errors import SerializationError, WorkflowError
from anyworker.pool import bars
from anyworker.pool.submitter import UNCHANGED
from anyworker.promise.promise import LoopResolver, Promise, mark_handled, shield
from anyworker.queue.adding import refuse_addition, submit_addition
from anyworker.queue.client import create_token
from anyworker.queue.job import Job, JobWatcher
from anyworker.queue.options import Duration, Headers, build_options, validate_headers
from anyworker.queue.queue import JobQueue
from anyworker.stores import codec
from anyworker.stores.records import JobOptions
from anyworker.stores.requests import AddJobs
from anyworker.tasks import job_map
from anyworker.tasks.arguments import compute_digest
from anyworker.tasks.child_job import ChildJob
from anyworker.tasks.program import ChildrenCall, OperationResolver, Program, get_current_program
from anyworker.tasks.signatures import TypedSignature
from anyworker.validation import validate_choice

P = ParamSpec("P")
R = TypeVar("R")

DEPTH_HEADER = "anyworker-depth"
MAX_DEPTH = 100
MAX_CHILD_COUNT = 500_000  # In one map of a workflow.


class TaskOptions(NamedTuple):
    id: str | None = None
    delay: Duration = 0
    priority: int = 0
    attempts: int = 3
    timeout: Duration | None = None
    concurrency_key: str | None = None
    headers: Headers | None = None
    connection: Any = None


class TaskDefinition(NamedTuple):
    name: str
    signature: TypedSignature
    is_workflow: bool
    queue: JobQueue
    watcher: JobWatcher


class TaskSubmitter(Generic[P, R]):
    def __init__(self, definition: TaskDefinition, options: TaskOptions) -> None:
        build_options(
            definition.name, options.delay, options.priority, options.attempts, options.timeout, None, False
        )
        self._definition, self._options = definition, options
        self._client = definition.watcher.client

    def options(
        self,
        *,
        id: str | None = UNCHANGED,
        delay: Duration = UNCHANGED,
        priority: int = UNCHANGED,
        attempts: int = UNCHANGED,
        timeout: Duration | None = UNCHANGED,
        concurrency_key: str | None = UNCHANGED,
        headers: Headers | None = UNCHANGED,
        connection: Any = UNCHANGED,
    ) -> "TaskSubmitter[P, R]":
        """The same task, with these options of `Queue.add` for the jobs that are added through the result."""
        given = TaskOptions(id, delay, priority, attempts, timeout, concurrency_key, headers, connection)
        changes = {name: value for name, value in given._asdict().items() if value is not UNCHANGED}
        return TaskSubmitter(self._definition, self._options._replace(**changes))

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Promise[Job[R]]:
        """Add a job that calls the function. Resolves once that is committed."""
        arguments = self._definition.signature.bind(args, kwargs)
        if (program := get_current_program("a task's enqueue")) is None:
            return self._add_job(arguments)
        child = self._add_children(program, [arguments], is_awaited=False)
        mark_handled(child.promise)
        shield(child.promise)
        added: LoopResolver[Job[R]] = LoopResolver(program.loop)
        child.on_addition = lambda: added.fulfill(ChildJob(child, program.job.client))
        return added.promise

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Promise[R]:
        """As `enqueue`, but resolves with the result. Giving up on it does not affect the job."""
        arguments = self._definition.signature.bind(args, kwargs)
        if (program := get_current_program("a task's submit")) is None:
            return self._add_job(arguments).then(Job.wait)
        return self._add_children(program, [arguments]).promise

    @overload
    def map(
        self,
        iterable: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        progress: Any = ...,
        errors: Literal["raise"] = ...,
    ) -> Promise[list[R]]: ...
    @overload
    def map(
        self,
        iterable: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        progress: Any = ...,
        errors: Literal["return"],
    ) -> Promise[list[R | Exception]]: ...
    def map(
        self, iterable: Any, /, *iterables: Any, progress: Any = False, errors: str = "raise"
    ) -> Promise[Any]:
        """A job for each item. Resolves with their results, in order, or rejects at the first failure.

        With `options(id=...)`, a repeated call adds only the jobs that are missing, failed or cancelled.
        With `errors="return"`, failures are in the list.
        """
        bars.validate_progress(progress)
        stops_at_failure = validate_choice("errors", errors, ("raise", "return")) == "raise"
        program, bind = get_current_program("a task's map"), self._definition.signature.bind
        calls = [bind(args, {}) for args in zip(iterable, *iterables, strict=False)]
        if program:
            return self._add_children(program, calls, True, stops_at_failure).promise
        try:
            promise = self._map_jobs(calls, stops_at_failure)
        except SerializationError as error:
            return refuse_addition(error, self._options.connection)
        if progress is not False:
            bars.show_progress(promise, self._definition.name, len(calls), progress)
        return promise

    def _add_job(self, arguments: dict[str, Any]) -> Promise[Job[R]]:
        definition = self._definition
        try:
            data = definition.signature.dump_arguments(arguments)
        except SerializationError as error:
            return refuse_addition(error, self._options.connection)
        job_id, delay, priority, attempts, timeout, key, headers, connection = self._options
        return definition.queue.add(
            definition.name,
            data,
            job_id,
            delay=delay,
            priority=priority,
            attempts=attempts,
            timeout=timeout,
            concurrency_key=key,
            headers=headers,
            connection=connection,
        )

    def _build_job_options(self, added_headers: Headers) -> JobOptions:
        _, delay, priority, attempts, timeout, key, headers, _ = self._options
        headers = {**validate_headers(headers), **added_headers} if added_headers else headers
        return self._client.build_options(
            self._definition.name, delay, priority, attempts, timeout, key, headers
        )

    def _encode_calls(self, calls: list[dict[str, Any]]) -> list[str]:
        dump, limits = self._definition.signature.dump_arguments, self._client.limits
        texts: list[str] = []
        try:
            for arguments in calls:
                texts.append(codec.encode(dump(arguments), "data", limits))
        except (SerializationError, TypeError) as error:
            if len(calls) == 1:
                raise
            raise type(error)(f"In item {len(texts)}: {error}") from None
        return texts

    def _map_jobs(self, calls: list[dict[str, Any]], stops_at_failure: bool) -> Promise[list[Any]]:
        map_id, texts = self._options.id, self._encode_calls(calls)
        prefix = create_token() if map_id is None else codec.encode_name("id", map_id)
        data_by_id = {f"{prefix}.{index}": text for index, text in enumerate(texts)}
        watcher = self._definition.watcher
        if (connection := self._options.connection) is not None:
            if map_id is not None:
                raise ValueError("A map takes an id or a connection, not both")
            request = AddJobs(self._client.encoded_name, self._build_job_options({}), data_by_id)
            added = submit_addition(watcher, request, connection, lambda watcher, _: watcher)
        elif map_id is None:
            added = job_map.add_batches(self._client, self._build_job_options({}), data_by_id).then(
                lambda _: watcher
            )
        else:
            codec.encode_name("id with an item's index", f"{map_id}.{len(texts)}")
            digest = self._compute_digest(texts)
            options = self._build_job_options({job_map.DIGEST_HEADER: digest})
            added = job_map.add_missing(self._client, options, data_by_id, map_id, digest).then(
                lambda _: watcher
            )
        return job_map.ResultCollector(list(data_by_id), stops_at_failure, added).promise

    def _compute_digest(self, texts: list[str]) -> str:
        """Of the arguments as a worker gets them, since a text has a set's items in any order."""
        load = self._definition.signature.load_arguments
        return compute_digest(
            (self._definition.name, [load(codec.decode(text)) for text in texts]), is_stored=True
        )

    def _add_children(
        self,
        program: Program,
        calls: list[dict[str, Any]],
        is_map: bool = False,
        stops_at_failure: bool = True,
        is_awaited: bool = True,
    ) -> OperationResolver:
        definition, parent, job_id = self._definition, program.job, self._options.id
        depth = parent.depth + 1 if is_awaited and definition.is_workflow else 0
        options = self._build_job_options({DEPTH_HEADER: depth} if depth else {})
        problem, expected = None, parent.declaring_client
        if self._client.name != expected.name or self._client.store is not expected.store:
            problem = f"it belongs to {self._client!r}, and children must be on their workflow's queue"
        elif depth > MAX_DEPTH:
            problem = f"workflows can be nested at most {MAX_DEPTH} deep"
        elif len(calls) > MAX_CHILD_COUNT:
            problem = f"a map in a workflow takes at most {MAX_CHILD_COUNT:,} items, not {len(calls):,}"
        elif self._options.connection is not None:
            problem = "a child is committed with the workflow's history, and takes no connection"
        elif is_map and job_id is not None:
            problem = "a map in a workflow resumes by itself, and takes no id"
        elif job_id == codec.decode_name(parent.record.id):
            problem = f"the id {job_id!r} is the workflow's own. Put a counter in it"
        elif (
            is_awaited
            and options.concurrency_key
            and options.concurrency_key == parent.record.concurrency_key
        ):
            problem = "it has the workflow's own concurrency_key, so each would wait for the other"
        if problem:
            raise WorkflowError(f"The workflow cannot add a job of {definition.name!r}: {problem}")
        texts = self._encode_calls(calls)
        call = ChildrenCall(
            options, texts, is_map, None if job_id is None else codec.encode_name("id", job_id)
        )
        return program.add_children(
            call, self._compute_digest(texts), definition.signature.result_converter, stops_at_failure
        )
