// A Pyodide worker with no library around it. It takes one call at a time.

/** @param {string[]} packages */
export async function startWorker(packages) {
  const worker = new Worker(new URL("plain_worker.mjs", import.meta.url), { type: "module" });
  /** @param {unknown} message */
  const sendRequest = (message) =>
    new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) => (data instanceof Error ? reject(data) : resolve(data));
      worker.postMessage(message);
    });
  await sendRequest({ packages });
  return { call: (name, argument) => sendRequest({ name, argument }), terminate: () => worker.terminate() };
}
