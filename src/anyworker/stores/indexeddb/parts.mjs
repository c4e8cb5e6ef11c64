// The parts of a job that can be large. They are stored apart, so that a state change does not rewrite them.
//
// `job.part_sizes` has the size of each such part, so that a reply is cut before anything large is read. The
// functions that write a part leave it to the caller to save the job.

import { getPrefixRange, getResult, MAX_KEY, readCursor } from "./idb.mjs";
import { asArray, asInteger, asText, toJobRecord } from "./records.mjs";

const MAX_INLINE_LENGTH = 2048; // Shorter data and results are in the job's own record.

const hasStoredPart = (job, part) => job.part_sizes?.[part] !== undefined;
const getSize = (job, part) => asText(job[part])?.length ?? asInteger(job.part_sizes?.[part]);
const parseEntry = (entry) => ({ kind: asText(entry?.kind) ?? "step", text: asText(entry?.text) ?? "" });

function setSize(job, part, size) {
  job.part_sizes = { ...job.part_sizes, [part]: size };
}

/** `part` is "data" or "result". */
export function writeText(transaction, job, part, text) {
  if (text == null) return;
  if (text.length <= MAX_INLINE_LENGTH) {
    job[part] = text;
  } else {
    transaction.parts.put(text, [job.queue, job.id, part]);
    setSize(job, part, text.length);
  }
}

export async function appendErrors(transaction, job, texts) {
  const errors = [...(await readPart(transaction, job, "errors")), ...texts];
  const keptErrors = errors.slice(-transaction.constants.maxErrorCount);
  transaction.parts.put(keptErrors, [job.queue, job.id, "errors"]);
  const size = keptErrors.reduce((total, text) => total + text.length, 0);
  setSize(job, "errors", size);
}

export function appendHistory(transaction, job, entry) {
  const index = asInteger(job.history_length);
  transaction.parts.put(entry, [job.queue, job.id, "history", index]);
  job.history_length = index + 1;
  if (entry.kind === "step") job.step_count = asInteger(job.step_count) + 1;
  setSize(job, "history", getSize(job, "history") + entry.text.length);
}

export function clearHistory(transaction, job) {
  if (!hasStoredPart(job, "history")) return;
  transaction.parts.delete(getPrefixRange(job.queue, job.id, "history"));
  job.history_length = job.step_count = job.urgent_length = undefined;
  setSize(job, "history", undefined);
}

/** The entries of a `HistoryPage`. */
export async function readHistoryPage({ parts, constants }, job, start) {
  if (start >= asInteger(job.history_length)) return [];
  const prefix = [job.queue, job.id, "history"];
  const range = IDBKeyRange.bound([...prefix, start], [...prefix, MAX_KEY]);
  let size = 0;
  const maxCount = Math.min(job.history_length - start, constants.maxHistoryPageLength);
  const isLast = (entry, count) =>
    count === maxCount || (size += parseEntry(entry).text.length) > constants.maxReplyBytes;
  return (await readCursor(parts.openCursor(range), isLast)).map(parseEntry);
}

export function deleteParts(transaction, job) {
  if (job.part_sizes) transaction.parts.delete(getPrefixRange(job.queue, job.id));
}

async function readPart(transaction, job, part) {
  const range = hasStoredPart(job, part) && getPrefixRange(job.queue, job.id, part);
  const values = range ? await getResult(transaction.parts.getAll(range)) : [];
  if (part === "history") return values.map(parseEntry);
  return part === "errors" ? asArray(values[0]).map(String) : asText(values[0]);
}

/** The jobs, which may be null, up to the first that takes the size of their parts past a reply's limit. */
export function limitToReplySize(transaction, jobs, parts) {
  let size = 0;
  const lastIndex = jobs.findIndex((job) => {
    if (job) for (const part of parts) size += getSize(job, part);
    return size > transaction.constants.maxReplyBytes;
  });
  return lastIndex < 0 ? jobs : jobs.slice(0, lastIndex + 1);
}

/** Returns a `JobRecord`, or null, for each job. */
export async function readRecords(transaction, jobs, parts) {
  const reads = [];
  const records = jobs.map((job) => {
    if (!job) return null;
    const record = toJobRecord(job);
    for (const part of parts) {
      if (!hasStoredPart(job, part)) record[part] = asText(job[part]);
      else reads.push(readPart(transaction, job, part).then((value) => (record[part] = value)));
    }
    return record;
  });
  await Promise.all(reads);
  return records;
}
