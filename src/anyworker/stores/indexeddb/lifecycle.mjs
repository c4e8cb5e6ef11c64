// Adding, finishing, retrying and deleting jobs, with the effects on their parents and descendants.

import { getResult, MAX_KEY } from "./idb.mjs";
import { FINISHED_PERMILLE, getPermille, reportOutcome, reportProgress } from "./parents.mjs";
import { appendHistory, writeText } from "./parts.mjs";
import { isUnfinished } from "./schema.mjs";

export const isRetriable = (job) => job?.state === "failed" || job?.state === "cancelled";

/** The fields that new jobs with these `JobOptions` have in common. */
export function getInitialFields({ queue, now, constants }, options) {
  const { delay_ms, ...fields } = { ...constants.defaultOptions, ...options };
  const times = { state: delay_ms ? "delayed" : "waiting", created_at: now, due_at: now + delay_ms };
  return { ...fields, ...times, queue, attempts: 0, run_count: 0, expiry_count: 0 };
}

/** `old` is the failed or cancelled job that it replaces, or null. */
export async function addJob(transaction, fields, id, data, old) {
  if (old) transaction.deleteJob(old);
  const job = { ...fields, id, sequence: transaction.status.sequence + 1 };
  if (old?.lease) {
    Object.assign(job, { state: "running", lease: { token: old.lease.token, end: old.lease.end, is_revoked: true } });
  }
  writeText(transaction, job, "data", data);
  await transaction.insertJob(job);
  transaction.emit("created", job);
  if (old?.lease && old.concurrency_key != null) await transaction.assignOwner(old.concurrency_key);
}

/** `changes.state` is a finished state, and `detail` the result or the error for the parent's history. */
export async function finishJob(transaction, job, changes, detail) {
  const { state } = changes;
  const oldPermille = getPermille(job);
  if (state !== "completed" && job.history_length) appendHistory(transaction, job, { kind: "stop", text: "" });
  transaction.emit(state, job);
  await transaction.updateJob(job, { ...changes, finished_at: transaction.now });
  if (job.parent_id != null) await reportOutcome(transaction, job, oldPermille, state, detail);
  if (state === "cancelled") await cancelDescendants(transaction, job);
}

export async function cancelJob(transaction, job) {
  if (!job || !isUnfinished(job)) return false;
  if (job.lease) job.lease.is_revoked = true;
  await finishJob(transaction, job, { state: "cancelled" });
  return true;
}

async function cancelDescendants(transaction, { queue, id, sequence, child_count }) {
  if (!child_count) return;
  const range = IDBKeyRange.bound([queue, id, sequence], [queue, id, MAX_KEY], true);
  for (const stored of await getResult(transaction.jobs.index("parent").getAll(range))) {
    const child = transaction.loadJob(stored);
    if (!(await cancelJob(transaction, child))) await cancelDescendants(transaction, child);
  }
}

export async function retryJob(transaction, job) {
  if (!isRetriable(job)) return false;
  if (job.history_length) appendHistory(transaction, job, { kind: "retry", text: "" });
  const state = job.lease ? "running" : "waiting";
  await transaction.updateJob(job, { state, attempts: 0, expiry_count: 0, finished_at: null });
  transaction.emit("retrying", job);
  await reportProgress(transaction, job, getPermille(job) - FINISHED_PERMILLE);
  return true;
}

/** For jobs in any state. Their descendants are not cancelled. */
export async function deleteJobs(transaction, jobs) {
  await transaction.deleteJobs(jobs);
  for (const job of jobs.filter(isUnfinished)) await reportOutcome(transaction, job, getPermille(job), "cancelled");
  return jobs.length;
}

export async function removeJob(transaction, job) {
  if (!job) return false;
  transaction.emit("cancelled", job);
  await deleteJobs(transaction, [job]);
  await cancelDescendants(transaction, job);
  return true;
}
