// Queues, their workers and buses. It is imported at first use. The other half is bridge/queues.py.
// It imports nothing: a bundler could leave that in the entry chunk, whose top-level await would then deadlock.

const TIME_FIELDS = ["createdAt", "dueAt", "startedAt", "finishedAt"];

/** An unreachable handle is closed, which must not end a wait or stop a worker. */
const busyHandles = new Set();
let hasRequestedPersistence = false;

function retainUntil(handle, promise) {
  const reference = { handle };
  busyHandles.add(reference);
  return promise.finally(() => busyHandles.delete(reference));
}

/** Python fetches the code for queues, unless it has that already. */
async function callFactory(root, method, args, options) {
  const factory = root.createChild(await root.request("load_queues"));
  return retainUntil(factory, factory.request(method, args, options));
}

/** A browser accepts this request from a page only, so Python cannot make it. It may prompt the user. */
function requestPersistence(store) {
  if (hasRequestedPersistence || !store.startsWith("indexeddb://") || store.endsWith("?persist=false")) return;
  hasRequestedPersistence = true;
  globalThis.navigator?.storage?.persist?.().catch(() => {});
}

function createJob(handle, fields) {
  const { id } = fields;
  for (const name of TIME_FIELDS) fields[name] &&= new Date(fields[name]);
  // The methods are inherited, so that `structuredClone` can copy a job.
  const methods = {
    wait: (options) => retainUntil(handle, handle.request("wait", [id], options)),
    cancel: () => handle.request("cancel", [id]),
    sendSignal: (name, value) => handle.request("send_signal", [name, value, id]),
  };
  return Object.assign(Object.create(methods), fields);
}

/** @returns {import("../anyworker.mjs").Queue} */
function createQueue(root, { handleId, name, store }) {
  const handle = root.createChild(handleId);
  const toJob = (fields) => fields && createJob(handle, fields);
  const request = (...args) => retainUntil(handle, handle.request(...args));
  return {
    name,
    store,
    async add(type, data, { signal, ...options } = {}) {
      signal?.throwIfAborted(); // Once it is sent, a write cannot be cancelled.
      requestPersistence(store);
      return toJob(await request("add", [type, data], options));
    },
    get: async (id) => toJob(await request("get", [id])),
    jobs: async (state, options) => (await request("list_jobs", [state], options)).map(toJob),
    counts: () => request("count_jobs"),
    cancel: (id) => request("cancel", [id]),
    sendSignal: (id, name, value) => request("send_signal", [name, value, id]),
    retry: (id) => request("retry", [id]),
    remove: (id) => request("remove", [id]),
    close: () => request("close"),
  };
}

export const openQueue = async (root, name = "default", /** @type {unknown} */ options) =>
  createQueue(root, await callFactory(root, "open_queue", [name], options));

/** @returns {Promise<import("../anyworker.mjs").QueueWorker>} */
export async function startWorker(root, name, url, options) {
  const { handleId, queue } = await callFactory(root, "start_worker", [name, url], options);
  const handle = root.createChild(handleId);
  const stopped = retainUntil(handle, handle.request("join")); // This also keeps Node.js alive.
  stopped.catch(() => {});
  const stop = (options) => handle.request("close", [], options);
  return { queue: createQueue(root, queue), stop, join: () => stopped };
}

/** @returns {Promise<import("../anyworker.mjs").Bus>} */
export async function openBus(root, openStream, options) {
  const handle = root.createChild(await callFactory(root, "open_bus", [], options));
  return {
    publish: (channel, data) => handle.request("publish", [channel, data]),
    async subscribe(pattern, options = {}) {
      const { opened, iterator } = openStream(handle, "subscribe", [pattern], options);
      await opened;
      return iterator;
    },
    close: () => handle.request("close"),
  };
}
