"""For each request on a queue: its script, the script's arguments, and how to decode its reply."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from anyworker.stores import requests
from anyworker.stores.codec import to_json
from anyworker.stores.records import STATES, Claim, JobOptions, JobRecord
from anyworker.stores.redis.records import decode_history_entry, decode_jobs, decode_text, encode_options
from anyworker.stores.redis.scripts import NONE, Script

MAX_LIMIT = 2**31  # Lua would pass a much larger number to Redis in exponent notation.
MAX_POSITION = 2**53


class Operation(NamedTuple):
    script: Script
    encode: Callable[[Any], Sequence[str]]
    decode: Callable[[Any, Any], Any]  # It takes the request and the reply.
    creates_queue: bool = False


def encode_optional(value: str | int | None) -> str:
    return NONE if value is None else str(value)


def _encode_flag(value: bool) -> str:
    return "1" if value else "0"


def _encode_limit(limit: int) -> str:
    return str(max(0, min(limit, MAX_LIMIT)))


def _encode_jobs(options: JobOptions, data_by_id: dict[str, str]) -> list[str]:
    return [
        str(options.delay_ms),
        encode_optional(options.headers),
        encode_options(options),
        *chain.from_iterable(data_by_id.items()),
    ]


def _encode_add(request: requests.AddJobs) -> list[str]:
    return [_encode_flag(request.may_replace), *_encode_jobs(request.options, request.data_by_id)]


def _decode_add(_: requests.AddJobs, reply: list[Any]) -> requests.AddResult:
    created_at, *existing_ids = reply
    return requests.AddResult(created_at, existing_ids and _decode_names(existing_ids))


def _decode_names(names: list[bytes]) -> list[str]:
    return [name.decode("latin-1") for name in names]


def _encode_claim(claim: Claim) -> str:
    types = "*" if claim.types is None else " ".join(claim.types)
    rates = " ".join([f"{rate.name} {rate.type} {rate.limit} {rate.period_ms}" for rate in claim.rates])
    return f"{claim.token} {_encode_limit(claim.limit)} {claim.lease_ms} {claim.is_repeat:d} {types}|{rates}"


def _encode_settle_and_claim(request: requests.SettleAndClaim) -> list[str]:
    arguments = [_encode_claim(request.claim) if request.claim else ""]
    for settlement in request.settlements:
        job_id, token, outcome, result, error, delay_ms, clears_history, read_length, wake_length = settlement
        details = (
            f"{token} {outcome} {'-1' if delay_ms is None else delay_ms} {'01'[clears_history]} "
            f"{'-1' if read_length is None else read_length} {'-1' if wake_length is None else wake_length}"
        )
        arguments += (
            job_id,
            f"{details} {NONE if error is None else error}",
            NONE if result is None else result,
        )
    return arguments


def _decode_settle_and_claim(_: requests.SettleAndClaim, reply: list[Any]) -> requests.ClaimResult:
    refused_ids, *claimed = reply
    refused_ids = refused_ids and _decode_names(refused_ids)
    if not claimed:
        return requests.ClaimResult(refused_ids, ())
    jobs, wait_ms, is_rate_limited = claimed
    return requests.ClaimResult(refused_ids, decode_jobs(jobs), wait_ms, is_rate_limited == 1)


def _encode_update(request: requests.UpdateJob) -> list[str]:
    permille = encode_optional(request.permille)
    progress = () if request.progress is None else (request.progress, to_json(request.progress))
    return [*request.lease, _encode_flag(request.is_isolated), permille, *(progress or [NONE])]


def _encode_sync(request: requests.SyncHistory) -> list[str]:
    arguments = [*request.lease, _encode_limit(request.start), encode_optional(request.step)]
    arguments.append(str(request.step_count))
    for options, data_by_id in request.children:
        arguments += (str(len(data_by_id)), *_encode_jobs(options, data_by_id))
    return arguments


def _decode_sync(_: requests.SyncHistory, reply: list[Any] | None) -> requests.HistoryPage | None:
    if reply is None:
        return None
    length, entries = reply
    return requests.HistoryPage([decode_history_entry(entry) for entry in entries], length)


def _decode_page(_: requests.Request[Any], reply: list[Any]) -> requests.JobPage:
    is_truncated, jobs = reply
    return requests.JobPage(decode_jobs(jobs), is_truncated == 1)


def _decode_get(request: requests.GetJobs, reply: list[Any]) -> list[JobRecord | None]:
    page = _decode_page(request, reply)
    remaining = list(reversed(page.jobs))
    jobs: list[JobRecord | None] = []
    for job_id in request.ids:
        if page.is_truncated and not remaining:
            break
        jobs.append(remaining.pop() if remaining and remaining[-1].id == job_id else None)
    return jobs


def _encode_list(request: requests.ListJobs) -> list[str]:
    arguments = [" ".join(request.parts), request.state, encode_optional(request.type)]
    arguments += (_encode_limit(request.limit), _encode_flag(request.is_descending))
    if after := request.after:
        bound = (after.rank, after.sequence + (not request.is_descending)) if after.rank >= 0 else (0, 0)
        arguments += (str(max(0, min(number, MAX_POSITION))) for number in bound)
    return arguments


def _decode_status(_: requests.CountJobs, reply: list[int]) -> requests.QueueStatus:
    is_paused, *counts = reply
    return requests.QueueStatus(dict(zip(STATES, counts, strict=True)), is_paused == 1)


def _encode_prune(request: requests.PruneJobs) -> list[str]:
    return [
        encode_optional(request.keep_ms),
        encode_optional(request.keep_count),
        _encode_limit(request.limit),
    ]


def _encode_swap(request: requests.SwapMetadata) -> list[str]:
    return [
        f"{request.kind} {request.name}",
        encode_optional(request.expected),
        encode_optional(request.value),
    ]


def _encode_id(request: requests.CancelJob | requests.RetryJob | requests.RemoveJob) -> list[str]:
    return [request.id]


def _decode_flag(_: requests.Request[bool], reply: int) -> bool:
    return reply == 1


def _keep_reply(_: requests.Request[Any], reply: int | None) -> int | None:
    return reply


OPERATIONS: dict[type, Operation] = {
    requests.AddJobs: Operation(Script("add_jobs"), _encode_add, _decode_add, creates_queue=True),
    requests.SettleAndClaim: Operation(
        Script("settle_and_claim"), _encode_settle_and_claim, _decode_settle_and_claim
    ),
    requests.UpdateJob: Operation(Script("update_job"), _encode_update, _decode_flag),
    requests.SyncHistory: Operation(Script("sync_history"), _encode_sync, _decode_sync),
    requests.SendSignal: Operation(
        Script("send_signal"), lambda request: [request.id, request.text], lambda _, status: status.decode()
    ),
    requests.RenewLeases: Operation(
        Script("renew_leases"),
        lambda request: [str(request.lease_ms), *chain.from_iterable(request.leases)],
        lambda _, statuses: statuses.decode().split(),
    ),
    requests.GetJobs: Operation(
        Script("get_jobs"), lambda request: [" ".join(request.parts), *request.ids], _decode_get
    ),
    requests.ListJobs: Operation(Script("list_jobs"), _encode_list, _decode_page),
    requests.CountJobs: Operation(Script("count_jobs"), lambda _: STATES, _decode_status),
    requests.CancelJob: Operation(Script("cancel_job"), _encode_id, _decode_flag),
    requests.RetryJob: Operation(Script("retry_job"), _encode_id, _decode_flag),
    requests.RemoveJob: Operation(Script("remove_job"), _encode_id, _decode_flag),
    requests.PurgeJobs: Operation(
        Script("purge_jobs"), lambda request: [request.state, _encode_limit(request.limit)], _keep_reply
    ),
    requests.PruneJobs: Operation(Script("prune_jobs"), _encode_prune, _keep_reply),
    requests.SetPaused: Operation(
        Script("set_paused"),
        lambda request: [_encode_flag(request.is_paused)],
        _keep_reply,
        creates_queue=True,
    ),
    requests.SwapMetadata: Operation(
        Script("swap_metadata"), _encode_swap, lambda _, text: decode_text(text), creates_queue=True
    ),
}
