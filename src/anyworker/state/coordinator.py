"""The caller's side of a StateWorker: a pool's engine under the state's scheduler."""

import marshal
import pickle
from dataclasses import dataclass
from functools import partial
from typing import Any

from anyworker.backends.interface import Backend, Setup
from anyworker.pool.engine import Engine
from anyworker.pool.job import DEFAULT_OPTIONS, PoolJob
from anyworker.pool.stats import WorkerStats
from anyworker.pool.supervisor import Outcome, WorkerRecord
from anyworker.promise.executors import log_warning
from anyworker.promise.promise import mark_handled
from anyworker.serialization import results
from anyworker.serialization.buffers import LARGE_BYTES, PROTOCOL, Received, pack_block
from anyworker.serialization.encoder import Function, encode_internal_function
from anyworker.serialization.shared import Packet
from anyworker.state import frames, release, replica
from anyworker.state.history import NO_STATE, Divergence, Encoded, History
from anyworker.state.scheduler import ScheduledCall, StateScheduler, Step
from anyworker.worker import protocol
from anyworker.worker.environment import encode_environment
from anyworker.worker.protocol import Frame

HINT_BYTES = 8 * 2**20
HINT_AFTER_COMMANDS = 3
CONTINUATIONS = {
    Step.RESUME: encode_internal_function(release.resume_query, "").encoded,
    Step.CANCEL: encode_internal_function(release.cancel_query, "").encoded,
}


class StateCall(PoolJob, ScheduledCall):
    engine: Engine[Any]
    _first_request: tuple[Any, ...] | None = None  # Of a released query, which may have to start again.

    def is_last_attempt(self) -> bool:
        return False

    def set_step(self, step: Step) -> None:
        super().set_step(step)
        if step in CONTINUATIONS:
            self._first_request = self.function, self.request, self.payload
            self.function, self.payload = CONTINUATIONS[step], None
            self.request = 0, (), pickle.dumps((self.handle,), PROTOCOL)
        elif self._first_request:
            self.function, self.request, self.payload = self._first_request

    def try_cancel(self) -> bool:
        """A command that has been sent may already have taken effect."""
        if self.step is not Step.COMMAND:
            return True
        with self.engine.lock:
            if self.is_settled or self.worker_id is not None:
                return False
            self.is_settled = True
            return True


class MaintenanceJob(StateCall):
    def settle(self, kind: int, body: Received) -> None:
        """Only a failure gets here, and only when no call waits for this job."""
        cause = results.describe_failure(body)[0]
        log_warning(f"Could not make a checkpoint, so the log of commands keeps growing: {cause}")


@dataclass(frozen=True, slots=True)
class StateStats:
    workers: tuple[WorkerStats, ...]
    worker_versions: dict[int, int]  # By worker id. 0 is no state.
    version: int  # 1 when it is built, and one more for each command that has succeeded.
    state_bytes: int  # Of the last checkpoint.
    log_length: int
    log_bytes: int
    waiting: int
    running: int
    released: int


class Coordinator:
    def __init__(self, backend: Backend, setup: Setup, limit: int, is_graceful: bool) -> None:
        self._attach = backend.attach
        self._history = History()  # It outlives a scheduler that an interrupt has made the engine replace.
        self._large_command_count = 0
        self._functions = {
            Step.LOAD: encode_internal_function(replica.load_state, "the loading of the state"),
            Step.RELOAD: encode_internal_function(replica.reload_state, "the loading of the state"),
            Step.RECOVER: encode_internal_function(replica.recover_state, "the recovery of the state"),
            Step.REPLAY: encode_internal_function(replica.replay_commands, "the replay of commands"),
            Step.CHECKPOINT: encode_internal_function(replica.send_checkpoint, "a checkpoint"),
        }
        create_scheduler = partial(
            StateScheduler, limit, backend.capabilities, is_graceful, self._history, self._create_maintenance
        )
        self.engine: Engine[StateScheduler[Any]] = Engine(
            backend, setup, create_scheduler, self._handle_frame
        )

    def create_call(self, function: Function, packet: Packet, is_command: bool) -> StateCall:
        number = next(self.engine.sequence_numbers)
        call = StateCall(self.engine, function, packet, DEFAULT_OPTIONS, number, encode_environment())
        if is_command:
            call.step, call.is_readable_by_caller = Step.COMMAND, False
        return call

    def get_stats(self) -> StateStats:
        with self.engine.lock:
            pool, history = self.engine.get_stats(), self._history
            replicas = {worker.id: self.engine.scheduler.get_replica(worker.id) for worker in pool.workers}
            return StateStats(
                pool.workers,
                {worker_id: each.version for worker_id, each in replicas.items()},
                history.newest.number,
                history.segment.checkpoint.size,
                len(history.segment.log),
                history.log_bytes,
                pool.waiting,
                pool.running,
                sum(len(each.released) for each in replicas.values()),
            )

    def _create_maintenance(self, step: Step, argument: Any) -> MaintenanceJob:
        packet: Packet = argument
        if step not in (Step.LOAD, Step.RELOAD):
            pickled = pickle.dumps(() if argument is None else (argument,), PROTOCOL)
            packet = Packet((), pack_block([pickled], [], self._attach), ())
        job = MaintenanceJob(
            self.engine, self._functions[step], packet, DEFAULT_OPTIONS, 0, encode_environment()
        )
        mark_handled(job.promise)
        return job

    def _handle_frame(self, worker: WorkerRecord[Any], frame: Frame, now: float) -> None:
        kind, body, delivery_id, seconds = frame
        if kind == frames.RESUMABLE:
            self.engine.scheduler.handle_resumable(worker.id, marshal.loads(body))
        elif kind == protocol.SUSPENDED:
            worker.jobs[0].handle = marshal.loads(body)
            self.engine.supervisor.handle_result(worker, delivery_id, Outcome.SUSPENDED, seconds, now)
        elif kind == frames.DIGEST:
            worker.jobs[0].log_entry.payload[-1] = marshal.loads(body)
        elif kind == frames.DIVERGED:
            index, description = marshal.loads(body)
            number = self.engine.scheduler.get_replica(worker.id).version + index + 1
            worker.jobs[0].divergence = Divergence(number, description)
            self.engine.defer(log_warning, description)
        elif body:
            self._receive_state(worker.jobs[0], body, seconds)
        else:  # The command must not commit.
            self.engine.supervisor.handle_death(
                worker, "sent a state while there were too many open files", None, now
            )

    def _receive_state(self, call: StateCall, body: Received, seconds: float) -> None:
        stored = bytes(body) if len(body) < LARGE_BYTES else self._attach([body])
        call.new_state = Encoded(Packet((), stored, ()), len(body), seconds)
        if call.step is Step.COMMAND and self._history.newest.number != NO_STATE and len(body) >= HINT_BYTES:
            self._large_command_count += 1
            if self._large_command_count == HINT_AFTER_COMMANDS:
                self.engine.defer(
                    log_warning,
                    f"The whole state, {len(body) / 2**20:.0f} MB, is copied after each call of {call.name}. "
                    "If that is deterministic, mark it @aw.command(replay=True), and only the call is sent.",
                )
