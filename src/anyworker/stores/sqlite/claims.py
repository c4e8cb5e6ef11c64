"""The requests of a consumer: claiming jobs, holding their leases, and settling them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from heapq import merge
from itertools import groupby, islice
from typing import Any

from anyworker.stores.codec import to_json
from anyworker.stores.records import (
    EXPIRY_ERROR,
    MAX_LEASE_DOUBLINGS,
    NEVER,
    RELEASED,
    Claim,
    Event,
    JobRecord,
    LeaseStatus,
    Part,
    Rate,
    Settlement,
)
from anyworker.stores.requests import MAX_TIMER_COUNT, ClaimResult, RenewLeases, SettleAndClaim, UpdateJob
from anyworker.stores.sqlite.history import clear_history, create_child_entry
from anyworker.stores.sqlite.queries import IN_GROUP, RECORD_COLUMNS, build_records, read_records, scan_group
from anyworker.stores.sqlite.schema import Subset
from anyworker.stores.sqlite.transaction import IN_ARRAY, ChildChange, JobRow, QueueTransaction
from anyworker.stores.sqlite.transitions import cancel_descendants, finish_row, report_change, update_parents

_CLAIMED_PARTS: frozenset[Part] = frozenset({"data", "errors"})
_CLAIMED_COLUMNS = RECORD_COLUMNS.format(state="'running'", runs=1, started_at="?", is_leased=1)
_LEASE_END = f"? + (? << min(expiry_count, {MAX_LEASE_DOUBLINGS}))"
_CLOCK_TOLERANCE_MS = 1000
_NO_PLAIN_ROW = (None,) * 6
_create_tuple = tuple.__new__


def settle_and_claim(transaction: QueueTransaction, request: SettleAndClaim) -> ClaimResult:
    refused_ids = []
    # A drop cancels descendants, so it must not come between the read and the UPDATE of `_settle_all`.
    for _, settlements in groupby(request.settlements, lambda settlement: settlement.outcome == "drop"):
        refused_ids += _settle_all(transaction, list(settlements))
    update_parents(transaction)
    return _claim(transaction, request.claim, refused_ids) if request.claim else ClaimResult(refused_ids, ())


def _settle_all(transaction: QueueTransaction, settlements: Sequence[Settlement]) -> list[str]:
    """Plain completions, the ordinary case, share one UPDATE."""
    query = """SELECT id, sequence, type, token, parent_id, own_permille + 0 FROM job
        WHERE NOT (is_revoked OR is_count_exempt OR child_count) AND concurrency_key IS NULL
        AND queue = ? AND id"""
    rows = transaction.execute_for(query, (transaction.queue,), [settlement.id for settlement in settlements])
    plain_rows = {row[0]: row for row in rows}
    refused_ids, sequences, results = [], [], []
    completed_ids = set()
    for settlement in settlements:
        job_id, token, outcome, result, error, _, clears_history, _, _ = settlement
        _, sequence, job_type, stored_token, parent_id, permille = plain_rows.pop(job_id, _NO_PLAIN_ROW)
        if stored_token == token and outcome == "complete" and error is None and not clears_history:
            sequences.append(sequence)
            completed_ids.add(job_id)
            transaction.events.append(_create_tuple(Event, ("completed", job_id, job_type, None)))
            if result is not None:
                results.append((sequence, result))
            if parent_id is not None:
                entry = create_child_entry(job_id, "completed", result)
                transaction.child_changes[parent_id].append(ChildChange(sequence, 1000 - permille, entry))
        elif (
            job_id not in completed_ids
            and (row := _find_current_row(transaction, job_id))
            and row.token == token
        ):
            _settle(transaction, row, settlement)
        else:
            refused_ids.append(job_id)
    if sequences:
        transaction.execute_for(
            """UPDATE job SET state = 'completed', token = NULL, lease_end = NULL, expiry_count = 0,
            is_isolated = 0, finished_at = ? WHERE sequence""",
            (transaction.now,),
            sequences,
        )
        transaction.add_to_status("running", -len(sequences))
        transaction.add_to_status("completed", len(sequences))
    if results:
        transaction.execute_many("INSERT OR REPLACE INTO job_result VALUES (?, ?)", results)
    return refused_ids


def _find_current_row(transaction: QueueTransaction, job_id: str) -> JobRow | None:
    """The row, with the effects of its descendants' earlier settlements."""
    row = transaction.find_row(job_id)
    if row and row.child_count and transaction.child_changes:
        update_parents(transaction)
        return transaction.find_row(job_id)
    return row


def _end_lease(row: JobRow) -> JobRow:
    state = "waiting" if row.state == "running" else row.state
    return replace(
        row, state=state, token=None, lease_end=None, is_revoked=0, is_isolated=0, read_length=None
    )


def _settle(transaction: QueueTransaction, old: JobRow, settlement: Settlement) -> None:
    new, outcome = _end_lease(old), settlement.outcome
    if old.is_revoked:
        transaction.update_row(old, new, RELEASED if new.state == "waiting" else None)
        return
    _write_parts(transaction, new, settlement)
    if outcome in ("retry", "release", "unclaim", "suspend"):
        new.attempts -= 1
    if outcome in ("release", "unclaim"):
        new.run_count -= outcome == "unclaim"
        transaction.update_row(old, new, RELEASED)
        return
    new.expiry_count = 0
    if outcome == "complete":
        new.state = "completed"
        finish_row(transaction, old, new, settlement.result)
    elif outcome == "drop":
        new.state = "cancelled"
        finish_row(transaction, old, new)
        cancel_descendants(transaction, new)
    elif outcome == "fail" and (settlement.delay_ms is None or new.attempts >= new.max_attempts):
        new.state = "failed"
        finish_row(transaction, old, new, settlement.error)
    elif outcome == "suspend":
        _suspend(transaction, old, new, settlement)
    else:
        if settlement.delay_ms:
            new.state, new.due_at = "delayed", transaction.now + settlement.delay_ms
        transaction.update_row(old, new, "retrying")


def _suspend(transaction: QueueTransaction, old: JobRow, new: JobRow, settlement: Settlement) -> None:
    new.read_length, new.wake_length = settlement.read_length or 0, settlement.wake_length
    delay_ms = 0 if new.should_wake else settlement.delay_ms
    new.state = "waiting" if delay_ms == 0 else "delayed"
    new.due_at = NEVER if delay_ms is None else transaction.now + delay_ms
    transaction.update_row(old, new, None if delay_ms is None else RELEASED)


def _write_parts(transaction: QueueTransaction, row: JobRow, settlement: Settlement) -> None:
    if settlement.outcome == "complete" and settlement.result is not None:
        transaction.execute(
            "INSERT OR REPLACE INTO job_result VALUES (?, ?)", (row.sequence, settlement.result)
        )
    if settlement.error is not None:
        transaction.append_error(row.sequence, settlement.error)
    if settlement.clears_history:
        clear_history(transaction, row)


def _expire_leases(transaction: QueueTransaction) -> None:
    for old in transaction.select_rows(
        "INDEXED BY job_lease WHERE queue = ? AND lease_end <= ? LIMIT ?",
        (transaction.queue, transaction.now, MAX_TIMER_COUNT),
    ):
        new = _end_lease(old)
        event = RELEASED if new.state == "waiting" else None
        if not old.is_revoked:
            new.expiry_count += 1
            if not old.is_isolated:
                new.attempts -= 1
            else:
                transaction.append_error(old.sequence, EXPIRY_ERROR)
                event = "retrying"
                if new.attempts >= new.max_attempts or new.expiry_count > new.max_attempts:
                    new.state, new.attempts = "failed", new.max_attempts
                    finish_row(transaction, old, new, EXPIRY_ERROR)
                    continue
        transaction.update_row(old, new, event)
    update_parents(transaction)


def end_delays(transaction: QueueTransaction) -> None:
    row_count = transaction.execute(
        """UPDATE job SET state = 'waiting' WHERE sequence IN (SELECT sequence FROM job INDEXED BY job_delay
        WHERE queue = ? AND state = 'delayed' AND due_at <= ? LIMIT ?)""",
        (transaction.queue, transaction.now, MAX_TIMER_COUNT),
    ).rowcount
    transaction.add_to_status("delayed", -row_count)
    transaction.add_to_status("waiting", row_count)


def _read_timers(transaction: QueueTransaction) -> Any:
    """Returns is_paused, leased_at, and the first ends of a delay and of a lease."""
    return transaction.execute(
        """SELECT is_paused, leased_at,
            (SELECT min(due_at) + 0 FROM job INDEXED BY job_delay WHERE queue = :queue AND state = 'delayed'),
            (SELECT min(lease_end) + 0 FROM job INDEXED BY job_lease
                WHERE queue = :queue AND lease_end IS NOT NULL)
        FROM (SELECT 1) LEFT JOIN queue_status ON queue = :queue""",
        {"queue": transaction.queue},
    ).fetchone()


def _correct_for_clock_step(transaction: QueueTransaction, leased_at: int | None) -> bool:
    """After the clock has stepped back, moves the leases and rate windows back with it."""
    if leased_at is None or (step_ms := leased_at - transaction.now) <= _CLOCK_TOLERANCE_MS:
        return False
    parameters = (step_ms, transaction.queue)
    for statement in (
        "UPDATE job SET lease_end = lease_end - ? WHERE queue = ? AND lease_end IS NOT NULL",
        "UPDATE OR REPLACE rate_window SET expires_at = expires_at - ? WHERE queue = ?",
        "UPDATE queue_status SET leased_at = leased_at - ? WHERE queue = ?",
    ):
        transaction.execute(statement, parameters)
    return True


def _record_lease_time(transaction: QueueTransaction, leased_at: int | None) -> None:
    if transaction.now - (leased_at or 0) > _CLOCK_TOLERANCE_MS / 10:  # Saves a statement in most claims.
        transaction.execute(
            """INSERT INTO queue_status (queue, leased_at) VALUES (?, ?)
            ON CONFLICT (queue) DO UPDATE SET leased_at = excluded.leased_at""",
            (transaction.queue, transaction.now),
        )


def _claim(transaction: QueueTransaction, claim: Claim, refused_ids: Sequence[str]) -> ClaimResult:
    now = transaction.now
    is_paused, leased_at, delay_end, lease_end = _read_timers(transaction)
    if _correct_for_clock_step(transaction, leased_at):
        return _claim(transaction, claim, refused_ids)
    if is_paused:
        return ClaimResult(refused_ids, ())
    if claim.is_repeat and (jobs := _find_claimed(transaction, claim.token)):
        return ClaimResult(refused_ids, jobs, None if len(jobs) >= claim.limit else 0)
    if has_due_delay := delay_end is not None and delay_end <= now:
        end_delays(transaction)
    if has_due_lease := lease_end is not None and lease_end <= now:
        _expire_leases(transaction)
    allowances = {rate.type: _get_allowance(transaction, rate) for rate in claim.rates}
    rows = _select_waiting(transaction, claim, allowances)
    jobs = build_records(transaction, rows, _CLAIMED_PARTS)
    is_truncated = len(jobs) < len(rows)
    if jobs:
        _start_jobs(transaction, claim, jobs)
        _record_lease_time(transaction, leased_at)
    if len(jobs) == claim.limit:
        return ClaimResult(refused_ids, jobs)
    if jobs or has_due_delay or has_due_lease:
        _, _, delay_end, lease_end = _read_timers(transaction)
    rate_ends = [] if is_truncated else _find_rate_ends(transaction, claim)
    ends = [end for end in (delay_end, lease_end, *rate_ends) if end is not None]
    wait_ms = 0 if is_truncated else max(0, min(ends) - now) if ends else None
    return ClaimResult(refused_ids, jobs, wait_ms, bool(rate_ends))


def _find_claimed(transaction: QueueTransaction, token: str) -> list[JobRecord]:
    query = """SELECT sequence FROM job INDEXED BY job_lease
        WHERE queue = ? AND lease_end IS NOT NULL AND token = ? AND NOT is_revoked
        ORDER BY priority DESC, sequence"""
    sequences = [sequence for (sequence,) in transaction.execute(query, (transaction.queue, token))]
    return read_records(transaction, sequences, _CLAIMED_PARTS)


def _filter_waiting_types(transaction: QueueTransaction, types: Sequence[str] | None) -> Sequence[str]:
    if types is None:
        return transaction.list_types("waiting", Subset.DEFAULT)
    query = f"""SELECT DISTINCT value FROM json_each(?) AS claimed_type
        WHERE EXISTS (SELECT 1 FROM job {IN_GROUP.replace("type = ?", "job.type = claimed_type.value")})"""
    parameters = (to_json(types), transaction.queue, "waiting", Subset.DEFAULT.value)
    return [job_type for (job_type,) in transaction.execute(query, parameters)]


def _select_waiting(
    transaction: QueueTransaction, claim: Claim, allowances: dict[str, int]
) -> list[Sequence[Any]]:
    """Returns rows with RECORD_COLUMNS, as they will be after the claim."""
    types = claim.types
    if types is None or len(types) > 1:
        types = _filter_waiting_types(transaction, types)
    groups = [
        ((transaction.queue, "waiting", 0, job_type), min(claim.limit, allowances.get(job_type, claim.limit)))
        for job_type in types
    ]
    if len(groups) == 1:
        ((group, limit),) = groups
        query = f"SELECT {_CLAIMED_COLUMNS} FROM job {IN_GROUP} ORDER BY rank, sequence LIMIT ?"
        return transaction.execute(query, (transaction.now, *group, limit)).fetchall()
    positions = merge(*(islice(scan_group(transaction, group), limit) for group, limit in groups))
    sequences = [position.sequence for position in islice(positions, claim.limit)]
    query = f"SELECT {_CLAIMED_COLUMNS} FROM job WHERE sequence {IN_ARRAY} ORDER BY rank, sequence"
    return transaction.execute(query, (transaction.now, to_json(sequences))).fetchall()


def _start_jobs(transaction: QueueTransaction, claim: Claim, jobs: list[JobRecord]) -> None:
    now = transaction.now
    transaction.execute_for(
        f"""UPDATE job SET state = 'running', token = ?, lease_end = {_LEASE_END}, started_at = ?,
        attempts = attempts + 1, run_count = run_count + 1 WHERE sequence""",
        (claim.token, now, claim.lease_ms, now),
        [job.sequence for job in jobs],
    )
    transaction.add_to_status("waiting", -len(jobs))
    transaction.add_to_status("running", len(jobs))
    transaction.events += [_create_tuple(Event, ("started", job.id, job.type, None)) for job in jobs]
    if claim.rates:
        start_counts = Counter(job.type for job in jobs)
        transaction.execute_many(
            """INSERT INTO rate_window VALUES (?, ?, ?, ?) ON CONFLICT (queue, name, expires_at)
            DO UPDATE SET start_count = start_count + excluded.start_count""",
            [
                (transaction.queue, rate.name, now + rate.period_ms, start_counts[rate.type])
                for rate in claim.rates
                if start_counts[rate.type]
            ],
        )


def _read_window(transaction: QueueTransaction, rate: Rate) -> Any:
    """Returns the number of starts that count against `rate`, and when the first stops counting."""
    query = """SELECT coalesce(sum(start_count), 0), min(expires_at) FROM rate_window
        WHERE queue = ? AND name = ? AND expires_at > ?"""
    return transaction.execute(query, (transaction.queue, rate.name, transaction.now)).fetchone()


def _get_allowance(transaction: QueueTransaction, rate: Rate) -> int:
    start_count, _ = _read_window(transaction, rate)
    return max(0, rate.limit - int(start_count))


def _find_rate_ends(transaction: QueueTransaction, claim: Claim) -> list[int]:
    """For each rate that holds back a waiting job, when it next allows one."""
    rates = {rate.type: rate for rate in claim.rates if claim.types is None or rate.type in claim.types}
    waiting_types = _filter_waiting_types(transaction, list(rates)) if rates else ()
    windows = [_read_window(transaction, rates[job_type]) for job_type in waiting_types]
    return [expires_at for _, expires_at in windows]


def renew_leases(transaction: QueueTransaction, request: RenewLeases) -> list[LeaseStatus]:
    _, leased_at, _, _ = _read_timers(transaction)
    _correct_for_clock_step(transaction, leased_at)
    query = "SELECT id, token, sequence, is_revoked FROM job WHERE queue = ? AND id"
    rows = transaction.execute_for(query, (transaction.queue,), [lease.id for lease in request.leases])
    stored = {(job_id, token): (sequence, is_revoked) for job_id, token, sequence, is_revoked in rows}
    statuses: list[LeaseStatus] = []
    sequences = []
    for lease in request.leases:
        sequence, is_revoked = stored.get(lease, (None, None))
        statuses.append("lost" if sequence is None else "revoked" if is_revoked else "valid")
        if sequence is not None:
            sequences.append(sequence)
    if sequences:
        update = f"UPDATE job SET lease_end = {_LEASE_END} WHERE sequence"
        transaction.execute_for(update, (transaction.now, request.lease_ms), sequences)
        _record_lease_time(transaction, leased_at)
    return statuses


def update_job(transaction: QueueTransaction, request: UpdateJob) -> bool:
    if not (row := transaction.find_leased_row(request.lease)):
        return False
    if request.progress is not None:
        transaction.execute(
            "UPDATE job SET progress = ? WHERE sequence = ?", (request.progress, row.sequence)
        )
        detail = None if row.child_count else request.progress
        transaction.events.append(Event("progress", row.id, row.type, detail))
    if request.permille is not None:
        previous_permille, row.own_permille = row.permille, request.permille
        transaction.write_counters(row)
        report_change(transaction, row, row.permille - previous_permille)
    if request.is_isolated:
        transaction.execute("UPDATE job SET is_isolated = 1 WHERE sequence = ?", (row.sequence,))
    return True
