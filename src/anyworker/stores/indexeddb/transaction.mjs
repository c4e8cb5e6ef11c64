// One queue's jobs within a transaction. Every change keeps the counts and key ownership consistent.
//
// Nothing awaits a write: requests take effect in order, and one that fails aborts the transaction.

import { getPrefixRange, getResult, getResults } from "./idb.mjs";
import { deleteParts } from "./parts.mjs";
import { asArray, asInteger, asText, copyToLease, parseJob, toStoredJob } from "./records.mjs";
import { isPrunable, JOBS, METADATA, needsKey, PARTS, QUEUES, RATES } from "./schema.mjs";

const parseStatus = (stored) => ({
  sequence: asInteger(stored?.sequence),
  is_paused: !!stored?.is_paused,
  counts: { ...stored?.counts }, // IndexedDB itself counts by scanning.
  leased_at: asInteger(stored?.leased_at), // The latest claim or renewal, which reveals a clock stepping back.
});

export class QueueTransaction {
  status = parseStatus(null);
  /** By job id: {token, end, is_revoked, is_isolated}, and the fields of `copyToLease`. */
  leases = new Map();
  events = new Array();
  now = Date.now();
  /** Whether `flush` has to write the queue's record. */
  isDirty = false;
  /** One object for each job, so that no copy is stale. Null for an id that has no job. */
  #jobsById = new Map();
  /** The known owners of concurrency keys. */
  #ownersByKey = new Map();
  /** The jobs of `saveJobLater`. */
  #unsavedJobs = new Set();
  /** The events of `emitOnce`, as "name id". */
  #emittedKeys = new Set();

  /** @param {IDBTransaction} transaction */
  constructor(transaction, queue, constants) {
    this.queue = queue;
    this.constants = constants;
    this.jobs = transaction.objectStore(JOBS);
    this.parts = transaction.objectStore(PARTS);
    this.queues = transaction.objectStore(QUEUES);
    this.rates = transaction.objectStore(RATES);
    this.metadata = transaction.objectStore(METADATA);
  }

  async loadStatus() {
    const stored = await getResult(this.queues.get(this.queue));
    this.status = parseStatus(stored);
    for (const lease of asArray(stored?.leases)) {
      if (asText(lease?.id)) this.leases.set(lease.id, { ...lease, end: asInteger(lease.end) });
    }
  }

  flush() {
    for (const job of this.#unsavedJobs) this.saveJob(job);
    if (this.isDirty) this.queues.put({ queue: this.queue, ...this.status, leases: [...this.leases.values()] });
    this.isDirty = false;
  }

  getCount(counter) {
    return asInteger(this.status.counts[counter]);
  }

  emit(name, job, detail = null) {
    this.events.push([name, job.id, job.type, detail]);
  }

  emitOnce(name, job) {
    const key = `${name} ${job.id}`;
    if (!this.#emittedKeys.has(key)) this.emit(name, job);
    this.#emittedKeys.add(key);
  }

  loadJob(stored) {
    if (!this.#jobsById.get(stored.id)) this.#jobsById.set(stored.id, parseJob(stored, this.leases.get(stored.id)));
    return this.#jobsById.get(stored.id);
  }

  /** Returns a job or null for each id. Ids of one request are mostly adjacent, which one range covers. */
  async findJobs(ids) {
    const unknownIds = ids.filter((id) => !this.#jobsById.has(id)).sort();
    if (unknownIds.length) {
      const range = IDBKeyRange.bound([this.queue, unknownIds[0]], [this.queue, unknownIds.at(-1)]);
      const first = await getResult(this.jobs.getAll(range, unknownIds.length));
      const laterIds = first.length < unknownIds.length ? [] : unknownIds.filter((id) => id > first.at(-1).id);
      const later = await getResults(laterIds.map((id) => this.jobs.get([this.queue, id])));
      for (const id of unknownIds) this.#jobsById.set(id, null);
      for (const stored of [...first, ...later]) if (stored) this.loadJob(stored);
    }
    return ids.map((id) => this.#jobsById.get(id));
  }

  async findJob(id) {
    const [job] = await this.findJobs([id]);
    return job;
  }

  /** The first jobs, in an index whose keys are [queue, time], with a time of at most `maxTime`. */
  async findByTime(indexName, maxTime, limit) {
    const range = IDBKeyRange.bound([this.queue], [this.queue, maxTime]);
    return (await getResult(this.jobs.index(indexName).getAll(range, limit))).map((stored) => this.loadJob(stored));
  }

  async insertJob(job) {
    if (needsKey(job)) job.is_blocked = await this.#hasOwner(job.concurrency_key);
    this.status.sequence = Math.max(this.status.sequence, job.sequence);
    this.#jobsById.set(job.id, job);
    this.#trackJob(job);
    this.saveJob(job);
  }

  async updateJob(job, changes) {
    const neededKey = needsKey(job);
    if (!neededKey && job.concurrency_key != null) job.is_blocked = await this.#hasOwner(job.concurrency_key);
    this.changeJob(job, changes);
    this.saveJob(job);
    if (neededKey && !needsKey(job)) await this.assignOwner(job.concurrency_key);
  }

  /** It does not write the job, which suffices for a claim: the lease records that. */
  changeJob(job, changes) {
    this.#untrackJob(job);
    this.#trackJob(Object.assign(job, changes));
  }

  saveJob(job) {
    this.#unsavedJobs.delete(job);
    this.jobs.put(toStoredJob(job));
  }

  /** For changes that affect no index. A parent is then written once for a batch of its children. */
  saveJobLater(job) {
    this.#unsavedJobs.add(job);
  }

  /** The caller has to assign a new owner to its concurrency key. */
  deleteJob(job) {
    this.#untrackJob(job);
    this.#jobsById.set(job.id, null);
    this.#unsavedJobs.delete(job);
    this.jobs.delete([this.queue, job.id]);
    deleteParts(this, job);
  }

  async deleteJobs(jobs) {
    for (const job of jobs) this.deleteJob(job);
    for (const key of new Set(jobs.filter(needsKey).map((job) => job.concurrency_key))) await this.assignOwner(key);
    return jobs.length;
  }

  async assignOwner(key) {
    const job = await this.#findFirstWithKey(key);
    if (!job?.is_blocked) return;
    await this.updateJob(job, { is_blocked: false });
    this.emit("released", job);
  }

  async #hasOwner(key) {
    const job = await this.#findFirstWithKey(key);
    return !!job && !job.is_blocked;
  }

  /** The owner, or else the blocked job with the lowest sequence. */
  async #findFirstWithKey(key) {
    if (this.#ownersByKey.has(key)) return this.#ownersByKey.get(key);
    const stored = await getResult(this.jobs.index("key").get(getPrefixRange(this.queue, key)));
    const job = stored && this.loadJob(stored);
    if (job && !job.is_blocked) this.#ownersByKey.set(key, job);
    return job;
  }

  #trackJob(job) {
    this.#countJob(job, 1);
    if (job.lease) this.leases.set(job.id, copyToLease(job));
    if (needsKey(job) && !job.is_blocked) this.#ownersByKey.set(job.concurrency_key, job);
  }

  #untrackJob(job) {
    this.#countJob(job, -1);
    this.leases.delete(job.id);
    if (this.#ownersByKey.get(job.concurrency_key) === job) this.#ownersByKey.delete(job.concurrency_key);
  }

  #countJob(job, delta) {
    const isExempt = isPrunable(job) && (job.is_count_exempt || job.lease);
    for (const counter of isExempt ? [job.state, `${job.state}_exempt`] : [job.state]) {
      this.status.counts[counter] = Math.max(0, this.getCount(counter) + delta);
    }
    this.isDirty = true;
  }
}

/** The queues that one IndexedDB transaction has used. */
export class QueueTransactions {
  /** @type {Map<string, QueueTransaction>} */
  byQueue = new Map();
  #transaction;
  #constants;

  /** @param {IDBTransaction} transaction */
  constructor(transaction, constants) {
    this.#transaction = transaction;
    this.#constants = constants;
  }

  /** `jobIds` are prefetched, which saves a round trip. Their reply follows that of the status. */
  async loadQueue(queue, jobIds = new Array()) {
    let loaded = this.byQueue.get(queue);
    if (!loaded) {
      loaded = new QueueTransaction(this.#transaction, queue, this.#constants);
      this.byQueue.set(queue, loaded);
      await Promise.all([loaded.loadStatus(), loaded.findJobs(jobIds)]);
    }
    return loaded;
  }

  flush() {
    for (const transaction of this.byQueue.values()) transaction.flush();
  }
}
