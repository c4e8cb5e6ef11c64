// Pass the chosen file to Python, show each partial summary, and offer the output file.
import { byId, element } from "../demo/dom.mjs";
import { loadPython } from "../demo/python.mjs";
import { progress, showStatus } from "../demo/report.mjs";

const inputs = /** @type {HTMLFieldSetElement} */ (byId("inputs"));
const picker = /** @type {HTMLInputElement} */ (byId("file"));
const download = /** @type {HTMLAnchorElement} */ (byId("download"));
const options = [...document.querySelectorAll("select")];
let python;
let fileName = "";

/** @param {string[]} row */
function createRow([name, valueCount, missingCount, min, max, mean, std, note]) {
  const counts = [valueCount, missingCount].map((count) => Number(count).toLocaleString("en"));
  const cells = [...counts, ...(note ? [note] : [min, max, mean, std])].map((text) => element("td", text));
  if (note) cells[2].setAttribute("colspan", "4");
  return element("tr", element("td", element("code", name)), ...cells);
}

async function summarize() {
  let rowCountText = "";
  showStatus(`Reading ${fileName}…`);
  const { error, output } = await python.summarize(...options.map(({ value }) => value), (fraction, rowCount, rows) => {
    rowCountText = `${rowCount.toLocaleString("en")} ${rowCount === 1 ? "row" : "rows"}`;
    showStatus(`Reading ${fileName}: ${rowCountText} so far…`);
    progress.value = fraction;
    byId("columns").replaceChildren(...rows.map(createRow));
    byId("summary").hidden = false;
  });
  if (error) return showError(`${fileName}: ${error}`);
  URL.revokeObjectURL(download.href);
  download.href = URL.createObjectURL(new Blob([output], { type: "text/csv" }));
  download.download = `${fileName.replace(/\.[^.]*$/, "")}-summary.csv`;
  download.hidden = false;
  showStatus(`Summarized ${rowCountText} of ${fileName}.`);
}

/** @param {string} message */
function showError(message) {
  showStatus(message, true);
  byId("summary").hidden = true;
  progress.value = 0;
}

/** @param {() => Promise<void>} action */
async function runExclusively(action) {
  inputs.disabled = byId("summary").hidden = download.hidden = true;
  progress.removeAttribute("value");
  await action().catch((error) => showError(String(error)));
  inputs.disabled = false;
}

/** @type {(name: string, store: () => Promise<void>) => Promise<void>} */
const storeAndSummarize = (name, store) =>
  runExclusively(async () => {
    fileName = "";
    showStatus(`Preparing ${name}…`);
    await store();
    fileName = name;
    await summarize();
  });

byId("choose").onclick = () => picker.click();
picker.onchange = () => {
  const file = picker.files?.[0];
  picker.value = ""; // So that choosing the same file again fires a change event.
  if (file) storeAndSummarize(file.name, () => python.store_file(file));
};
byId("sample").onclick = () => {
  for (const option of options) option.selectedIndex = 0;
  storeAndSummarize("sample.csv", () => python.store_sample());
};
for (const option of options) option.onchange = () => fileName && runExclusively(summarize);

try {
  python = await loadPython("csv/demo.py", "csv_summary.py", ["numpy"]);
  showStatus("Choose a file whose first row names the columns.");
  progress.value = 0;
  inputs.disabled = false;
} catch (error) {
  showError(String(error));
}
