// Load Python, and start a run for each choice of input.
import { watchActivity } from "./activity.mjs";
import { watchChoices } from "./choices.mjs";
import { byId } from "./dom.mjs";
import { readSources } from "./files.mjs";
import { loadPython } from "./python.mjs";
import * as report from "./report.mjs";

const loading = loadPython("demo/demo.py", "source_report.py");
let stopWatching = () => {};

/** @param {Promise<import("./files.mjs").Source[]>} [reading] Without it, the standard library. */
async function run(reading) {
  try {
    const [demo, chosen] = await Promise.all([loading, reading]);
    if (chosen?.length === 0) return report.showStatus("There are no Python files (*.py) among those.", true);
    stopWatching();
    stopWatching = watchActivity(() => JSON.parse(demo.get_worker_states()));
    report.clear();
    if (!(await demo.run(chosen, report))) return;
  } catch (error) {
    report.showStatus(String(error), true);
  }
  stopWatching();
  stopWatching = () => {};
}

byId("run-library").onclick = () => run();
watchChoices((found) => run(found.then(readSources)));

run();
