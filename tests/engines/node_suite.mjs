// Runs Python in Pyodide under Node.js: node node_suite.mjs PYODIDE_DIRECTORY, with {setup, code} on stdin.

const scope = /** @type {any} */ (globalThis);
const { argv, getBuiltinModule } = scope.process;
const threads = getBuiltinModule("node:worker_threads");
const { setup, code } = JSON.parse(getBuiltinModule("node:fs").readFileSync(0, "utf8"));

// As in ../browser/module_test.html.
scope.liveWorkers = new Map();
threads.Worker = class extends threads.Worker {
  constructor(url, options) {
    super(url, options);
    const { threadId } = this;
    if (options.name === "anyworker") scope.liveWorkers.set(threadId, this);
    this.on("exit", () => scope.liveWorkers.delete(threadId));
  }
};

const { loadPyodide } = await import(`${argv[2]}/pyodide.mjs`);
const pyodide = await loadPyodide({ packageBaseUrl: argv[2] });
await scope.eval(`async (pyodide) => { ${setup} }`)(pyodide);
const outcome = await pyodide.runPythonAsync(code);
// Pyodide keeps the timer of each cancelled timeout, which would delay the exit.
scope.process.stdout.write(`${outcome}\n`, () => scope.process.exit());
