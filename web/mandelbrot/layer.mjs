// The picture at one resolution. What it has so far moves with the view, until new tiles replace it.

/** @typedef {{x: number, y: number, scale: number, width: number, height: number}} View */

export class Layer {
  canvas = document.createElement("canvas");
  context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext("2d"));
  /** The width, in the complex plane, of the coarsest pixels on the canvas. */
  grain = 0;
  /** How many of the view's pixels are still to come. */
  missing = 0;

  /**
   * @param {number} step The screen's pixels to one of the canvas's, each way.
   * @param {View} view
   */
  constructor(step, view) {
    this.step = step;
    this.view = this.drawnFor = view;
  }

  get columns() {
    return Math.ceil(this.view.width / this.step);
  }

  get rows() {
    return Math.ceil(this.view.height / this.step);
  }

  /** Where the canvas belongs in the view. */
  placement() {
    const { drawnFor: old, view } = this;
    const ratio = old.scale / view.scale;
    const left = (old.x - view.x) / view.scale + (view.width - old.width * ratio) / 2;
    const top = (view.y - old.y) / view.scale + (view.height - old.height * ratio) / 2;
    return new DOMMatrix().translate(left, top).scale(ratio * this.step);
  }

  /** @param {View} view */
  moveTo(view) {
    this.view = view;
    this.missing = this.columns * this.rows;
    this.canvas.style.transform = String(this.placement());
  }

  /**
   * @param {ImageData} tile
   * @param {number} left
   * @param {number} top
   */
  draw(tile, left, top) {
    if (this.drawnFor !== this.view) this.catchUp();
    this.context.putImageData(tile, left, top);
    this.missing -= tile.width * tile.height;
    this.grain = Math.max(this.missing && this.grain, this.step * this.view.scale);
  }

  clear() {
    this.context.clearRect(0, 0, this.canvas.width, this.canvas.height);
    this.grain = 0;
  }

  /** Move the pixels themselves, so that the canvas covers the view again. */
  catchUp() {
    const old = new OffscreenCanvas(this.canvas.width, this.canvas.height);
    old.getContext("2d")?.drawImage(this.canvas, 0, 0);
    Object.assign(this.canvas, { width: this.columns, height: this.rows });
    this.context.setTransform(new DOMMatrix().scale(1 / this.step).multiply(this.placement()));
    this.context.drawImage(old, 0, 0);
    this.context.resetTransform();
    this.drawnFor = this.view;
    this.moveTo(this.view);
  }
}
