// One visit. No benchmark code is imported in Python, as that would load modules that anyworker needs too.
import { bootPyodide } from "./boot.mjs";
import "./snapshot.mjs";

/** @param {string} script */
const startPeer = async (script) => (await import(script)).startWorker([]);

async function callAnyworker() {
  const pyodide = await bootPyodide(["anyworker"]);
  return pyodide.runPythonAsync("import anyworker as aw\nawait aw.Pool(1).submit(lambda number: number + 1, 1)");
}

/**
 * @param {string} script
 * @param {boolean} isConcurrent Whether the worker boots while the page's Pyodide does, which is the faster way.
 */
async function callPeer(script, isConcurrent) {
  const worker = isConcurrent ? startPeer(script) : undefined;
  const pyodide = await bootPyodide([]);
  pyodide.globals.set("worker", worker ?? startPeer(script));
  return pyodide.runPythonAsync("await (await worker).call('increment', 1)");
}

const CONTESTANTS = {
  anyworker: callAnyworker,
  "PyScript workers": () => callPeer("./pyscript.mjs", true),
  "Comlink over Pyodide": () => callPeer("./comlink.mjs", true),
  "Comlink, started after the page's Pyodide": () => callPeer("./comlink.mjs", false),
};

/**
 * Milliseconds from the start of navigation until Python on the page has a worker's result.
 * @param {string} contestant
 */
export async function timeFirstResult(contestant) {
  if ((await CONTESTANTS[contestant]()) !== 2) throw new Error("A timed result was wrong.");
  return performance.now();
}
