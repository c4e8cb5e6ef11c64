// The requests of a consumer that holds a lease, and the end of a lease by settlement or expiry.

import { finishJob } from "./lifecycle.mjs";
import { getPermille, reportProgress } from "./parents.mjs";
import { appendErrors, clearHistory, writeText } from "./parts.mjs";
import { RateWindow } from "./rates.mjs";
import { asInteger } from "./records.mjs";
import { isUnfinished } from "./schema.mjs";
import { getSuspensionChanges } from "./suspension.mjs";

const CLOCK_TOLERANCE_MS = 1000;

/** Starts or restarts the time of `lease`. */
export function extendLease(transaction, lease, leaseMs) {
  const doublings = Math.min(asInteger(lease.expiry_count), transaction.constants.maxLeaseDoublings);
  lease.end = transaction.now + leaseMs * 2 ** doublings;
  transaction.status.leased_at = transaction.now;
  transaction.isDirty = true;
}

/** After the clock has stepped back, moves the leases and rate windows back with it. */
export async function correctForClockStep(transaction) {
  const stepMs = transaction.status.leased_at - transaction.now;
  if (stepMs <= CLOCK_TOLERANCE_MS) return;
  for (const lease of transaction.leases.values()) lease.end -= stepMs;
  for (const window of await RateWindow.loadAll(transaction)) {
    for (const start of window.starts) start.expires_at -= stepMs;
    window.save();
  }
  transaction.status.leased_at = transaction.now;
  transaction.isDirty = true;
}

export async function renewLeases(transaction, { leases, lease_ms }) {
  await correctForClockStep(transaction);
  return leases.map(({ id, token }) => {
    const lease = transaction.leases.get(id);
    if (lease?.token !== token) return "lost";
    extendLease(transaction, lease, lease_ms);
    return lease.is_revoked ? "revoked" : "valid";
  });
}

export async function findValidlyLeasedJob(transaction, { id, token }) {
  const job = await transaction.findJob(id);
  return job?.lease?.token === token && !job.lease.is_revoked ? job : null;
}

export async function updateJob(transaction, { lease, progress, permille, is_isolated }) {
  const job = await findValidlyLeasedJob(transaction, lease);
  if (!job) return false;
  if (progress != null) {
    job.progress = progress;
    transaction.emit("progress", job, job.child_count ? null : progress);
  }
  if (permille != null) {
    const oldPermille = getPermille(job);
    job.permille = permille;
    await reportProgress(transaction, job, getPermille(job) - oldPermille);
  }
  if (progress != null || permille != null) transaction.saveJobLater(job);
  if (is_isolated) job.lease.is_isolated = transaction.isDirty = true;
  return true;
}

/** `event` applies if the job stays unfinished, and `detail` if it finishes. */
function endLease(transaction, job, changes, event, detail) {
  changes = { lease: undefined, suspension: undefined, ...changes };
  if (!isUnfinished(changes)) return finishJob(transaction, job, changes, detail);
  if (changes.due_at !== transaction.constants.never) transaction.emit(event, job);
  return transaction.updateJob(job, changes);
}

function endRevokedLease(transaction, job) {
  if (job.state === "running") return endLease(transaction, job, { state: "waiting" }, "released");
  return transaction.updateJob(job, { lease: undefined });
}

function getSettlementChanges(transaction, job, settlement) {
  const [{ outcome, delay_ms }, { now }] = [settlement, transaction];
  const attempts = job.attempts - 1;
  if (outcome === "release") return { state: "waiting", attempts };
  if (outcome === "unclaim") return { state: "waiting", attempts, run_count: job.run_count - 1 };
  if (outcome === "complete") return { state: "completed", expiry_count: 0 };
  if (outcome === "drop") return { state: "cancelled", expiry_count: 0 };
  if (outcome === "suspend") {
    return { ...getSuspensionChanges(transaction, job, settlement), attempts, expiry_count: 0 };
  }
  const next = { expiry_count: 0, ...(delay_ms ? { state: "delayed", due_at: now + delay_ms } : { state: "waiting" }) };
  if (outcome === "retry") return { ...next, attempts };
  return delay_ms == null || job.attempts >= job.max_attempts ? { state: "failed", expiry_count: 0 } : next;
}

async function settleJob(transaction, job, settlement) {
  const { outcome, result, error, clears_history } = settlement;
  if (outcome === "complete") writeText(transaction, job, "result", result);
  if (error != null) await appendErrors(transaction, job, [error]);
  if (clears_history) clearHistory(transaction, job);
  const event = outcome === "fail" || outcome === "retry" ? "retrying" : "released";
  const detail = outcome === "complete" ? result : outcome === "fail" ? error : null;
  await endLease(transaction, job, getSettlementChanges(transaction, job, settlement), event, detail);
}

/** Returns the ids of the settlements that match no lease. */
export async function settleJobs(transaction, settlements) {
  const jobs = await transaction.findJobs(settlements.map(({ id }) => id));
  await transaction.findJobs([...new Set(jobs.flatMap((job) => job?.parent_id ?? []))]); // In one round trip.
  const refusedIds = [];
  for (const [index, settlement] of settlements.entries()) {
    const job = jobs[index];
    if (job?.lease?.token !== settlement.token) refusedIds.push(settlement.id);
    else await (job.lease.is_revoked ? endRevokedLease(transaction, job) : settleJob(transaction, job, settlement));
  }
  return refusedIds;
}

async function expireLease(transaction, job) {
  const { attempts, max_attempts } = job;
  const changes = { state: "waiting", expiry_count: job.expiry_count + 1 };
  if (!job.lease.is_isolated) return endLease(transaction, job, { ...changes, attempts: attempts - 1 }, "released");
  await appendErrors(transaction, job, [transaction.constants.expiryError]);
  const hasFailed = attempts >= max_attempts || changes.expiry_count > max_attempts;
  if (hasFailed) Object.assign(changes, { state: "failed", attempts: max_attempts });
  return endLease(transaction, job, changes, "retrying", transaction.constants.expiryError);
}

export async function expireLeases(transaction) {
  const overdue = [...transaction.leases.values()].filter((lease) => lease.end <= transaction.now);
  const ids = overdue.slice(0, transaction.constants.maxTimerCount).map((lease) => lease.id);
  for (const [index, job] of (await transaction.findJobs(ids)).entries()) {
    if (job) await (job.lease.is_revoked ? endRevokedLease(transaction, job) : expireLease(transaction, job));
    else transaction.isDirty = transaction.leases.delete(ids[index]); // Only a damaged lease has no job.
  }
}
