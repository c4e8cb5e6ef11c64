"""Takes the caller's frames and runs its jobs."""

import marshal
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from time import perf_counter
from types import CoroutineType
from typing import Any

from anyworker.errors import SerializationError
from anyworker.serialization import decoder, ownership, reducers, shared
from anyworker.serialization.buffers import Body, Received
from anyworker.serialization.results import encode_failure, encode_value
from anyworker.worker import progress, protocol
from anyworker.worker.chunk import Steps, run_chunk
from anyworker.worker.environment import Environment
from anyworker.worker.generator import GeneratorRunner
from anyworker.worker.output import OutputForwarder
from anyworker.worker.port import Port, set_port
from anyworker.worker.protocol import MAX_BATCH_OVERRUN_SECONDS, Frame, Suspended

MAX_QUIET_SECONDS = 0.0005  # After a longer job, waking the caller costs comparatively little.

Templates = tuple[bytes, ...]
Reply = tuple[int, Body]


class Runner:
    def __init__(self, port: Port) -> None:
        self.inbox: deque[Frame] = deque()
        self._port = port
        set_port(port)
        self._steps = self._handle_frames()
        self._resume: Callable[[], Awaitable[Any] | None] = self._steps.__next__
        self._last_function = b""
        self._payloads: list[Received] = []
        self._end_id = 0  # Past the last job that may still start.
        self._environment = Environment()
        self._keeps_job_changes = False  # As the standard pools do.
        self._claim_changes: Callable[[], None] | None = None
        self._output = OutputForwarder(port)
        self._output.install()
        # A job that reports progress is long. Where the caller cannot revoke, those behind it would wait.
        before_report = None if port.can_be_revoked else self._return_remaining_jobs
        self._reporter = progress.reporter = progress.Reporter(port, before_report)
        if "random" in sys.modules:  # A worker begins as a copy of another.
            sys.modules["random"].seed()

    def stop_forwarding(self) -> None:
        progress.reporter = None
        self._output.uninstall()

    def advance(self) -> Coroutine[Any, Any, None] | None:
        """Handle the inbox. If this returns a coroutine, run that and then call again."""
        resume, self._resume = self._resume, self._steps.__next__
        awaitable = resume()
        return None if awaitable is None else self._wait_for(awaitable)

    async def _wait_for(self, awaitable: Awaitable[Any]) -> None:
        try:
            self._resume = partial(self._steps.send, await awaitable)
        except BaseException as error:
            self._resume = partial(self._steps.throw, error)

    def _handle_frames(self) -> Steps:
        """Yields what a job awaits, or None when it needs more frames."""
        while True:
            if not self.inbox:
                yield None
                continue
            kind, body, delivery_id, _ = self.inbox.popleft()
            if kind == protocol.RUN:
                yield from self._run_batch(delivery_id, *marshal.loads(body))
            elif kind == protocol.PAYLOAD:
                self._payloads.append(body)
            elif kind == protocol.SETUP:
                yield from self._set_up(*marshal.loads(body))
            elif kind == protocol.SHARE:
                self._receive_share(*marshal.loads(body))
            elif kind == protocol.UNSHARE:
                del shared.received[marshal.loads(body)]
            elif kind == protocol.ENVIRONMENT:
                *environment, levels = marshal.loads(body)
                self._environment.follow_caller(*environment)
                self._output.follow_levels(levels)
            del body

    def _set_up(self, initializer: tuple[Any, ...] | None, keeps_job_changes: bool) -> Steps:
        self._keeps_job_changes = keeps_job_changes
        reply: Reply = protocol.READY, b""
        try:
            if initializer:
                with decoder.log_writes(ownership.initializer_writes):
                    function, args, _ = self._decode_call(b"", *initializer)
                tracker = ownership.ChangeTracker(ownership.initializer_writes, is_initializer=True)
                with self._output.allow_basic_config():
                    value = function(*args)
                    if type(value) is CoroutineType:
                        yield value
                tracker.claim_initializer_state()
                ownership.initializer_writes.clear()
            self._environment.keep_changes()
            self._environment.keep_import_effects()
        except BaseException as error:
            reply = protocol.RAISED, encode_failure(error)
        self._output.flush_streams()
        self._port.send(*reply)

    def _receive_share(
        self, number: int, is_map_context: bool, templates: Templates, body: bytes | None
    ) -> None:
        decode = decoder.decode_map_context if is_map_context else decoder.decode_shared_value
        try:
            shared.received[number] = decode(templates, self._payloads.pop() if body is None else body), None
        except BaseException as error:
            shared.received[number] = None, error

    def _run_batch(self, first_id: int, functions: list[bytes], requests: list[Any]) -> Steps:
        port = self._port
        if functions:
            self._last_function = functions[-1]
        self._end_id = first_id + len(requests)
        port.is_quiet = port.can_be_revoked
        start_time = perf_counter()
        return_time = start_time + MAX_BATCH_OVERRUN_SECONDS
        for delivery_id, (flags, templates, body) in enumerate(requests, first_id):
            if delivery_id >= self._end_id or not port.claim(delivery_id):
                break
            port.delivery_id = delivery_id
            function = functions[delivery_id - first_id] if functions else self._last_function
            kind, reply = yield from self._run_job(function, flags, templates, body)
            if self._keeps_job_changes:
                self._keep_job_changes()
            if self._environment.module_count != len(sys.modules):
                self._environment.keep_import_effects()
            if self._reporter.pending:
                self._reporter.flush()
            self._output.flush_streams()
            end_time = perf_counter()
            if end_time > return_time or kind == protocol.SUSPENDED:
                self._return_remaining_jobs()
            seconds = end_time - start_time
            if (
                port.is_quiet
                and seconds < MAX_QUIET_SECONDS
                and delivery_id + 1 < self._end_id
                and type(reply) is bytes
            ):
                port.send_quietly(kind, reply, seconds)
            else:
                port.send(kind, reply, seconds)
            start_time = end_time
        self._end_id = 0
        self._payloads.clear()

    def _return_remaining_jobs(self) -> None:
        if (next_id := self._port.delivery_id + 1) < self._end_id:
            self._end_id = next_id
            self._port.send(protocol.RETURNED, marshal.dumps(next_id))

    def _run_job(
        self, encoded_function: bytes, flags: int, templates: Templates, body: bytes | None
    ) -> Steps:
        if flags & protocol.TIMED:  # Before decoding, which may import modules or hang.
            self._port.send(protocol.STARTED)
        try:
            self._environment.reset()
            decode = self._decode_and_track if self._keeps_job_changes else self._decode_call
            function, args, kwargs = decode(encoded_function, templates, body)
        except BaseException as error:
            return protocol.NOT_SERIALIZABLE, encode_failure(error)
        if flags & protocol.CHUNK:
            return protocol.RESULT, (yield from run_chunk(function, args, self._port))
        if flags & protocol.GENERATOR:
            runner = GeneratorRunner(self._port, self.inbox, self._output.flush_streams)
            return (yield from runner.run(function, args, kwargs))
        try:
            if reducers.has_context_variables:
                value = copy_context().run(function, *args, **kwargs)
            else:
                value = function(*args, **kwargs)
            if type(value) is CoroutineType:
                value = yield value
                if type(value) is Suspended:
                    return protocol.SUSPENDED, marshal.dumps(value.handle)
        except BaseException as error:
            return protocol.RAISED, encode_failure(error)
        try:
            return protocol.RESULT, encode_value(value, self._port.attach)
        except SerializationError as error:
            return protocol.NOT_SERIALIZABLE, encode_failure(error)

    def _decode_call(self, encoded_function: bytes, templates: Templates, body: bytes | None) -> Any:
        """The function, its arguments and its keywords."""
        try:
            values = decoder.decode_values(templates, self._payloads.pop() if body is None else body)
            function = decoder.decode_function(encoded_function) if encoded_function else None
        except BaseException as error:
            message = f"The worker cannot decode its function or its arguments: {error!r}"
            raise SerializationError(message) from error
        if self._environment.module_count != len(sys.modules):
            self._environment.keep_import_effects()
        if function is None:
            return values
        return (function, values, {}) if type(values) is tuple else (function, *values)

    def _decode_and_track(self, encoded_function: bytes, templates: Templates, body: bytes | None) -> Any:
        writes: decoder.Writes = []
        with decoder.log_writes(writes):
            call = self._decode_call(encoded_function, templates, body)
        if (templates := templates + decoder.get_templates(encoded_function)) or writes:
            tracker = ownership.ChangeTracker(writes)
            self._claim_changes = partial(tracker.claim_job_changes, templates)
        return call

    def _keep_job_changes(self) -> None:
        self._environment.keep_changes()
        if claim_changes := self._claim_changes:
            self._claim_changes = None
            claim_changes()
