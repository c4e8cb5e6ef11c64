import { bootPyodide } from "./boot.mjs";

/** @param {string} url */
const fetchText = async (url) => (await fetch(url)).text();

/**
 * Inside a worker: run peer_worker.py, and return what it exports.
 * @param {string[]} packages
 * @returns {Promise<Record<string, (argument: unknown) => any>>}
 */
export async function bootPeer(packages) {
  const [pyodide, jobs, script] = await Promise.all([
    bootPyodide(packages),
    fetchText("../jobs.py"),
    fetchText("peer_worker.py"),
  ]);
  pyodide.FS.writeFile("jobs.py", jobs);
  pyodide.runPython(script);
  return Object.fromEntries([...pyodide.globals.get("__export__")].map((name) => [name, pyodide.globals.get(name)]));
}
