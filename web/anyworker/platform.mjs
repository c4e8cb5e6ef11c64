// What differs between a browser and Node.js: how a URL is resolved, and how the host worker is started.

// Bundlers recognize this form, and copy the file. As a data: URL it would violate a strict page's policy.
const HOST_URL = new URL("./host.mjs?no-inline", import.meta.url);

const IN_NODE = Boolean(globalThis.process?.versions?.node) && !globalThis.Worker;

/**
 * `startHost(onMessage, onError)` returns the worker. `onError(cause, isFatal)` reports an uncaught error.
 * Only Node.js has `ref` and `unref` on the worker.
 */
export const loadPlatform = async () =>
  IN_NODE ? loadNodePlatform() : { resolveUrl: resolvePageUrl, startHost: startWebWorker };

const resolvePageUrl = (url) => {
  try {
    return new URL(url, globalThis.document?.baseURI ?? location.href).href;
  } catch {
    throw new TypeError(`${url} is not a valid URL`);
  }
};

function startWebWorker(onMessage, onError) {
  // A worker's script must have the page's origin, but the modules that it imports need not.
  const url =
    HOST_URL.origin === location.origin
      ? HOST_URL
      : URL.createObjectURL(new Blob([`import ${JSON.stringify(HOST_URL)};`], { type: "text/javascript" }));
  const worker = new Worker(url, { type: "module", name: "anyworker-host" });
  worker.onmessage = ({ data }) => onMessage(data);
  // An event with a message is an exception in the worker's JavaScript, which the worker survives.
  worker.onerror = ({ message }) =>
    message
      ? onError(`${HOST_URL} failed: ${message}`, false)
      : onError(
          `Could not load ${HOST_URL} as a worker: check the URL, CORS and the page's Content-Security-Policy`,
          true,
        );
  return worker;
}

async function loadNodePlatform() {
  // The specifier is computed, so that a bundler does not try to resolve it for a browser.
  const importBuiltin = (name) => import(/* @vite-ignore */ /* webpackIgnore: true */ `node:${name}`);
  const [{ Worker }, { pathToFileURL }] = await Promise.all(["worker_threads", "url"].map(importBuiltin));
  return {
    // A scheme has two letters or more, unlike a Windows drive.
    resolveUrl: (url) => (/^[a-z][a-z\d+.-]+:/i.test(url) ? new URL(url) : pathToFileURL(url)).href,
    startHost: (onMessage, onError) =>
      // Some of the parent's flags, such as --input-type, are errors in a worker.
      new Worker(HOST_URL, { execArgv: [] })
        .on("message", onMessage)
        .on("error", (error) => onError(`${HOST_URL} failed: ${error?.message ?? error}`, true))
        .on("exit", (code) => onError(`${HOST_URL} exited with code ${code}`, true)),
  };
}
