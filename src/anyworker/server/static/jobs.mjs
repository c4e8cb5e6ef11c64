// A page of the jobs in the chosen queue and state.

import { getQueuePath, request } from "./api.mjs";
import { byId, createElement, describeDelay, patch, renderProgressBar, showText } from "./dom.mjs";
import { renderJobLink } from "./job.mjs";

const PAGE_SIZE = 10;

/** @type {{ queue: string, state: string, cursors: string[] } | undefined} */
export let selection;

export function select(queue, state, cursors = []) {
  selection = { queue, state, cursors };
}

export async function showJobs(createHandler) {
  if (!selection) return;
  const { queue, state, cursors } = selection;
  const after = cursors.length ? `&after=${cursors.at(-1)}` : "";
  const { jobs, next } = await request(`${getQueuePath(queue, "jobs")}?state=${state}&limit=${PAGE_SIZE}${after}`);
  byId("jobs-section").hidden = false;
  showText("jobs-title", `${state[0].toUpperCase()}${state.slice(1)} jobs in ${queue}`);
  Object.assign(byId("previous-page"), {
    disabled: !cursors.length,
    onclick: createHandler(() => select(queue, state, cursors.slice(0, -1))),
  });
  Object.assign(byId("next-page"), {
    disabled: !next,
    onclick: createHandler(() => select(queue, state, [...cursors, next])),
  });
  const rows = jobs.map(({ id, type, attempts, progress, error, due_at: dueAt }) => {
    const isDelayed = state === "delayed";
    const details = (attempts ? ` · attempt ${attempts}` : "") + (isDelayed ? ` · ${describeDelay(dueAt)}` : "");
    const showsProgress = progress && (state === "running" || (isDelayed && !(dueAt && error)));
    return createElement(
      "li",
      createElement("div", renderJobLink(queue, id, createHandler)),
      createElement("div", type, createElement("span.muted", details)),
      showsProgress ? renderProgressBar(progress) : createElement("div.failed", error ?? ""),
    );
  });
  patch(byId("jobs"), rows.length ? rows : [createElement("p.muted", cursors.length ? "No more." : "None.")]);
}
