// Moves the records of format 1 into the object stores of format 2. Python converts them (store.py).
//
// Each batch is one transaction, which also deletes its old records, so any tab can resume the migration.

import { getResult, readCursor, runTransaction } from "./idb.mjs";
import { appendErrors, appendHistory, writeText } from "./parts.mjs";
import { RateWindow } from "./rates.mjs";
import { asArray, asInteger, asText } from "./records.mjs";
import { FORMAT_1_STORE_NAMES, hasStores, STORE_NAMES } from "./schema.mjs";
import { QueueTransactions } from "./transaction.mjs";

const MAX_BATCH_SIZE = 250;
const MAX_BATCH_BYTES = 4 * 2 ** 20;
const ALL_STORE_NAMES = [...FORMAT_1_STORE_NAMES, ...STORE_NAMES];

const getKey = (job) => [job.queue, job.id];

/** Resolves once no record of format 1 is left. `convertJobs` takes `Format1Job`s, each with its `queue`. */
export async function migrateDatabase(database, constants, convertJobs) {
  if (!hasStores(database, FORMAT_1_STORE_NAMES)) return;
  const read = (action) => runTransaction(database, FORMAT_1_STORE_NAMES, "readonly", action);
  const write = (action) =>
    runTransaction(database, ALL_STORE_NAMES, "readwrite", async (transaction) => {
      const transactions = new QueueTransactions(transaction, constants);
      await action(transaction, transactions);
      transactions.flush();
    });
  const oldQueues = await read((transaction) => getResult(transaction.objectStore("queues").getAll()));
  const leases = new Map(
    oldQueues.flatMap(({ queue, leases }) => asArray(leases).map((lease) => [`${queue} ${lease?.id}`, lease])),
  );
  let range; // From the start, a cursor would step over all the deleted records.
  for (let batch; (batch = await read((transaction) => readBatch(transaction, range))).length; ) {
    const oldJobs = batch.map((job) => applyLease(job, leases.get(`${job.queue} ${job.id}`)));
    const conversions = await convertJobs(oldJobs.map(toFormat1Job));
    await write((transaction, transactions) => moveBatch(transaction, transactions, oldJobs, conversions));
    range = IDBKeyRange.lowerBound(getKey(batch[0]));
  }
  if (oldQueues.length) await write(moveQueues);
}

function readBatch(transaction, range) {
  let size = 0;
  const isLast = (job, count) => count === MAX_BATCH_SIZE || (size += asText(job.meta)?.length ?? 0) > MAX_BATCH_BYTES;
  return readCursor(transaction.objectStore("jobs").openCursor(range), isLast);
}

/** Format 1 stored a running job as waiting, with a lease in its queue's record. */
function applyLease(job, lease) {
  return lease ? { ...job, state: "running", due: lease.due, token: lease.token, attempts: lease.attempts } : job;
}

function toFormat1Job(job) {
  const texts = ["queue", "id", "type", "state", "meta"].map((name) => [name, String(job[name])]);
  const integers = ["priority", "seq", "due", "attempts"].map((name) => [name, asInteger(job[name])]);
  return Object.fromEntries([...texts, ...integers]);
}

/** Moves a prefix of `oldJobs`: it stops after MAX_BATCH_BYTES of data. */
async function moveBatch(idbTransaction, transactions, oldJobs, conversions) {
  const [jobs, payloads] = [idbTransaction.objectStore("jobs"), idbTransaction.objectStore("payloads")];
  // Every tab moves records in key order, so if the first is left, so are the others.
  if (!(await getResult(jobs.getKey(getKey(oldJobs[0]))))) return;
  const windows = new Map();
  let [size, lastKey] = [0, getKey(oldJobs[0])];
  for (const [index, old] of oldJobs.entries()) {
    const { queue, job, schedule, rate } = conversions[index];
    const transaction = await transactions.loadQueue(queue);
    lastKey = getKey(old);
    if (schedule) transaction.metadata.put(schedule, [queue, "schedule", String(old.id)]);
    if (rate) {
      const key = `${queue} ${rate}`;
      if (!windows.has(key)) windows.set(key, await RateWindow.load(transaction, rate));
      windows.get(key).addStarts(1, asInteger(old.due));
    }
    if (!job) continue;
    const data = asText(old.data ?? (await getResult(payloads.get(lastKey)))?.data);
    await insertConvertedJob(transaction, job, old, data);
    if ((size += data?.length ?? 0) > MAX_BATCH_BYTES) break;
  }
  for (const window of windows.values()) window.save();
  for (const store of [jobs, payloads]) store.delete(IDBKeyRange.bound(getKey(oldJobs[0]), lastKey));
}

async function insertConvertedJob(transaction, record, old, data) {
  const { is_leased, result, errors = [], history = [], ...fields } = record;
  const job = { ...fields, queue: transaction.queue, history_length: undefined };
  if (is_leased) job.lease = { token: String(old.token), end: asInteger(old.due) };
  writeText(transaction, job, "data", data);
  writeText(transaction, job, "result", result);
  if (errors.length) await appendErrors(transaction, job, errors);
  for (const entry of history) appendHistory(transaction, job, entry);
  await transaction.insertJob(job);
}

async function moveQueues(idbTransaction, transactions) {
  const queues = idbTransaction.objectStore("queues");
  for (const { queue, paused } of await getResult(queues.getAll())) {
    if (!paused) continue;
    const transaction = await transactions.loadQueue(queue);
    transaction.status.is_paused = transaction.isDirty = true;
  }
  queues.clear();
}
