// Turn the pointer, fingers, wheel and keys into moves and zooms.

/**
 * @typedef {object} Camera Distances are in pixels, to the right and down.
 * @property {(right: number, down: number) => void} drag
 * @property {(factor: number, right?: number, down?: number) => void} zoom About a point, from the centre.
 * @property {() => void} home
 */

const KEY_PIXELS = 48;
const PIXELS_PER_WHEEL_UNIT = [1, 32, 400]; // By deltaMode: pixels, lines, pages.
const WHEEL_PIXELS_TO_DOUBLE = 240;

/**
 * @param {HTMLElement} area
 * @param {Camera} camera
 */
export function watchGestures(area, camera) {
  /** @type {Map<number, PointerEvent>} */
  const pointers = new Map();

  /**
   * @param {number} factor
   * @param {{x: number, y: number}} point
   */
  function zoomAt(factor, { x, y }) {
    const box = area.getBoundingClientRect();
    camera.zoom(factor, x - box.left - box.width / 2, y - box.top - box.height / 2);
  }

  /** The middle of the first two pointers, and how far apart they are. */
  function grip() {
    const [a, b = a] = pointers.values();
    return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, spread: Math.hypot(a.x - b.x, a.y - b.y) };
  }

  area.onpointerdown = (event) => {
    if (event.button !== 0) return;
    area.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  };
  area.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return;
    const before = grip();
    pointers.set(event.pointerId, event);
    const after = grip();
    camera.drag(after.x - before.x, after.y - before.y);
    if (before.spread && after.spread) zoomAt(after.spread / before.spread, after);
  };
  area.onpointerup = area.onpointercancel = (event) => pointers.delete(event.pointerId);
  area.ondblclick = (event) => zoomAt(event.shiftKey ? 1 / 2 : 2, event);
  area.onwheel = (event) => {
    event.preventDefault();
    zoomAt(2 ** ((-event.deltaY * PIXELS_PER_WHEEL_UNIT[event.deltaMode]) / WHEEL_PIXELS_TO_DOUBLE), event);
  };

  const keys = {
    ArrowLeft: () => camera.drag(KEY_PIXELS, 0),
    ArrowRight: () => camera.drag(-KEY_PIXELS, 0),
    ArrowUp: () => camera.drag(0, KEY_PIXELS),
    ArrowDown: () => camera.drag(0, -KEY_PIXELS),
    "+": () => camera.zoom(Math.SQRT2),
    "=": () => camera.zoom(Math.SQRT2),
    "-": () => camera.zoom(Math.SQRT1_2),
    Home: camera.home,
  };
  area.onkeydown = (event) => {
    if (!(event.key in keys) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
}
