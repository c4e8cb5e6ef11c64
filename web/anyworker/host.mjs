// The worker in which Python schedules, so that the caller's thread never loads or runs Pyodide.
// It imports no sibling module, since a bundler copies it as it is.

const BOOT_TIMEOUT_SECONDS = 120;
const IN_NODE = Boolean(globalThis.process?.versions?.node) && !globalThis.WorkerGlobalScope;

const importBuiltin = (name) => import(/* @vite-ignore */ /* webpackIgnore: true */ `node:${name}`);
const [threads, fs, urls] = IN_NODE ? await Promise.all(["worker_threads", "fs", "url"].map(importBuiltin)) : [];
const port = IN_NODE ? threads.parentPort : self;

const isLocalFile = (url) => IN_NODE && url.startsWith("file:");
/** Pyodide does not decode the escapes in a file: URL. */
const toPyodideLocation = (url) => (isLocalFile(url) ? urls.fileURLToPath(url) : url);
const getPackageName = (nameOrUrl) => nameOrUrl.replace(/.*\//, "").replace(/-\d.*/, "").replace("_", "-");
const reportDeath = (context, error) => port.postMessage({ died: `${context}: ${error?.message ?? error}` });

async function fetchFile(url) {
  if (isLocalFile(url)) return { bytes: new Uint8Array(await fs.promises.readFile(new URL(url))), contentType: "" };
  const response = await fetch(url);
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const contentType = response.headers.get("Content-Type") ?? "";
  return { bytes: new Uint8Array(await response.arrayBuffer()), contentType };
}

/** When its WebAssembly fails to load, Pyodide only logs two warnings, and its promise never settles. */
function startRuntime(loadPyodide, options) {
  const { warn } = console;
  let timer;
  return new Promise((resolve, reject) => {
    timer = setTimeout(reject, BOOT_TIMEOUT_SECONDS * 1000, `it did not load in ${BOOT_TIMEOUT_SECONDS} s`);
    console.warn = (...args) => {
      if (args[0] !== "wasm instantiation failed!") return warn(...args);
      console.warn = (cause) => reject(`pyodide.asm.wasm did not load (${cause})`);
    };
    loadPyodide(options).then(resolve, reject);
  }).finally(() => {
    clearTimeout(timer);
    console.warn = warn;
  });
}

async function loadPackages(pyodide, packages) {
  const errors = []; // An unknown name is thrown, but a failed download is only logged.
  await pyodide.loadPackage(packages.map(toPyodideLocation), {
    messageCallback() {},
    errorCallback: (text) => errors.push(text),
  });
  const wheels = packages.filter((name) => name.endsWith(".whl"));
  if (errors.length) throw new Error(errors.join(" ") + (wheels.length ? ` (wheels: ${wheels.join(", ")})` : ""));
}

async function bootPython({ pyodideUrl, packages, env }) {
  const { loadPyodide } = await import(/* @vite-ignore */ /* webpackIgnore: true */ `${pyodideUrl}pyodide.mjs`);
  const indexURL = toPyodideLocation(pyodideUrl);
  const pyodide = await startRuntime(loadPyodide, { indexURL, packageBaseUrl: indexURL, env });
  if (IN_NODE) {
    // A worker thread's process.stdout is asynchronous, so output could be lost when the process exits.
    pyodide.setStdout({ write: (bytes) => fs.writeSync(1, bytes) });
    pyodide.setStderr({ write: (bytes) => fs.writeSync(2, bytes) });
  }
  const isListed = (name) => packages.some((each) => getPackageName(each) === name);
  const required = [isListed("anyworker") ? "anyworker" : "anyworker-pools", "cloudpickle"];
  await loadPackages(pyodide, [...required.filter((name) => !isListed(name)), ...packages]);
  return pyodide;
}

function serveRequests(pyodide) {
  const reportCrash = (error) => reportDeath("Python crashed", error);
  pyodide._api.on_fatal = reportCrash;
  const buffers = [];
  const flushReplies = () => {
    const text = takeReplies(buffers);
    const transfer = buffers.map((array) => array.buffer);
    port.postMessage(transfer.length ? [text, buffers.splice(0)] : text, transfer);
  };
  const { Bridge } = pyodide.pyimport("anyworker.bridge.requests");
  const loadPackage = (name) => loadPackages(pyodide, [name]);
  const bridge = Bridge(() => queueMicrotask(flushReplies), fetchFile, loadPackage);
  const { receive_requests: receiveRequests, take_replies: takeReplies } = bridge;
  port.onmessage = ({ data }) => {
    try {
      if (typeof data === "string") receiveRequests(data);
      else receiveRequests(...data);
    } catch (error) {
      reportCrash(error); // Out of memory, for example. It is unknown which of the requests were executed.
    }
  };
  port.postMessage({ ready: true });
}

port.onmessage = ({ data }) =>
  bootPython(data)
    .then(serveRequests)
    .catch((error) => reportDeath(`Could not start Python from ${data.pyodideUrl}`, error));
