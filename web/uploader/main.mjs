// Load Python, and pass it the files of each choice as a batch.
import { watchChoices } from "../demo/choices.mjs";
import { byId, element } from "../demo/dom.mjs";
import { loadPython } from "../demo/python.mjs";
import { showStatus } from "../demo/report.mjs";
import { formatSize, removeJob, scheduleRender, showJob } from "./list.mjs";

const MAX_FILE_BYTES = 10e6; // Python holds a whole file in memory to compress it.
const SAMPLE_COUNT = 24;

const loading = loadPython("uploader/demo.py", undefined, ["pydantic"]).then((demo) =>
  demo.Uploader(showJob, removeJob),
);
let pendingAddCount = 0;

/** @param {unknown} error */
const showError = (error) => showStatus(String(error), true);

/** @param {Promise<import("../demo/choices.mjs").Candidate[]>} found */
async function addFiles(found) {
  byId("refused").replaceChildren();
  pendingAddCount++;
  try {
    const [candidates, uploader] = [await found, await loading];
    const files = [];
    for (const candidate of candidates) files.push(...(await storeFile(uploader, candidate)));
    if (files.length) await uploader.add_batch(files);
  } catch (error) {
    showError(error);
  }
  pendingAddCount--;
}

/**
 * Returns Python's `File` in an array, which is empty if the file is refused.
 * @param {any} uploader
 * @param {import("../demo/choices.mjs").Candidate} candidate
 */
async function storeFile(uploader, { path, open }) {
  try {
    const file = await open();
    if (file.size > MAX_FILE_BYTES) throw new Error(`This page takes files of up to ${formatSize(MAX_FILE_BYTES)}.`);
    return [await uploader.store_file(path, file)];
  } catch (error) {
    const reason = /** @type {Error} */ (error).message.trim().split("\n").at(-1); // Without Python's traceback.
    byId("refused").append(element("li", `${path} was not added. ${reason}`));
    return [];
  }
}

/** @param {number} number */
function createSample(number) {
  const rows = Array.from({ length: 2000 + Math.random() * 8000 }, (_, x) => `${x},${(x * number) % 997}\n`);
  return { path: `samples/table-${number}.csv`, open: async () => new Blob(rows) };
}

async function hasEndpoint() {
  try {
    return "receipts" in (await (await fetch("uploads")).json());
  } catch {
    return false; // A static host answers with some page of its own.
  }
}

watchChoices(addFiles);
byId("add-samples").onclick = () =>
  addFiles(Promise.resolve(Array.from({ length: SAMPLE_COUNT }, (_, index) => createSample(index + 1))));
byId("retry").onclick = () => loading.then((uploader) => uploader.retry_failed()).catch(showError);
byId("clear").onclick = () => loading.then((uploader) => uploader.remove_all()).catch(showError);
// Only a batch that has been stored is safe from a reload.
window.onbeforeunload = (event) => {
  if (pendingAddCount) event.preventDefault();
};

try {
  const canUpload = hasEndpoint().then((found) => (byId("no-endpoint").hidden = found));
  const uploader = await loading;
  if (await canUpload) await uploader.start_worker();
  scheduleRender();
  await uploader.watch_jobs();
} catch (error) {
  showError(error);
}
