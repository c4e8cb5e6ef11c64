// What a child reports to its parent: its progress and its outcome.

import { isUnfinished } from "./schema.mjs";
import { deliverEntry } from "./suspension.mjs";

export const FINISHED_PERMILLE = 1000;

/** A job with a higher `sequence` than the child's has reused the parent's id. */
export const isChildOf = (job, parent) => job.parent_id === parent.id && parent.sequence < job.sequence;

async function findParent(transaction, job) {
  const parent = job.parent_id != null && (await transaction.findJob(job.parent_id));
  return parent && isChildOf(job, parent) ? parent : null;
}

export function getPermille(job) {
  if (!isUnfinished(job)) return FINISHED_PERMILLE;
  return job.child_count ? Math.floor((job.child_permille ?? 0) / job.child_count) : (job.permille ?? 0);
}

export async function addToChildTotals(transaction, parent, { count = 0, permille = 0 }) {
  const oldPermille = getPermille(parent);
  parent.child_count = (parent.child_count ?? 0) + count;
  parent.child_permille = (parent.child_permille ?? 0) + permille;
  transaction.saveJobLater(parent);
  const change = getPermille(parent) - oldPermille;
  if (change) transaction.emitOnce("progress", parent);
  await reportProgress(transaction, parent, change);
}

/** `change` is the change in the permille of `job`. */
export async function reportProgress(transaction, job, change) {
  const parent = change && (await findParent(transaction, job));
  if (parent) await addToChildTotals(transaction, parent, { permille: change });
}

export function deliverOutcome(transaction, parent, childId, state, detail) {
  const entry = { kind: "child", text: `${childId} ${state} ${detail ?? ""}` };
  return deliverEntry(transaction, parent, entry, state !== "completed");
}

/** `oldPermille` is that of `job` before it finished or was deleted. */
export async function reportOutcome(transaction, job, oldPermille, state, detail) {
  const parent = await findParent(transaction, job);
  if (!parent) return;
  if (parent.state !== "completed") await deliverOutcome(transaction, parent, job.id, state, detail);
  await addToChildTotals(transaction, parent, { permille: FINISHED_PERMILLE - oldPermille });
}
