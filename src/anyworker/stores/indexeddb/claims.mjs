// The request SettleAndClaim.

import { correctForClockStep, expireLeases, extendLease, settleJobs } from "./leases.mjs";
import { limitToReplySize, readRecords } from "./parts.mjs";
import { RateWindow } from "./rates.mjs";
import { Subset } from "./schema.mjs";
import { listTypes, scanGroups } from "./scans.mjs";

const CLAIMED_PARTS = ["data", "errors"];

export async function settleAndClaim(transaction, { settlements, claim }) {
  const refused_ids = await settleJobs(transaction, settlements);
  if (claim) await correctForClockStep(transaction);
  if (!claim || transaction.status.is_paused) return { refused_ids, jobs: [] };
  const repeated = claim.is_repeat ? await findClaimedJobs(transaction, claim.token) : [];
  const { jobs, ...waiting } = repeated.length
    ? { jobs: repeated, wait_ms: repeated.length < claim.limit ? 0 : null }
    : await claimJobs(transaction, claim);
  return { refused_ids, jobs: await readRecords(transaction, jobs, CLAIMED_PARTS), ...waiting };
}

async function findClaimedJobs(transaction, token) {
  const leases = [...transaction.leases.values()].filter((lease) => lease.token === token && !lease.is_revoked);
  const jobs = (await transaction.findJobs(leases.map((lease) => lease.id))).filter(Boolean);
  jobs.sort((first, second) => second.priority - first.priority || first.sequence - second.sequence);
  return limitToReplySize(transaction, jobs, CLAIMED_PARTS);
}

function findDelayedJobs(transaction, maxTime, limit) {
  return transaction.getCount("delayed") ? transaction.findByTime("delay", maxTime, limit) : [];
}

export async function endDelays(transaction) {
  for (const job of await findDelayedJobs(transaction, transaction.now, transaction.constants.maxTimerCount)) {
    await transaction.updateJob(job, { state: "waiting" });
  }
}

const getWaitingGroup = (type, limit) => ({ state: "waiting", subset: Subset.DEFAULT, type, limit });
const getAllowance = (rate) => rate.limit - rate.window.startCount;

async function claimJobs(transaction, { token, types, limit, lease_ms, rates: allRates = new Array() }) {
  await endDelays(transaction);
  await expireLeases(transaction);
  types = new Set(types ?? (await listTypes(transaction, "waiting", Subset.DEFAULT)));
  const rates = await Promise.all(
    allRates
      .filter((rate) => types.has(rate.type))
      .map(async (rate) => ({ ...rate, window: await RateWindow.load(transaction, rate.name) })),
  );
  const getLimit = (type) => Math.min(limit, ...rates.filter((rate) => rate.type === type).map(getAllowance));
  const groups = [...types].map((type) => getWaitingGroup(type, getLimit(type)));
  const candidates = await scanGroups(transaction, groups, limit);
  const jobs = limitToReplySize(transaction, candidates, CLAIMED_PARTS);
  for (const job of jobs) startJob(transaction, job, token, lease_ms);
  for (const { type, period_ms, window } of rates) {
    const startCount = jobs.filter((job) => job.type === type).length;
    if (!startCount) continue;
    window.addStarts(startCount, transaction.now + period_ms);
    window.save();
  }
  if (jobs.length === limit) return { jobs };
  return { jobs, ...(jobs.length < candidates.length ? { wait_ms: 0 } : await computeWait(transaction, rates)) };
}

function startJob(transaction, job, token, leaseMs) {
  const counts = { attempts: job.attempts + 1, run_count: job.run_count + 1 };
  transaction.changeJob(job, { ...counts, state: "running", started_at: transaction.now, lease: { token } });
  extendLease(transaction, job.lease, leaseMs);
  transaction.emit("started", job);
}

async function computeWait(transaction, rates) {
  const rateEnds = [];
  for (const { type, window } of rates.filter((rate) => getAllowance(rate) <= 0)) {
    const waiting = await scanGroups(transaction, [getWaitingGroup(type, 1)], 1);
    if (waiting.length) rateEnds.push(window.starts[0]?.expires_at ?? Infinity);
  }
  const delayEnds = (await findDelayedJobs(transaction, Infinity, 1)).map((job) => job.due_at ?? 0);
  const leaseEnds = [...transaction.leases.values()].map((lease) => lease.end);
  const end = [...rateEnds, ...delayEnds, ...leaseEnds].reduce((first, second) => Math.min(first, second), Infinity);
  return { wait_ms: end < Infinity ? Math.max(0, end - transaction.now) : null, is_rate_limited: rateEnds.length > 0 };
}
