// Values as JSON, with tags for what JSON lacks and buffers on the side. The other half is bridge/values.py.
import { PythonError } from "./error.mjs";

const TAG = "\0";
const MAX_DEPTH = 100;
/** By the type codes of Python's `array`. */
const TYPED_ARRAYS = {
  B: Uint8Array,
  b: Int8Array,
  H: Uint16Array,
  h: Int16Array,
  I: Uint32Array,
  i: Int32Array,
  Q: BigUint64Array,
  q: BigInt64Array,
  f: Float32Array,
  d: Float64Array,
};

const createTag = (kind, content) => ({ [TAG]: [kind, content] });

const sharedValues = new FinalizationRegistry((/** @type {() => void} */ free) => free());
const freeHandle = (rootHandle, id) => rootHandle.notify("free", id, "the handle");

/** What `pool.share` resolves to. */
export class Shared {
  constructor(rootHandle, id) {
    this.rootHandle = rootHandle;
    this.id = id;
    this.isFreed = false;
    sharedValues.register(this, freeHandle.bind(null, rootHandle, id));
  }

  free() {
    this.isFreed = true;
    freeHandle(this.rootHandle, this.id);
  }
}

/**
 * A copy that JSON can hold. Its Blobs, and copies of its buffers, are appended to `attachments`.
 * @param {string} label The value's name in an error.
 * @param {object} rootHandle Identifies the interpreter that receives the value.
 */
export function encode(root, label, attachments, rootHandle) {
  const path = [];

  function throwError(reason, steps = path) {
    const suffix = steps.map((step) => `[${typeof step === "string" ? JSON.stringify(step) : step}]`).join("");
    throw new PythonError("SerializationError", `Cannot send ${label}${suffix && ` at ${suffix}`}: ${reason}`);
  }

  function encodeChild(value, step) {
    if (path.push(step) > MAX_DEPTH) throwError(`it contains itself, or is over ${MAX_DEPTH} deep`, path.slice(0, 3));
    const encoded = encodeValue(value);
    path.pop();
    return encoded;
  }

  const encodeKey = (value) =>
    Object(value) === value ? throwError("a Map's keys and a Set's members must be primitive") : encodeValue(value);
  const encodeEntries = (pairs) =>
    createTag(
      "map",
      Array.from(pairs, ([name, value]) => [encodeKey(name), encodeChild(value, name)]),
    );

  function encodeBinary(code, { buffer, byteOffset, byteLength }) {
    if (buffer.detached) throwError("its buffer has been transferred");
    return createTag(code, attachments.push(new Uint8Array(buffer, byteOffset, byteLength).slice().buffer) - 1);
  }

  function encodeBlob(blob) {
    try {
      // Node.js cannot clone a Blob from fs.openAsBlob, which would fail the whole message.
      return createTag("blob", attachments.push(structuredClone(blob)) - 1);
    } catch (error) {
      return throwError(`this Blob cannot be sent to a worker (${error})`);
    }
  }

  function encodeShared(shared) {
    if (shared.isFreed) throwError("the shared value has been freed");
    if (shared.rootHandle !== rootHandle) throwError("the shared value belongs to another load()");
    return createTag("shared", shared.id);
  }

  function encodeValue(value) {
    const type = typeof value;
    if (value == null) return null;
    if (type === "string" || type === "boolean") return value;
    if (type === "bigint") return createTag("int", value.toString(16));
    if (type === "number") {
      if (Object.is(value, -0)) return createTag("float", "-0");
      return Math.abs(value) <= Number.MAX_SAFE_INTEGER ? value : createTag("float", String(value));
    }
    if (Array.isArray(value)) return value.map(encodeChild);
    const prototype = Object.getPrototypeOf(value);
    if (prototype === Object.prototype || prototype === null) {
      const pairs = Object.entries(value);
      if (TAG in value) return encodeEntries(pairs);
      return Object.fromEntries(pairs.map(([name, each]) => [name, encodeChild(each, name)]));
    }
    if (value instanceof Shared) return encodeShared(value);
    if (value instanceof Blob) return encodeBlob(value);
    if (value instanceof Map) return encodeEntries(value);
    if (value instanceof Set) return createTag("set", Array.from(value, encodeKey));
    if (value instanceof ArrayBuffer)
      return encodeBinary("B", { buffer: value, byteOffset: 0, byteLength: value.byteLength });
    if (value instanceof Uint8ClampedArray) return encodeBinary("B", value);
    for (const code in TYPED_ARRAYS) if (value instanceof TYPED_ARRAYS[code]) return encodeBinary(code, value);
    return throwError(`a JavaScript ${value.constructor?.name || type} is not plain data`);
  }

  return encodeValue(root);
}

export function decode(text, buffers) {
  if (!text.includes('{"\\u0000":')) return JSON.parse(text); // Several times as fast.
  return JSON.parse(text, (_, value) => {
    if (!value?.[TAG]) return value;
    const [kind, content] = value[TAG];
    if (kind === "int") return content[0] === "-" ? -BigInt(content.slice(1)) : BigInt(content);
    if (kind === "float") return Number(content);
    if (kind === "map") return new Map(content);
    if (kind === "set") return new Set(content);
    return new TYPED_ARRAYS[kind](buffers[content].buffer);
  });
}
