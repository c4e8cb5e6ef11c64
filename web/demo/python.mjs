// Load Pyodide and anyworker from this site, with an example and the page's own Python.

/** @param {string} path */
async function fetchText(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(`Could not load ${path}: HTTP ${response.status}`);
  return response.text();
}

/**
 * @param {string} path The module to return.
 * @param {string} [example] The name of a file in examples/, which the module may import.
 * @param {string[]} [packages] What they import besides anyworker.
 */
export async function loadPython(path, example, packages = []) {
  const home = new URL("pyodide/", location.href).href;
  const { loadPyodide } = await import(`${home}pyodide.mjs`);
  const [pyodide, exampleSource, source] = await Promise.all([
    loadPyodide({ packageBaseUrl: home, packages: ["anyworker", ...packages] }),
    example && fetchText(`examples/${example}`),
    fetchText(path),
  ]);
  if (example) pyodide.FS.writeFile(example, exampleSource);
  pyodide.FS.writeFile("demo.py", source);
  return pyodide.pyimport("demo");
}
