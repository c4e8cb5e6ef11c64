// Pools, StateWorkers, queues and buses for JavaScript. The Python package, in a worker, does all the scheduling.
import { connect } from "./anyworker/connection.mjs";
import { loadPlatform } from "./anyworker/platform.mjs";
import { openStream } from "./anyworker/stream.mjs";
import { Shared } from "./anyworker/values.mjs";

export { PythonError } from "./anyworker/error.mjs";

/** @type {typeof import("./anyworker.mjs").load} */
export async function load({ pyodide, packages = [], files = [], workerUrl, store, token, ...unknown }) {
  for (const name in unknown) throw new TypeError(`load() has no option ${name}`);
  if (!pyodide) throw new TypeError("load() needs `pyodide`, the URL of the directory that contains pyodide.mjs");
  for (const [name, value] of Object.entries({ store, token })) {
    if (typeof (value ?? "") !== "string") throw new TypeError(`${name} must be a string, got ${typeof value}`);
  }
  const { resolveUrl, startHost } = await loadPlatform();
  const fileUrls = Object.fromEntries(listFiles(files).map(([name, url]) => [name, resolveUrl(url)]));
  const { root, terminate } = await connect(startHost, {
    pyodideUrl: resolveUrl(pyodide).replace(/\/?$/, "/"),
    packages: packages.map(String).map((name) => (name.endsWith(".whl") ? resolveUrl(name) : name)),
    env: {
      ...(workerUrl && { ANYWORKER_WORKER_URL: resolveUrl(workerUrl) }),
      ...(store && { ANYWORKER_STORE: store }),
      ...(token && { ANYWORKER_TOKEN: token }),
    },
  });
  await root.request("add_files", [fileUrls]).catch((error) => {
    terminate();
    throw error;
  });
  const openFile = (method, file, options) => root.request(method, [String(file), resolveUrl(file)], options);
  const importQueues = () => import("./anyworker/queues.mjs");
  return {
    pool: async (file, options) => createPool(root.createChild(await openFile("open_pool", file, options))),
    async stateWorker(file, options) {
      const [handleId, commands] = await openFile("open_state_worker", file, options);
      return createStateWorker(root.createChild(handleId), commands);
    },
    queue: async (name, options) => (await importQueues()).openQueue(root, name, options),
    bus: async (options) => (await importQueues()).openBus(root, openStream, options),
    worker: async (file, options) => (await importQueues()).startWorker(root, String(file), resolveUrl(file), options),
    terminate,
  };
}

/** Returns pairs of a path and a URL. */
function listFiles(files) {
  if (typeof files !== "object" || files instanceof URL) {
    throw new TypeError(`files must be an array of paths, or an object of URLs by path, got ${files}`);
  }
  const entries = Array.isArray(files) ? files.map((path) => [path, path]) : Object.entries(files);
  for (const [path, url] of entries) {
    if (typeof url === "string" || url instanceof URL) continue;
    throw new TypeError(`files: the URL of ${path} must be a string or a URL, got ${typeof url}`);
  }
  return entries;
}

const createCommonMethods = (handle) => ({
  stats: () => handle.request("stats"),
  close: () => handle.request("close"),
  terminate: () => handle.request("terminate"),
});

/** @returns {import("./anyworker.mjs").Pool} */
const createPool = (handle, options = {}) => ({
  submit: (name, ...args) => handle.request("submit", [String(name), ...args], options),
  map: async (name, items) => handle.request("map", [String(name), [...items]], options),
  stream: (name, items, overrides) =>
    openStream(handle, "stream", [String(name)], { ...options, ...overrides }, items).iterator,
  submitGenerator: (name, ...args) => openStream(handle, "submit_generator", [String(name), ...args], options).iterator,
  share: async (value) => new Shared(handle.root, await handle.request("share", [value])),
  options: (overrides) => createPool(handle, { ...options, ...overrides }),
  start: () => handle.request("start"),
  ...createCommonMethods(handle),
});

/** @returns {import("./anyworker.mjs").StateWorker} */
const createStateWorker = (handle, commands, options = {}) => ({
  call: (name, ...args) => handle.request("call", [String(name), ...args], options, commands.includes(name)),
  options: (overrides) => createStateWorker(handle, commands, { ...options, ...overrides }),
  ...createCommonMethods(handle),
});
