// The request SyncHistory.

import { findValidlyLeasedJob } from "./leases.mjs";
import { addJob, getInitialFields, isRetriable, retryJob } from "./lifecycle.mjs";
import { addToChildTotals, deliverOutcome, isChildOf } from "./parents.mjs";
import { appendHistory, readHistoryPage, readRecords } from "./parts.mjs";

export async function syncHistory(transaction, { lease, start, step, step_count, children }) {
  const job = await findValidlyLeasedJob(transaction, lease);
  if (!job) return null;
  if (step != null && (job.step_count ?? 0) === step_count) {
    appendHistory(transaction, job, { kind: "step", text: step });
    transaction.saveJobLater(job);
    if (job.expiry_count || job.lease.is_isolated) {
      job.lease.is_isolated = false;
      transaction.changeJob(job, { expiry_count: 0 });
    }
    for (const group of children) await addChildren(transaction, job, group);
  }
  return { entries: await readHistoryPage(transaction, job, start), length: job.history_length ?? 0 };
}

async function addChildren(transaction, parent, { options, data_by_id }) {
  const fields = { ...getInitialFields(transaction, options), parent_id: parent.id };
  const oldJobs = await transaction.findJobs(data_by_id.map(([id]) => id));
  let count = 0;
  for (const [index, [id, data]] of data_by_id.entries()) {
    const old = oldJobs[index];
    if (old && isChildOf(old, parent)) {
      await retryJob(transaction, old);
    } else if (!old || isRetriable(old)) {
      await addJob(transaction, fields, id, data, old);
      count++;
    } else if (old.state === "completed") {
      const [{ result }] = await readRecords(transaction, [old], ["result"]);
      await deliverOutcome(transaction, parent, id, "completed", result);
    } else {
      await deliverOutcome(transaction, parent, id, "taken");
    }
  }
  await addToChildTotals(transaction, parent, { count });
}
