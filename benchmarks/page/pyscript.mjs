// A PyScript worker that runs peer_worker.py.
const core = "/node_modules/@pyscript/core/dist/core.js";
const { PyWorker } = await import(core);

/** @param {string[]} packages */
export async function startWorker(packages) {
  const interpreter = new URL("/pyodide/pyodide.mjs", location.href).href;
  const worker = await PyWorker("/benchmarks/page/peer_worker.py", {
    version: interpreter,
    config: { packages, files: { "/benchmarks/jobs.py": "jobs.py" } },
  });
  return {
    /** @type {(name: string, argument: unknown) => Promise<unknown>} */
    call: (name, argument) => worker.sync[name](argument),
    terminate: () => worker.terminate(),
  };
}
