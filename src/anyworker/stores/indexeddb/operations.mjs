// Executes the requests of stores/requests.py. The caller holds the transaction.

import { endDelays, settleAndClaim } from "./claims.mjs";
import { syncHistory } from "./history.mjs";
import { getResult } from "./idb.mjs";
import { renewLeases, updateJob } from "./leases.mjs";
import { addJob, cancelJob, deleteJobs, getInitialFields, isRetriable, removeJob, retryJob } from "./lifecycle.mjs";
import { limitToReplySize, readRecords } from "./parts.mjs";
import { RateWindow } from "./rates.mjs";
import { asText, STATES } from "./records.mjs";
import { comparePositions, listGroups, scanGroups } from "./scans.mjs";
import { getRank, Subset } from "./schema.mjs";
import { sendSignal } from "./suspension.mjs";
import { QueueTransactions } from "./transaction.mjs";

const PRUNABLE_STATES = ["completed", "cancelled"];
const SUBSETS_BY_STATE = {
  waiting: [Subset.DEFAULT, Subset.BLOCKED],
  completed: [Subset.DEFAULT, Subset.OWN_KEEP, Subset.COUNT_EXEMPT],
  cancelled: [Subset.DEFAULT, Subset.OWN_KEEP, Subset.COUNT_EXEMPT, Subset.LEASED],
};

export const isReadOnly = ({ operation, step }) =>
  ["GetJobs", "ListJobs", "ListQueues"].includes(operation) || (operation === "SyncHistory" && step == null);
const getJobIds = ({ ids, data_by_id, settlements, lease }) =>
  ids ?? data_by_id?.map(([id]) => id) ?? settlements?.map(({ id }) => id) ?? (lease && [lease.id]);

/** Returns the result of each request, and a `[queue, events]` for each queue that has events. */
export async function executeRequests(idbTransaction, requests, constants) {
  const transactions = new QueueTransactions(idbTransaction, constants);
  const results = [];
  for (const request of requests) {
    if (request.operation === "ListQueues") transactions.flush();
    const transaction = await transactions.loadQueue(request.queue, getJobIds(request));
    transaction.now = Date.now();
    results.push(await HANDLERS[request.operation](transaction, request));
  }
  transactions.flush();
  const withEvents = [...transactions.byQueue.values()].filter(({ events }) => events.length);
  return { results, eventsByQueue: withEvents.map(({ queue, events }) => [queue, events]) };
}

async function addJobs(transaction, { options, data_by_id, may_replace }) {
  const fields = getInitialFields(transaction, options);
  const oldJobs = await transaction.findJobs(data_by_id.map(([id]) => id));
  const existing_ids = [];
  for (const [index, [id, data]] of data_by_id.entries()) {
    const old = oldJobs[index];
    if (old && !(may_replace && isRetriable(old))) existing_ids.push(id);
    else await addJob(transaction, fields, id, data, old);
  }
  return { created_at: transaction.now, existing_ids };
}

async function getJobs(transaction, { ids, parts }) {
  return readRecords(transaction, limitToReplySize(transaction, await transaction.findJobs(ids), parts), parts);
}

async function findRunningJobs(transaction, { type, after, is_descending, limit }) {
  const compare = (first, second) => (is_descending ? -1 : 1) * comparePositions(first, second);
  const ids = [...transaction.leases.values()]
    .filter((lease) => lease.state === "running" && (!type || lease.type === type))
    .map((lease) => ({ id: lease.id, rank: getRank(lease), sequence: lease.sequence }))
    .filter((position) => !after || compare(position, after) > 0)
    .sort(compare)
    .slice(0, limit)
    .map((position) => position.id);
  return (await transaction.findJobs(ids)).filter(Boolean);
}

/** `request` has the fields of ListJobs, or only `state` and `limit`. */
async function findJobsInState(transaction, request) {
  const { state, type, limit, after, is_descending } = request;
  if (state === "running") return findRunningJobs(transaction, request);
  const groups = await listGroups(transaction, state, SUBSETS_BY_STATE[state] ?? [Subset.DEFAULT], type);
  return scanGroups(transaction, groups, limit, { after, isDescending: is_descending });
}

async function listJobs(transaction, request) {
  const found = await findJobsInState(transaction, request);
  const jobs = limitToReplySize(transaction, found, request.parts);
  return { jobs: await readRecords(transaction, jobs, request.parts), is_truncated: jobs.length < found.length };
}

async function countJobs(transaction) {
  await endDelays(transaction);
  const counts = Object.fromEntries(STATES.map((state) => [state, transaction.getCount(state)]));
  return { counts, is_paused: transaction.status.is_paused };
}

async function purgeJobs(transaction, request) {
  return deleteJobs(transaction, await findJobsInState(transaction, request));
}

async function pruneJobs(transaction, { keep_ms, keep_count, limit }) {
  if (!limit) return 0; // To IndexedDB, a count of 0 means no limit.
  for (const window of await RateWindow.loadAll(transaction)) if (!window.startCount) window.save();
  let count = await transaction.deleteJobs(await transaction.findByTime("retention", transaction.now, limit));
  const deleteOldest = async (state, subsets, maxCount, maxRank) => {
    if (Math.min(maxCount, limit - count) <= 0) return;
    const groups = await listGroups(transaction, state, subsets);
    const jobs = await scanGroups(transaction, groups, Math.min(maxCount, limit - count), { maxRank });
    count += await transaction.deleteJobs(jobs);
  };
  for (const state of keep_ms == null ? [] : PRUNABLE_STATES) {
    await deleteOldest(state, [Subset.DEFAULT], transaction.getCount(state), transaction.now - keep_ms);
  }
  for (const state of keep_count == null ? [] : PRUNABLE_STATES) {
    const surplusCount = transaction.getCount(state) - transaction.getCount(`${state}_exempt`) - keep_count;
    await deleteOldest(state, [Subset.DEFAULT, Subset.OWN_KEEP], surplusCount, Infinity);
  }
  return count;
}

function setPaused(transaction, { is_paused }) {
  transaction.status.is_paused = is_paused;
  transaction.isDirty = true;
  transaction.emit("released", { id: "", type: "" });
}

function listQueues(transaction) {
  return getResult(transaction.queues.getAllKeys());
}

async function swapMetadata(transaction, { kind, name, expected, value }) {
  const key = [transaction.queue, kind, name];
  const current = asText(await getResult(transaction.metadata.get(key))) ?? null;
  if (current !== expected || current === value) return current;
  if (value === null) transaction.metadata.delete(key);
  else transaction.metadata.put(value, key);
  return value;
}

/** Makes a handler for a request with an `id`. `action` gets that job, or null. */
const applyToJob = (action) => async (transaction, { id }) => action(transaction, await transaction.findJob(id));

const HANDLERS = {
  AddJobs: addJobs,
  CancelJob: applyToJob(cancelJob),
  CountJobs: countJobs,
  GetJobs: getJobs,
  ListJobs: listJobs,
  ListQueues: listQueues,
  PruneJobs: pruneJobs,
  PurgeJobs: purgeJobs,
  RemoveJob: applyToJob(removeJob),
  RenewLeases: renewLeases,
  RetryJob: applyToJob(retryJob),
  SendSignal: sendSignal,
  SetPaused: setPaused,
  SettleAndClaim: settleAndClaim,
  SwapMetadata: swapMetadata,
  SyncHistory: syncHistory,
  UpdateJob: updateJob,
};
