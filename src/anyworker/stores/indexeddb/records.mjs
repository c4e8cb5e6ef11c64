// A job in a transaction, as it is stored, and as it is returned. A damaged record is read as far as possible.

import { getIndexFields } from "./schema.mjs";

export const STATES = ["delayed", "waiting", "running", "completed", "failed", "cancelled"];
const COUNT_FIELDS = ["priority", "sequence", "attempts", "max_attempts", "run_count", "expiry_count"];
const TIME_FIELDS = ["timeout_ms", "created_at", "due_at", "started_at", "finished_at"];
const TEXT_FIELDS = ["concurrency_key", "headers", "parent_id", "progress"];
const WORKFLOW_FIELDS = ["history_length", "child_count", "child_permille"]; // Absent means 0.
const RECORD_FIELDS = ["id", "type", "state", ...COUNT_FIELDS, ...TIME_FIELDS, ...TEXT_FIELDS, ...WORKFLOW_FIELDS];
const OPTIONAL_INTEGER_FIELDS = [...TIME_FIELDS, ...WORKFLOW_FIELDS, "keep_ms", "permille", "step_count"];
// A lease has a copy of these. While it exists, those of the stored job may be out of date.
const LEASE_FIELDS = ["id", "type", "sequence", "state", "attempts", "run_count", "expiry_count", "started_at"];

export const asInteger = (value) => (Number.isSafeInteger(value) ? value : 0);
export const asText = (value) => (typeof value === "string" ? value : undefined);
export const asArray = (value) => (Array.isArray(value) ? value : []);

/** Skips null and undefined values. */
function copyFields(source, names, target = {}) {
  for (const name of names) if (source[name] != null) target[name] = source[name];
  return target;
}

export const copyToLease = (job) => copyFields(job, LEASE_FIELDS, job.lease);

export function parseJob(stored, lease) {
  const job = { ...stored, lease };
  if (lease) copyFields(lease, LEASE_FIELDS, job);
  for (const name of COUNT_FIELDS) job[name] = asInteger(job[name]);
  for (const name of OPTIONAL_INTEGER_FIELDS) if (job[name] != null) job[name] = asInteger(job[name]);
  for (const name of TEXT_FIELDS) if (job[name] != null) job[name] = asText(job[name]);
  job.type = asText(job.type) ?? "";
  if (!STATES.includes(job.state)) job.state = "failed";
  return job;
}

export function toStoredJob(job) {
  const values = { ...job, state: job.state === "running" ? "waiting" : job.state };
  Object.assign(values, getIndexFields(values), { lease: undefined });
  return copyFields(values, Object.keys(values));
}

/** A `JobRecord` with no parts. */
export const toJobRecord = (job) => copyFields(job, RECORD_FIELDS, { is_leased: !!job.lease });
