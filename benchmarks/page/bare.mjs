// The least that calling Python in a worker can do: plain messages, answered in order, with no error handling.

/** @param {string[]} packages */
export async function startWorker(packages) {
  const worker = new Worker(new URL("bare_worker.mjs", import.meta.url), { type: "module" });
  /** @type {(message: unknown, transfer?: Transferable[]) => Promise<unknown>} */
  const ask = (message, transfer = []) =>
    new Promise((resolve) => {
      worker.onmessage = ({ data }) => resolve(data);
      worker.postMessage(message, transfer);
    });
  /** @param {number[]} numbers */
  const askEach = (numbers) =>
    new Promise((resolve) => {
      const results = [];
      worker.onmessage = ({ data }) => results.push(data) === numbers.length && resolve(results);
      worker.postMessage(numbers);
    });
  await ask(packages);
  return {
    call: (_name, value) => (Array.isArray(value) ? askEach(value) : ask(value, value.buffer && [value.buffer])),
    terminate: () => worker.terminate(),
  };
}
