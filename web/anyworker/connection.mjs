// The caller's side of the connection to Python. Requests that are made together are sent as one message.
// The protocol is described in bridge/requests.py.
import { PythonError, callAndReport } from "./error.mjs";
import { decode, encode } from "./values.mjs";

/** As in Python, an unreachable pool, StateWorker or stream is closed. */
const finalizers = new FinalizationRegistry((/** @type {() => Promise<unknown>} */ close) => close().catch(() => {}));

/** A reference to an object in bridge/. */
class Handle {
  /** `parent` is held so that a pool is not collected before its streams. */
  constructor(connection, id, parent) {
    this.request = connection.request.bind(null, id);
    this.notify = connection.notify.bind(null, id);
    this.connection = connection;
    this.parent = parent;
    this.root = parent?.root ?? this;
  }

  createChild(id) {
    const child = new Handle(this.connection, id, this);
    finalizers.register(child, child.request.bind(null, "close"));
    return child;
  }
}

/** Names an argument in an error. The first argument of a job's request is the name of its function. */
function describeArgument(method, name, index) {
  if (method === "share") return "the shared value";
  const noun = { map: "the items", add: "the data", publish: "the data", send_signal: "the value" }[method];
  return `${noun ?? `argument ${index}`} of ${name}`;
}

/** Resolves once Python has started. */
export async function connect(startHost, setup) {
  const host = startHost(handleMessage, (cause, isFatal) => (isFatal || !isReady) && shutDown("WorkerLost", cause));
  const root = new Handle({ request, notify }, 0);
  const pending = new Map();
  let outbox = [];
  let attachments = [];
  let lastId = 0;
  let isReady = false;
  let isClosed = false;
  let startup;

  function send(message) {
    if (outbox.push(message) > 1) return;
    queueMicrotask(() => {
      const text = JSON.stringify(outbox);
      const transfer = attachments.filter((each) => each instanceof ArrayBuffer);
      host.postMessage(attachments.length ? [text, attachments] : text, transfer);
      [outbox, attachments] = [[], []];
    });
  }

  /** A request with no reply. It throws if `value` cannot be encoded. */
  function notify(handleId, method, value, label) {
    if (!isClosed) send([0, handleId, method, label ? [encode(value, label, attachments, root)] : []]);
  }

  /** @param {boolean} [awaitsAbort] Whether Python decides the outcome after an abort, as for a running command. */
  function request(handleId, method, args = [], /** @type {any} */ options = {}, awaitsAbort) {
    return new Promise((resolve, reject) => {
      const { signal, onProgress, ...pythonOptions } = options;
      if (isClosed && (method === "close" || method === "terminate")) return resolve(undefined);
      if (isClosed) throw new PythonError("Closed", "Python has ended, and takes no more calls");
      if (onProgress != null && typeof onProgress !== "function") throw new TypeError("onProgress must be a function");
      if (signal != null && !(signal instanceof AbortSignal)) throw new TypeError("signal must be an AbortSignal");
      signal?.throwIfAborted();
      const values = args.map((arg, index) => encode(arg, describeArgument(method, args[0], index), attachments, root));
      const id = ++lastId;
      send([id, handleId, method, values, encode(pythonOptions, "the options", attachments, root), Boolean(onProgress)]);
      const abort = () => {
        send([id]);
        if (!awaitsAbort) takeRequest(id).reject(signal.reason);
      };
      signal?.addEventListener("abort", abort);
      pending.set(id, { resolve, reject, onProgress, signal, abort });
      if (pending.size === 1) host.ref?.(); // Under Node.js, only a pending request keeps the process alive.
    });
  }

  function takeRequest(id) {
    const entry = pending.get(id);
    pending.delete(id);
    if (!pending.size) host.unref?.();
    entry.signal?.removeEventListener("abort", entry.abort);
    return entry;
  }

  function handleReply([id, kind, content]) {
    if (!pending.has(id)) return; // It was aborted.
    if (kind === "value") return takeRequest(id).resolve(content);
    if (kind === "progress") return callAndReport(pending.get(id).onProgress, content);
    const { reject, signal } = takeRequest(id);
    const [name, message, traceback] = content;
    reject(name === "Cancelled" && signal?.aborted ? signal.reason : new PythonError(name, message, traceback));
  }

  function handleMessage(data) {
    if (typeof data === "string") decode(data).forEach(handleReply);
    else if (Array.isArray(data)) decode(data[0], data[1]).forEach(handleReply);
    else if (data.died) shutDown("WorkerLost", data.died);
    else if (data.ready) {
      isReady = true;
      startup.resolve();
    }
  }

  function shutDown(errorName, message) {
    isClosed = true;
    host.terminate(); // Its own workers end with it.
    startup.reject(new PythonError("StartupError", message));
    for (const id of pending.keys()) takeRequest(id).reject(new PythonError(errorName, message));
  }

  host.postMessage(setup);
  await new Promise((resolve, reject) => (startup = { resolve, reject }));
  return { root, terminate: () => shutDown("Terminated", "Python was terminated") };
}
