/**
 * Start the Pyodide that this origin serves: ours, or the stock one.
 * @param {string[]} packages
 * @returns {Promise<import("pyodide").PyodideAPI>}
 */
export async function bootPyodide(packages) {
  const home = new URL("/pyodide/", location.href).href;
  const { loadPyodide } = await import(`${home}pyodide.mjs`);
  return loadPyodide({ packageBaseUrl: home, packages });
}
