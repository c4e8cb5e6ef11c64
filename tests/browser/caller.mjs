// Runs Python for a test, in the page or in a worker. The query string says which, and where Pyodide is.

const query = new URLSearchParams(location.search);

async function load() {
  const indexURL = query.get("pyodide") ?? "";
  const { loadPyodide } = await import(`${indexURL}pyodide.mjs`);
  return loadPyodide({ indexURL, packageBaseUrl: new URL(indexURL, location.href).href });
}

function runHere() {
  const loading = load();
  return async (code) => {
    const pyodide = await loading;
    // The debugger, through which a test calls, may `eval` under any policy. A new task may not.
    await new Promise((resume) => setTimeout(resume));
    return pyodide.runPythonAsync(code).catch((error) => Promise.reject(String(error)));
  };
}

function runInWorker() {
  const worker = new Worker(`caller.mjs${location.search}`, { type: "module" });
  return (code) =>
    new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) => (data.error ? reject(data.error) : resolve(data.value));
      worker.postMessage(code);
    });
}

if (self.document) {
  Object.assign(self, { runPython: query.has("in-worker") ? runInWorker() : runHere() });
} else {
  const run = runHere();
  self.onmessage = ({ data }) =>
    run(data).then(
      (value) => self.postMessage({ value }),
      (error) => self.postMessage({ error }),
    );
}
