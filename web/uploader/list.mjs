// Show each batch with a row for each of its files, and the totals.
import { byId, element } from "../demo/dom.mjs";
import { progress, showStatus } from "../demo/report.mjs";

/**
 * @typedef {{id: string, name: string, size: number}} StoredFile
 * @typedef {{tab: string, sent_size: number}} Receipt
 * @typedef {object} Job  Its `type`, `data` and `value` are those of a task in demo.py.
 * @property {string} id
 * @property {string} type
 * @property {string} state
 * @property {string | null} parent_id
 * @property {any} data
 * @property {any} value
 * @property {string[]} errors
 */

const RENDER_DELAY_MS = 50;

// Session storage outlives a reload, and no other tab shares it.
const tab = (sessionStorage.uploaderTab ??= String(Math.random()));

/** @type {Map<string, Job>} */
const jobsById = new Map();
let renderTimer = 0;

/** @param {number} bytes */
export function formatSize(bytes) {
  const [unit, name] = bytes >= 1e6 ? [1e6, "MB"] : bytes >= 1e3 ? [1e3, "kB"] : [1, "B"];
  return `${Number((bytes / unit).toPrecision(3))} ${name}`;
}

/** @param {string} json */
export function showJob(json) {
  /** @type {Job} */
  const job = JSON.parse(json);
  jobsById.set(job.id, job);
  scheduleRender();
}

/** @param {string} id */
export function removeJob(id) {
  jobsById.delete(id);
  scheduleRender();
}

export function scheduleRender() {
  renderTimer ||= setTimeout(renderBatches, RENDER_DELAY_MS);
}

function renderBatches() {
  renderTimer = 0;
  const jobs = [...jobsById.values()];
  // Ids increase with time, so every tab has the same order.
  const batches = jobs.filter((job) => job.type === "upload_batch").sort((a, b) => (a.id < b.id ? -1 : 1));
  const getChildren = (/** @type {Job} */ batch) => jobs.filter((job) => job.parent_id === batch.id);
  byId("batches").replaceChildren(...batches.map((batch) => createBatch(batch, getChildren(batch))));
  byId("list").hidden = !batches.length;
  byId("retry").hidden = !batches.some((batch) => batch.state === "failed");
  showTotals();
}

/**
 * @param {Job} batch
 * @param {Job[]} children
 */
function describeBatch({ state }, children) {
  if (state === "completed") return ["here", "Manifest uploaded"];
  if (state === "failed") return ["failed", "Failed"];
  if (children.some((job) => job.type === "upload_manifest")) return ["running", "Uploading the manifest…"];
  if (children.length) return ["running", "Uploading the files…"];
  return state === "running" ? ["running", "Hashing…"] : ["waiting", "Waiting"];
}

/**
 * @param {Job} batch
 * @param {Job[]} children
 */
function createBatch(batch, children) {
  /** @type {StoredFile[]} */
  const files = batch.data.files;
  const uploadsByFileId = new Map(children.map((job) => [job.data.file?.id, job]));
  const rows = files.map((file, index) => {
    const upload = uploadsByFileId.get(file.id);
    return createFileRow(file, upload, upload?.value ?? batch.value?.[index]);
  });
  const [state, text] = describeBatch(batch, children);
  const title = element("b", `Batch of ${files.length} ${files.length === 1 ? "file" : "files"}`);
  const size = formatSize(files.reduce((total, file) => total + file.size, 0));
  const heading = element("h3", title, element("small", size), element("span", text));
  heading.dataset.state = state;
  const hasOwnError = state === "failed" && !rows.some((row) => row.dataset.state === "failed");
  return element("article", heading, ...(hasOwnError ? createLastError(batch) : []), element("ol", ...rows));
}

/** @param {Job} job */
const createLastError = (job) => job.errors.slice(-1).map((error) => element("p", error));

/**
 * @param {string | undefined} state  Undefined until the workflow has added the file's job.
 * @param {Receipt | undefined} receipt
 */
function describeUpload(state, receipt) {
  if (receipt?.tab === tab) return ["here", "Uploaded by this tab"];
  if (receipt) return ["elsewhere", "Uploaded by another tab"];
  if (state === "running") return [state, "Uploading…"];
  if (state === "failed") return [state, "Failed"];
  return ["waiting", state === "delayed" ? "Waiting to try again" : "Waiting"];
}

/**
 * @param {StoredFile} file
 * @param {Job | undefined} upload
 * @param {Receipt | undefined} receipt
 */
function createFileRow(file, upload, receipt) {
  const [state, text] = describeUpload(upload?.state, receipt);
  const sizes = receipt ? `${formatSize(file.size)} → ${formatSize(receipt.sent_size)}` : formatSize(file.size);
  const row = element("li", element("code", file.name), element("small", sizes), element("span", text));
  if (upload && !receipt) row.append(...createLastError(upload));
  row.dataset.state = state;
  return row;
}

function showTotals() {
  /** @param {string} state */
  const countFiles = (state) => byId("batches").querySelectorAll(`li[data-state=${state}]`).length;
  for (const state of ["waiting", "running", "here", "elsewhere"]) byId(state).textContent = String(countFiles(state));
  const all = byId("batches").querySelectorAll("li").length;
  const [uploaded, failed] = [countFiles("here") + countFiles("elsewhere"), countFiles("failed")];
  progress.value = all && uploaded / all;
  const text = all ? `Uploaded ${uploaded} of ${all}.${failed ? ` ${failed} failed.` : ""}` : "No files yet.";
  if (byId("status").textContent !== text) showStatus(text, failed > 0);
}
