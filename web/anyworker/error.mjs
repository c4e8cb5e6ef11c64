export class PythonError extends Error {
  constructor(name, message, traceback = "") {
    super(message);
    this.name = name;
    this.traceback = traceback;
    if (traceback) this.stack = `${name}: ${message}\n${traceback}`; // A console shows this.
  }
}

/** An exception in `callback` is reported as uncaught, and does not interrupt the caller. */
export function callAndReport(callback, value) {
  try {
    callback(value);
  } catch (error) {
    queueMicrotask(() => {
      throw error;
    });
  }
}
