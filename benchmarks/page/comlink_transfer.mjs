// Comlink's way to move a buffer instead of copying it.
import * as Comlink from "../../node_modules/comlink/dist/esm/comlink.mjs";

export { Comlink };

/** @param {unknown} value */
export function transferred(value) {
  return ArrayBuffer.isView(value) ? Comlink.transfer(value, [value.buffer]) : value;
}
