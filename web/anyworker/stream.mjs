// Async iterators over Python's streams. The other half is bridge/streams.py.
import { PythonError, callAndReport } from "./error.mjs";

const TIME_SLICE_MILLISECONDS = 5;

/** Reads the input of `pool.stream` up to the limit that Python sets, concurrently with the results. */
class InputSender {
  /** Has an `error` if the input failed. That is thrown after the results of the earlier items. */
  failure;
  #sentCount = 0;
  #limit = 0;
  #isSending = false;
  #isDone = false;

  constructor(functionName, items) {
    this.functionName = functionName;
    this.isAsync = Boolean(items?.[Symbol.asyncIterator]);
    if (!this.isAsync && !items?.[Symbol.iterator]) {
      throw new TypeError(`items must be an iterable or an async iterable, got ${typeof items}`);
    }
    this.iterator = items[this.isAsync ? Symbol.asyncIterator : Symbol.iterator]();
  }

  async sendItems(handle, limit) {
    this.#limit = limit;
    if (this.#isSending || this.#isDone) return;
    this.#isSending = true;
    try {
      await this.#sendUntilLimit(handle);
    } catch (error) {
      this.failure = { error };
      this.close();
    }
    this.#isSending = false;
    if (this.#isDone) handle.notify("end_input");
  }

  async #sendUntilLimit(handle) {
    let deadline = performance.now() + TIME_SLICE_MILLISECONDS;
    while (!this.#isDone && this.#sentCount < this.#limit) {
      const { value, done } = this.isAsync ? await this.iterator.next() : this.iterator.next();
      if (done) this.#isDone = true;
      else handle.notify("append_input", value, `item ${this.#sentCount++} of ${this.functionName}`);
      if (performance.now() > deadline) {
        await handle.request("flush_input");
        deadline = performance.now() + TIME_SLICE_MILLISECONDS;
      }
    }
  }

  /** Callers do not await this, since an async iterator's `return` waits for a pending `next`. */
  async close() {
    if (this.#isDone) return;
    this.#isDone = true;
    try {
      await this.iterator.return?.();
    } catch (error) {
      this.failure ??= { error };
    }
  }
}

/** The request is sent now, so that the arguments are copied at the call. `next` throws its failure too. */
export function openStream(pool, method, args, options, items) {
  const { signal, onProgress } = options;
  let input;
  let isClosed = false;

  const opened = (async () => {
    if (method === "stream") input = new InputSender(args[0], items);
    // It awaits an abort, or a stream that Python has already opened would never be closed.
    const request = pool.request(method, args, options, true);
    if (signal instanceof AbortSignal) signal.addEventListener("abort", close);
    return pool.createChild(await request);
  })();
  opened.catch(close);

  async function close() {
    isClosed = true;
    if (signal instanceof AbortSignal) signal.removeEventListener("abort", close);
    input?.close();
    await opened.then((handle) => handle.request("close")).catch(() => {});
  }

  function isOpen() {
    signal?.throwIfAborted();
    return !isClosed;
  }

  async function* readValues() {
    try {
      const handle = await opened;
      while (isOpen()) {
        const { values, error, isLast, progress, inputLimit } = await handle.request("read");
        if (!isOpen()) return;
        if (!isLast) input?.sendItems(handle, inputLimit);
        if (progress && onProgress) callAndReport(onProgress, progress);
        for (const value of values) {
          if (!isOpen()) return;
          yield value;
        }
        if (!isOpen()) return;
        if (error) throw new PythonError(error[0], error[1], error[2]);
        if (isLast && input?.failure) throw input.failure.error;
        if (isLast) return;
      }
    } finally {
      await close();
    }
  }

  const generator = readValues();
  const iterator = {
    next: () => generator.next(),
    // A generator's own `return` would wait for a pending `next`, and skip `finally` before the first.
    return: (value) => close().then(() => generator.return(value)),
    [Symbol.asyncIterator]() {
      return this;
    },
  };
  return { opened, iterator };
}
