// Show a run's status and results.
import { byId, element } from "./dom.mjs";

/** @typedef {{path: string, line: number, name: string, length: number, depth: number}} Found */

export const progress = /** @type {HTMLProgressElement} */ (byId("progress"));

/** @param {number} number */
const formatCount = (number) => number.toLocaleString("en");

/**
 * @param {string} id
 * @param {string} value
 * @param {string} note
 */
function showFigure(id, value, note) {
  byId(id).textContent = value;
  byId(`${id}-note`).textContent = note;
}

export function clear() {
  for (const id of ["speed-up", "parsed", "functions"]) showFigure(id, "–", "");
  byId("results").hidden = true;
  progress.removeAttribute("value");
}

/** @param {string} text */
export function showStatus(text, isError = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("error", isError);
}

/** @param {string} json */
export function showReport(json) {
  const { parsed, functions, lines, longest, deepest, fileErrors } = JSON.parse(json);
  const note = fileErrors.length ? `${formatCount(fileErrors.length)} could not be` : "with no errors";
  showFigure("parsed", formatCount(parsed), note);
  showFigure("functions", formatCount(functions), `with ${formatCount(lines)} lines`);
  showRanking("longest", longest, "length");
  showRanking("deepest", deepest, "depth");
  byId("problem-list").replaceChildren(...fileErrors.map(createErrorItem));
  byId("problems").hidden = !fileErrors.length;
  byId("results").hidden = false;
}

/** @param {[string, string]} fileError */
function createErrorItem([path, reason]) {
  return element("li", element("code", path), element("small", reason));
}

/**
 * @param {string} id
 * @param {Found[]} functions
 * @param {"length" | "depth"} metric
 */
function showRanking(id, functions, metric) {
  const rows = functions.map((found) => {
    const name = element("td", element("code", found.name), element("small", `${found.path}:${found.line}`));
    const size = element("td", formatCount(found[metric]));
    size.style.setProperty("--share", String(found[metric] / (functions[0][metric] || 1)));
    return element("tr", name, size);
  });
  byId(id).replaceChildren(...rows);
}

/**
 * @param {number} ratio
 * @param {number} parallel Seconds.
 * @param {number} oneCore Seconds.
 */
export function showSpeedUp(ratio, parallel, oneCore) {
  if (oneCore < 0.2) return showFigure("speed-up", "–", "too little work to time");
  const times = `${parallel.toFixed(2)} s instead of ${oneCore.toFixed(2)} s`;
  showFigure("speed-up", `${ratio.toFixed(2)}×`, times);
}
