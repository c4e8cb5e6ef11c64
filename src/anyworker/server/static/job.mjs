// One job's whole record, in a dialog.

import { getQueuePath, request } from "./api.mjs";
import { byId, createButton, createElement, describeDelay, patch, renderProgressBar, showText, truncate } from "./dom.mjs";

const MAX_TEXT_LENGTH = 50_000;
const ACTIONS = { failed: "Retry", cancelled: "Retry", delayed: "Cancel", waiting: "Cancel", running: "Cancel" };

const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));
let openJob = { queue: "", id: "" };

export function renderJobLink(queue, id, createHandler) {
  const open = createHandler(() => {
    openJob = { queue, id };
    showText("job-title", id);
    patch(byId("job-record"), []);
    dialog.showModal();
  });
  return createButton("button.link", open, id);
}

export async function showJob(createHandler) {
  if (!dialog.open) return;
  const requested = openJob;
  const parts = await renderJob(requested, createHandler).catch((error) => [createElement("p.alert", error.message)]);
  if (requested === openJob) patch(byId("job-record"), parts);
}

async function renderJob({ queue, id }, createHandler) {
  const path = getQueuePath(queue, "jobs", id);
  const job = await request(path);
  const { type, state, attempts, priority, progress, data, value, errors, tracebacks } = job;
  const facts = createElement("span.facts", `${type} in ${queue} · attempts: ${attempts} · priority: ${priority}`);
  const heading = createElement("div.row", createElement(`span.badge.${state}`, state), facts);
  if (state in ACTIONS) {
    const change = createHandler(() => request(`${path}/${ACTIONS[state].toLowerCase()}`, "POST"));
    heading.append(createButton("button.primary", change, ACTIONS[state]));
  }
  const parts = [heading];
  if (state === "delayed") parts.push(createElement("p.muted", describeDelay(job.due_at)));
  if (job.parent_id) parts.push(createElement("h3", "Parent"), renderJobLink(queue, job.parent_id, createHandler));
  if (progress) parts.push(createElement("h3", "Progress"), renderProgressBar(progress));
  parts.push(createElement("h3", "Data"), renderJson(data));
  if (state === "completed") parts.push(createElement("h3", "Result"), renderJson(value));
  errors.forEach((error, index) => {
    const traceback = tracebacks[index - errors.length + tracebacks.length]; // Only the last have one.
    parts.push(createElement("h3", `Error ${index + 1}`), createElement("p.failed", truncate(error, MAX_TEXT_LENGTH)));
    if (traceback) parts.push(createElement("pre", truncate(traceback, MAX_TEXT_LENGTH)));
  });
  return parts;
}

const renderJson = (value) => createElement("pre.json", truncate(JSON.stringify(value, null, 2), MAX_TEXT_LENGTH));
