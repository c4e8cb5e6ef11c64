"""Runs the steps of a composed job. Each is recorded as a call whose key is the number of finished steps."""

import json
from copy import copy
from typing import Any

from anyworker.errors import Fail
from anyworker.queue import compose
from anyworker.queue.attempt import Attempt
from anyworker.queue.compose import Step
from anyworker.queue.execution import HandlerRunner, run_handler
from anyworker.queue.history import History
from anyworker.queue.job import Job
from anyworker.queue.steps import Call, Outcome, StepRecord, decode_record
from anyworker.stores import codec
from anyworker.stores.records import HistoryEntry


async def run_composed_job(steps: list[Step], runner: HandlerRunner, attempt: Attempt, job: Job) -> Any:
    names = [step.name for step in steps if step.function]
    history, limits = History(), attempt.client.limits
    entries = await history.read(attempt) if attempt.history_length else []
    data, skipped_count = _replay_steps(attempt, entries, names, job.data)
    local_limits = limits._replace(max_message_bytes=float("inf"))
    data_text = codec.encode(data, "data", local_limits)
    done_count, value = 0, None
    for step in steps:
        if done_count < skipped_count:
            done_count += step.function is not None
        elif step.function is None:
            attempt.step_name = ""
            message = step.name.removeprefix(compose.PROGRESS_PREFIX)
            attempt.report_progress((done_count, len(names), message), may_coalesce=False)
        else:
            attempt.step_name, step_job = step.name, copy(job)
            step_job.data = codec.decode(data_text)
            value = await run_handler(step, runner, attempt, step_job)
            done_count += 1
            if done_count < len(names):
                update = compose.to_update(value)
                data = compose.apply_update(codec.decode(data_text), update)
                data_text = codec.encode(data, "data", local_limits)
                call = Call(str(done_count), codec.to_json(names))
                outcome = Outcome(call.key, codec.encode(update, "data", limits))
                await history.append(attempt, StepRecord([call], [outcome]))
    attempt.is_history_spent = history.length > 0
    return value


def _replay_steps(
    attempt: Attempt, entries: list[HistoryEntry], names: list[str], data: Any
) -> tuple[Any, int]:
    """Returns the data after the finished steps, and their number."""
    done_count = 0
    for text in [entry.text for entry in entries if entry.kind == "step"]:
        try:
            record = decode_record(text)
            (call,), (outcome,) = record.calls, record.outcomes
            saved_names, done_count = json.loads(call.name), int(call.key)
            update = codec.decode(outcome.value or "")
        except (TypeError, ValueError) as error:
            attempt.is_history_obsolete = True
            raise Fail(
                f"The record of its steps cannot be read: {error!r:.200}. A retry restarts it."
            ) from None
        if saved_names != names:
            attempt.is_history_obsolete = True
            raise Fail(
                f"The steps were {saved_names} when it began, and are {names} now. A retry restarts it."
            )
        data = compose.apply_update(data, update)
    return data, done_count
