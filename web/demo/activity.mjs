// Show what each worker is doing, on a shared time axis, and how smoothly the page runs meanwhile.
import { byId, element } from "./dom.mjs";

/** @typedef {{name: string, state: string, file: string | null, baseline: boolean}} WorkerState */

const SAMPLE_MS = 100;
const SHORTEST_AXIS_SECONDS = 4;

class Lane {
  doing = Object.assign(element("span"), { className: "doing" });
  track = Object.assign(element("span"), { className: "track" });

  /** @param {WorkerState} worker */
  constructor({ name, baseline }) {
    this.row = element("li", element("b", name), this.doing, this.track);
    this.row.classList.toggle("baseline", baseline);
    byId("workers").insertBefore(this.row, byId("workers").querySelector(".baseline"));
  }

  /**
   * @param {WorkerState} worker
   * @param {number} seconds
   */
  update({ state, file }, seconds) {
    const span = /** @type {HTMLElement | null} */ (this.track.lastElementChild);
    span?.style.setProperty("--to", String(seconds));
    if (state !== this.row.dataset.state) {
      const next = this.track.appendChild(element("i"));
      next.dataset.state = this.row.dataset.state = state;
      next.style.setProperty("--from", String(seconds));
      this.doing.textContent = state;
    }
    // Reports are thinned out when they come fast, so the latest stays up until there is another.
    if (file) this.doing.textContent = file;
  }
}

/**
 * Draw until the returned function is called.
 * @param {() => WorkerState[]} readWorkers
 */
export function watchActivity(readWorkers) {
  /** @type {Map<string, Lane>} */
  const lanes = new Map();
  const started = performance.now();
  let longestPause = 0;
  let lastFrame = started;

  function sample() {
    const seconds = (performance.now() - started) / 1000;
    for (const worker of readWorkers()) {
      if (!lanes.has(worker.name)) lanes.set(worker.name, new Lane(worker));
      lanes.get(worker.name)?.update(worker, seconds);
    }
    byId("workers").style.setProperty("--axis", String(Math.max(seconds, SHORTEST_AXIS_SECONDS)));
    byId("elapsed").textContent = `${seconds.toFixed(1)} s`;
    byId("pause").textContent = `${Math.round(longestPause)} ms`;
  }

  function onFrame() {
    longestPause = Math.max(longestPause, performance.now() - lastFrame);
    lastFrame = performance.now();
    frame = requestAnimationFrame(onFrame);
  }

  // A hidden tab draws no frames, which is not a pause.
  document.onvisibilitychange = () => (lastFrame = performance.now());
  byId("workers").replaceChildren();
  let frame = requestAnimationFrame(onFrame);
  const timer = setInterval(sample, SAMPLE_MS);
  return () => {
    cancelAnimationFrame(frame);
    clearInterval(timer);
    sample();
  };
}
