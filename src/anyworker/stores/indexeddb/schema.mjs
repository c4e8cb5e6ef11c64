// Stored format 2 in IndexedDB. The database's version is the format.
//
// A request to IndexedDB is slow, a write most of all, and each index entry adds to it. So an ordinary job is
// in one index. And a running job is stored as waiting, with a lease in its queue's record, so that a claim
// or a renewal is one write in all.

import { StoreError } from "../relay/errors.mjs";
import { getResult } from "./idb.mjs";

export const JOBS = "job_records"; // The fields of a JobRecord, and those of `getIndexFields`.
export const PARTS = "job_parts"; // By [queue, id, part]. A history entry's key ends with its index.
export const QUEUES = "queue_records"; // {queue, sequence, is_paused, counts, leases, leased_at}
export const RATES = "rate_windows"; // {queue, name, starts: [{expires_at, count}]}
export const METADATA = "metadata"; // By [queue, kind, name].
export const STORE_NAMES = [JOBS, PARTS, QUEUES, RATES, METADATA];
// They stay, empty, after a migration: only a change of version can delete them.
export const FORMAT_1_STORE_NAMES = ["jobs", "payloads", "queues"];

/** It divides a state in the index "order", so that no claim or prune scans past jobs that it must skip. */
export const Subset = {
  DEFAULT: 0,
  BLOCKED: 1, // Waiting for its concurrency key.
  OWN_KEEP: 2, // Completed or cancelled, with a `keep_ms`.
  COUNT_EXEMPT: 3, // The same, and exempt from `keep_count`.
  LEASED: 4, // Cancelled, and its handler has not returned.
};

const MAX_PRIORITY = 2 ** 31 - 1;

export const isUnfinished = (job) => ["delayed", "waiting", "running"].includes(job.state);
export const isPrunable = (job) => job.state === "completed" || job.state === "cancelled";
export const needsKey = (job) => job.concurrency_key != null && (isUnfinished(job) || !!job.lease);

function getSubset(job) {
  if (!isPrunable(job)) return job.is_blocked && job.state === "waiting" ? Subset.BLOCKED : Subset.DEFAULT;
  if (job.lease) return Subset.LEASED;
  if (job.keep_ms == null) return Subset.DEFAULT;
  return job.is_count_exempt ? Subset.COUNT_EXEMPT : Subset.OWN_KEEP;
}

/** As in `JobRecord.position`. */
export function getRank(job) {
  if (job.state === "waiting") return MAX_PRIORITY - job.priority;
  return (job.state === "delayed" ? job.due_at : job.state === "running" ? job.started_at : job.finished_at) ?? 0;
}

/** A job that lacks a field of an index is not in that index. */
export function getIndexFields(job) {
  const subset = getSubset(job);
  const hasOwnKeep = subset === Subset.OWN_KEEP || subset === Subset.COUNT_EXEMPT;
  return {
    subset,
    rank: getRank(job),
    delay_end: job.state === "delayed" ? (job.due_at ?? 0) : undefined,
    key_rank: needsKey(job) ? Number(!!job.is_blocked) : undefined,
    keep_end: hasOwnKeep ? job.finished_at + job.keep_ms : undefined,
    // Cancelling a parent does not read its finished children, unless they have children of their own.
    cascade_id: isUnfinished(job) || job.child_count ? job.parent_id : undefined,
  };
}

/** @param {IDBDatabase} database */
function createStores(database) {
  const jobs = database.createObjectStore(JOBS, { keyPath: ["queue", "id"] });
  jobs.createIndex("order", ["queue", "state", "subset", "type", "rank", "sequence"]);
  jobs.createIndex("delay", ["queue", "delay_end"]);
  jobs.createIndex("key", ["queue", "concurrency_key", "key_rank", "sequence"]);
  jobs.createIndex("retention", ["queue", "keep_end"]);
  jobs.createIndex("parent", ["queue", "cascade_id", "sequence"]);
  database.createObjectStore(PARTS);
  database.createObjectStore(QUEUES, { keyPath: "queue" });
  database.createObjectStore(RATES, { keyPath: ["queue", "name"] });
  database.createObjectStore(METADATA);
}

export const hasStores = (database, names) => names.every((name) => database.objectStoreNames.contains(name));

/** Returns null, and creates nothing, if there is no database of that name. */
async function openExisting(name) {
  const request = indexedDB.open(name);
  let isAbsent = false;
  request.onupgradeneeded = () => {
    isAbsent = true;
    request.transaction?.abort();
  };
  request.addEventListener("error", (event) => event.preventDefault()); // Or Firefox reports it as uncaught.
  return getResult(request).catch((error) => (isAbsent ? null : Promise.reject(error)));
}

/**
 * It inspects the database first, since an upgrade would disturb another program's connections.
 * @returns {Promise<IDBDatabase>}
 */
export async function openDatabase(name, format) {
  let database = await openExisting(name);
  if (!database || (database.version === 1 && hasStores(database, FORMAT_1_STORE_NAMES))) {
    database?.close();
    const request = indexedDB.open(name, format);
    request.onupgradeneeded = () => createStores(request.result);
    database = await getResult(request);
  }
  if (database.version === format && hasStores(database, STORE_NAMES)) return database;
  database.close();
  throw new StoreError(
    database.version > format
      ? `it has format ${database.version}; this anyworker knows ${format}. Upgrade it.`
      : "it is another program's database. Give the queue a name of its own.",
  );
}
