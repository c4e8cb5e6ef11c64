// Sends requests to a manager, and keeps the subscriptions across connections.

import { StoreError } from "../relay/errors.mjs";
import { Connection } from "./socket.mjs";

const CHECK_INTERVAL_MS = 1000;
const PING_SECONDS = 10; // Both the silence before a ping, and its timeout.

export class ManagerDriver {
  #options;
  #caller;
  /** The encoded Subscribe request of each subscribed feed. */
  #subscriptions = new Map();
  /** @type {Connection | undefined} */
  #connection;
  /** @type {Promise<Connection> | undefined} */
  #connecting;

  /** @param {import("../relay/loop.mjs").Caller} caller */
  constructor(options, caller) {
    this.#options = options;
    this.#caller = caller;
    setInterval(() => this.#checkSubscriptions().catch(() => {}), CHECK_INTERVAL_MS);
  }

  async run(requests) {
    for (const { operation, feed } of requests) {
      if (operation === "Unsubscribe") this.#subscriptions.delete(String(feed)); // Even if there is no connection.
    }
    const connection = await this.#connect();
    const outcomes = [];
    for (const texts of splitIntoMessages(requests.map(encodeRequest), this.#options)) {
      outcomes.push(...(await this.#sendMessage(connection, texts)));
    }
    requests.forEach((request, index) => {
      const key = String(request.feed);
      if (request.operation === "Unsubscribe") this.#subscriptions.delete(key);
      if (request.operation === "Subscribe" && !outcomes[index]) this.#subscriptions.set(key, encodeRequest(request));
    });
    return outcomes;
  }

  #sendMessage(connection, texts) {
    const [size, { maxMessageBytes }] = [texts[0].length + 2, this.#options];
    if (size <= maxMessageBytes) return connection.send(texts);
    const [limitText, sizeText] = [maxMessageBytes, size].map((bytes) => bytes.toLocaleString("en-US"));
    return [new StoreError(`A manager takes ${limitText} bytes at once, and this request has ${sizeText}`, 413)];
  }

  /** A browser cannot send a WebSocket ping, so a repeated Subscribe detects a connection that is silently dead. */
  async #checkSubscriptions() {
    if (!this.#subscriptions.size) return;
    const connection = await this.#connect();
    const [text] = this.#subscriptions.values();
    const isSilent = performance.now() > connection.receivedAt + PING_SECONDS * 1000;
    if (text && connection.isIdle && isSilent) await connection.send([text], PING_SECONDS);
  }

  async #connect() {
    if (this.#connection && !this.#connection.failure) return this.#connection;
    return (this.#connecting ??= this.#open().finally(() => (this.#connecting = undefined)));
  }

  async #open() {
    const connection = await Connection.open(this.#options, this.#caller);
    if (this.#subscriptions.size) {
      const error = (await connection.send([...this.#subscriptions.values()])).find(Boolean);
      if (error) {
        connection.abort(error); // The manager may be back before its store is. The next connection tries again.
        throw error;
      }
      this.#caller.deliver(null, [["gap", "", "", null]]);
    }
    return (this.#connection = connection);
  }
}

const encodeRequest = (request) =>
  request.feed ? JSON.stringify({ operation: request.operation, feed: request.feed }) : encodeFields(request);

/** Each `data_by_id` is written pair by pair, since an object would reorder numeric ids. */
function encodeFields({ data_by_id, children, ...fields }) {
  const text = JSON.stringify(fields);
  if (children) return `${text.slice(0, -1)},"children":[${children.map(encodeFields).join(",")}]}`;
  if (!data_by_id) return text;
  const members = data_by_id.map(([id, data]) => `${JSON.stringify(id)}:${JSON.stringify(data)}`);
  return `${text.slice(0, -1)},"data_by_id":{${members.join(",")}}}`;
}

function* splitIntoMessages(texts, { maxRequestCount, maxBatchBytes }) {
  let [batch, size] = [new Array(), 1];
  for (const text of texts) {
    if (batch.length === maxRequestCount || (batch.length && size + text.length >= maxBatchBytes)) {
      yield batch;
      [batch, size] = [[], 1];
    }
    batch.push(text);
    size += text.length + 1;
  }
  yield batch;
}
