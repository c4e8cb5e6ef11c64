// Inside a contestant's page: start its trial, and hand out its figures.
import { bootPyodide } from "./boot.mjs";
import "./snapshot.mjs";

/**
 * @param {Record<string, string>} files Python source by path.
 * @param {string} row
 * @param {string} contestant
 */
export async function startTrial(files, row, contestant) {
  const pyodide = await bootPyodide(["anyworker"]);
  for (const [path, source] of Object.entries(files)) {
    pyodide.FS.mkdirTree(`${pyodide.FS.cwd()}/${path.replace(/[^/]*$/, "")}`);
    pyodide.FS.writeFile(path, source);
  }
  const figures = pyodide.pyimport("benchmarks.rows").start_trial("browser", row, contestant);
  const globals = pyodide.toPy({ figures });
  return { next: () => pyodide.runPythonAsync("await anext(figures)", { globals }) };
}
