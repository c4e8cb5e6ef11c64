// Keep the view, and once a frame move the picture to it and tell Python.
import { byId } from "../demo/dom.mjs";
import { loadPython } from "../demo/python.mjs";
import { progress, showStatus } from "../demo/report.mjs";
import { watchGestures } from "./gestures.mjs";
import { Layer } from "./layer.mjs";

const STEPS = [24, 4, 1]; // The first is so coarse that its tiles can arrive during a drag.
const HOME = { x: -0.65, y: 0, zoom: 1 };
const LEAST_ZOOM = 0.5;
const MOST_ZOOM = 1e11; // Much closer, and floats cannot tell pixels apart.
const FARTHEST = 2;

const picture = byId("picture");
const layers = STEPS.map((step) => new Layer(step, viewOf(HOME)));
let place = HOME;
let python;
let frame = 0;
let commands = 0;
let drawn = 0;

/** @param {typeof HOME} place */
function viewOf({ x, y, zoom }) {
  const [width, height] = [picture.clientWidth || 1, picture.clientHeight || 1];
  return { x, y, scale: Math.max(3 / width, 2.5 / height) / zoom, width, height };
}

/** @type {(value: number, least: number, most: number) => number} */
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

/** @param {typeof HOME} wanted */
function goTo({ x, y, zoom }) {
  place = { x: clamp(x, -FARTHEST, FARTHEST), y: clamp(y, -FARTHEST, FARTHEST), zoom };
  if (python) frame ||= requestAnimationFrame(show);
}

/** @type {import("./gestures.mjs").Camera} */
const camera = {
  home: () => goTo(HOME),
  drag(right, down) {
    const { x, y, scale } = viewOf(place);
    goTo({ x: x - right * scale, y: y + down * scale, zoom: place.zoom });
  },
  zoom(factor, right = 0, down = 0) {
    const zoom = clamp(place.zoom * factor, LEAST_ZOOM, MOST_ZOOM);
    const shift = viewOf(place).scale * (1 - place.zoom / zoom);
    goTo({ x: place.x + right * shift, y: place.y - down * shift, zoom });
  },
};

async function show() {
  frame = 0;
  const view = viewOf(place);
  if (picture.dataset.view === JSON.stringify(view)) return;
  picture.dataset.view = JSON.stringify(view);
  // The layers and Python change view in one go, so that no tile can come in between.
  for (const layer of layers) layer.moveTo(view);
  const painting = python.show(view, STEPS);
  commands++;
  describe(view);
  try {
    if ((await painting) && layers[0].view === view) showStatus("Done.");
  } catch (error) {
    showStatus(String(error), true);
  }
  painting.destroy();
  byId("worker-count").textContent = String(python.workers());
}

/** @param {import("./layer.mjs").View} view */
function describe({ x, y, scale }) {
  const digits = Math.max(0, Math.ceil(-Math.log10(scale)));
  const zoom = place.zoom.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  byId("centre").textContent = `${x.toFixed(digits)} ${y < 0 ? "-" : "+"} ${Math.abs(y).toFixed(digits)}i`;
  byId("zoom").textContent = `${zoom}×`;
  byId("commands").textContent = commands.toLocaleString("en");
  if (byId("status").textContent !== "Drawing…") showStatus("Drawing…");
  progress.value = 0;
}

/** @type {(step: number, left: number, top: number, width: number, height: number, pixels: Uint8Array) => void} */
function draw(step, left, top, width, height, pixels) {
  const layer = layers[STEPS.indexOf(step)];
  layer.draw(new ImageData(new Uint8ClampedArray(pixels), width, height), left, top);
  if (!layer.missing) {
    // After a deep zoom, what a finer layer kept is blurrier than this one.
    for (const finer of layers) if (finer.step < step && finer.grain > layer.grain) finer.clear();
  }
  if (step === 1) progress.value = 1 - layer.missing / (layer.columns * layer.rows);
  byId("drawn").textContent = (++drawn).toLocaleString("en");
}

picture.append(...layers.map((layer) => layer.canvas));
watchGestures(picture, camera);
new ResizeObserver(() => goTo(place)).observe(picture);
byId("home").onclick = camera.home;
byId("zoom-in").onclick = () => camera.zoom(2);
byId("zoom-out").onclick = () => camera.zoom(1 / 2);
for (const button of document.querySelectorAll("button")) {
  const [x, y, zoom] = button.dataset.place?.split(" ").map(Number) ?? [];
  if (zoom) button.onclick = () => goTo({ x, y, zoom });
}

try {
  const loaded = await loadPython("mandelbrot/demo.py", "mandelbrot.py");
  showStatus("Starting a worker…");
  await loaded.start(draw);
  python = loaded;
  goTo(place);
} catch (error) {
  showStatus(String(error), true);
}
