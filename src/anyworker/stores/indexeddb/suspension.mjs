// Suspending a job, and the history entries that wake it.

import { appendHistory } from "./parts.mjs";
import { isUnfinished } from "./schema.mjs";

/** `urgent_length` is the length of the history up to its last urgent entry. */
const shouldWake = ({ history_length = 0, urgent_length = 0 }, { read_length, wake_length }) =>
  history_length >= (wake_length ?? Infinity) || urgent_length > (read_length ?? 0);

/** The changes to `job` for a settlement with the outcome "suspend". */
export function getSuspensionChanges({ now, constants }, job, { delay_ms, read_length, wake_length }) {
  const suspension = { read_length, wake_length };
  if (delay_ms === 0 || shouldWake(job, suspension)) return { state: "waiting", due_at: now };
  return { state: "delayed", due_at: delay_ms == null ? constants.never : now + delay_ms, suspension };
}

/** Appends a "child" or "signal" entry, and wakes the job or informs its consumer. */
export async function deliverEntry(transaction, job, entry, isUrgent) {
  appendHistory(transaction, job, entry);
  if (isUrgent) job.urgent_length = job.history_length;
  transaction.saveJobLater(job);
  if (job.state === "running") transaction.emitOnce("appended", job);
  if (job.state !== "delayed" || !job.suspension || !shouldWake(job, job.suspension)) return;
  await transaction.updateJob(job, { state: "waiting", due_at: transaction.now });
  transaction.emit("released", job);
}

export async function sendSignal(transaction, { id, text }) {
  const job = await transaction.findJob(id);
  if (!job) return "missing";
  if (!isUnfinished(job)) return "finished";
  if (job.history_length >= transaction.constants.maxHistoryLength) return "full";
  await deliverEntry(transaction, job, { kind: "signal", text }, true);
  return "sent";
}
