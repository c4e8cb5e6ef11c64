// A Comlink worker that runs peer_worker.py.
import { Comlink, transferred } from "./comlink_transfer.mjs";

/** @param {string[]} packages */
export async function startWorker(packages) {
  const worker = new Worker(new URL("comlink_worker.mjs", import.meta.url), { type: "module" });
  const { boot, call } = Comlink.wrap(worker);
  await boot(packages);
  return {
    // A plain function, because Pyodide is slow to inspect Comlink's catch-all proxies.
    /** @type {(name: string, argument: unknown) => Promise<unknown>} */
    call: (name, argument) => call(name, transferred(argument)),
    terminate: () => worker.terminate(),
  };
}
