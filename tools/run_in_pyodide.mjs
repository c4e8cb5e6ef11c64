// Run a Python script in Pyodide: node tools/run_in_pyodide.mjs PYODIDE_DIRECTORY STDLIB_ZIP SCRIPT [PATH...]
// Bytecode is specific to a Python version, and this is the one interpreter that is sure to match the site's.

import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { argv, env, exit } from "node:process";

const [directory, stdLibURL, script, ...paths] = argv.slice(2).map((path) => resolve(path));
const { loadPyodide } = await import(`${directory}/pyodide.mjs`);
const { PYTHONNODEBUGRANGES = "" } = env;
const pyodide = await loadPyodide({ stdLibURL, packageBaseUrl: `${directory}/`, env: { PYTHONNODEBUGRANGES } });
pyodide.mountNodeFS("/host", "/");
pyodide.pyimport("sys").argv = pyodide.toPy([script, ...paths].map((path) => `/host${path}`));
try {
  await pyodide.runPythonAsync(readFileSync(script, "utf8"), { filename: script });
} catch (error) {
  console.error(error.message); // Uncaught, it would follow a megabyte of Pyodide's minified source.
  exit(1);
}
exit(0); // The modules that the script imported may hold message ports open.
