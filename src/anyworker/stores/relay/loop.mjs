// The worker's end of a RelayStore. It batches requests for a driver, renews leases and forwards events.
//
// Messages are JSON text, which is the cheapest for Python.
// In: the setup; then requests, "" when the caller has no more for now, and {reply} after a query.
// Out: {outcomes, deliveries, has_leases}, or {query}. Outcomes are in request order, and each is {result} or
// {error, status}. A delivery is {feed, events}.
//
// Requests are as in stores/messages.py, except that each `data_by_id` is a list of pairs.
// There are four more: Subscribe, Unsubscribe, StopRenewing and Flush.

import { ConnectionLost, StoreError } from "./errors.mjs";
import { LeaseTracker } from "./leases.mjs";

/**
 * @typedef {object} Caller  The Python store, as a driver sees it.
 * @property {(feed: string[] | null, events: any[]) => void} deliver  A feed of null means all feeds.
 * @property {(query: any) => Promise<any>} query  Calls `RelayStore._answer_query`. One at a time.
 * @typedef {object} Driver  It connects on demand, and its connections end with the worker.
 * @property {(requests: any[]) => Promise<any[]>} run  Returns each request's result or `Error`, or throws.
 * It also takes Subscribe and Unsubscribe.
 */

const MAX_BATCH_SIZE = 1000;
const BATCH_DELAY_MS = 2; // For a caller that submits a request, and then blocks its thread.
const MAX_TIMER_MS = 2 ** 31 - 1;
const RECONNECT_MS = 3000;
const RECONNECT_INTERVAL_MS = 250;
const LOOP_OPERATIONS = new Set(["StopRenewing", "Flush"]);

/** @param {(options: any, caller: Caller) => Driver} createDriver */
export function serve(createDriver) {
  self.onmessage = ({ data }) => {
    const { options, pollSeconds } = JSON.parse(data);
    const loop = new RequestLoop((caller) => createDriver(options, caller));
    setInterval(() => loop.deliver(null, []), pollSeconds * 1000);
    self.onmessage = ({ data }) => (data ? loop.receive(JSON.parse(data)) : loop.runQueued());
  };
}

class RequestLoop {
  #driver;
  #leases = new LeaseTracker();
  #queued = new Array();
  #deliveries = new Array();
  #isRunning = false;
  #hasSucceeded = false;
  #timer = 0;
  #resolveQuery;

  /** @param {(caller: Caller) => Driver} createDriver */
  constructor(createDriver) {
    this.#driver = createDriver(this);
  }

  receive(message) {
    if ("reply" in message) return this.#resolveQuery(message.reply);
    if (message.operation === "StopRenewing") this.#leases.discard(message.queue, message.leases);
    if (this.#queued.push(message) === 1) this.#scheduleRun(BATCH_DELAY_MS);
  }

  /** Events share a message with the outcomes of their commit, so that the caller wakes once. */
  deliver(feed, events) {
    if (this.#deliveries.push({ feed, events }) === 1) setTimeout(() => this.#postOutcomes([]));
  }

  query(query) {
    self.postMessage(JSON.stringify({ query }));
    return new Promise((resolve) => (this.#resolveQuery = resolve));
  }

  async runQueued() {
    if (this.#isRunning) return;
    this.#isRunning = true;
    do {
      const batch = this.#queued.splice(0, MAX_BATCH_SIZE).map((request) => ({ request, outcome: null }));
      await this.#runBatch(batch.filter(({ request }) => !LOOP_OPERATIONS.has(request.operation)));
      this.#postOutcomes(batch.map(({ outcome }) => encodeOutcome(outcome)));
    } while (this.#queued.length);
    this.#isRunning = false;
    this.#scheduleRun(this.#leases.renewAt - performance.now());
  }

  #scheduleRun(delayMs) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.runQueued(), Math.min(Math.ceil(delayMs), MAX_TIMER_MS));
  }

  /** Sets the `outcome` of each entry. A server that has answered before gets time to restart. */
  async #runBatch(entries) {
    let deadline;
    for (;;) {
      entries = [...this.#leases.takeDueRenewals().map((request) => ({ request })), ...entries];
      if (!entries.length) return;
      const requests = entries.map(({ request }) => request);
      const outcomes = await this.#driver.run(requests).catch((error) => requests.map(() => error));
      entries.forEach((entry, index) => this.#recordOutcome(entry, outcomes[index]));
      entries = entries.filter(prepareRepeat);
      deadline ??= performance.now() + RECONNECT_MS;
      if (!entries.length || !this.#hasSucceeded || performance.now() > deadline) return;
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_INTERVAL_MS));
    }
  }

  #recordOutcome(entry, outcome) {
    entry.outcome = outcome;
    if (outcome instanceof Error) return;
    this.#hasSucceeded = true;
    const endedLeases = this.#leases.recordResult(entry.request, outcome);
    const events = endedLeases.map(({ id, token }) => ["lease ended", id, "", token]);
    if (events.length) this.deliver(["work", entry.request.queue], events);
  }

  #postOutcomes(outcomes) {
    if (!outcomes.length && !this.#deliveries.length) return;
    const deliveries = this.#deliveries.splice(0);
    self.postMessage(JSON.stringify({ outcomes, deliveries, has_leases: this.#leases.size > 0 }));
  }
}

/** Returns whether to send the entry's request again. It follows `Request.get_repeat`. */
function prepareRepeat({ request, outcome }) {
  if (!(outcome instanceof ConnectionLost)) return false;
  if (outcome.wasSent && request.claim) request.claim.is_repeat = true;
  return !(outcome.wasSent && request.operation === "Publish");
}

function encodeOutcome(outcome) {
  if (outcome instanceof StoreError) return { error: outcome.message, status: outcome.status };
  return outcome instanceof Error ? { error: String(outcome), status: 500 } : { result: outcome ?? null };
}
