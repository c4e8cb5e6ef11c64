// Runs an ordinary worker script, classic or module, and posts a marker before each call of its handlers.
// Markers share the port of the script's messages, so their order tells plain_worker.py which job posted what.
// This file has no static import or export, so that it loads as either type.

(() => {
  // Saved now, since a classic script's own functions may replace these globals.
  const { postMessage, addEventListener, dispatchEvent, reportError } = self;
  const channel = new MessageChannel();
  const handlerResults = [];
  const wrappers = new WeakMap();
  let token;
  let queue;

  /** Records what a handler returns, since the call of an async one lasts until its promise settles. */
  function wrapHandler(handler) {
    if (Object(handler) !== handler) return handler;
    if (!wrappers.has(handler)) {
      const wrapper = (event) => {
        const result = handler.call ? handler.call(self, event) : handler.handleEvent(event);
        handlerResults.push(Promise.resolve(result).catch((error) => reportError(error)));
      };
      wrappers.set(handler, wrapper).set(wrapper, wrapper);
    }
    return wrappers.get(handler);
  }

  /** Relative URLs would otherwise resolve against this file's URL. */
  function setBaseUrl(base) {
    const resolve = (url) => (url instanceof Request ? url : new URL(url, base).href);
    const interceptCalls = (owner, name, convert) => {
      if (!owner[name]) return;
      owner[name] = new Proxy(owner[name], {
        apply: (target, receiver, values) => Reflect.apply(target, receiver, convert(values)),
        construct: (target, values, type) => Reflect.construct(target, convert(values), type),
      });
    };
    const resolveAt = (index) => (values) => values.with(index, resolve(values[index]));
    Object.defineProperty(self, "location", { value: new URL(base), configurable: true });
    interceptCalls(self, "importScripts", (urls) => urls.map(resolve));
    interceptCalls(XMLHttpRequest.prototype, "open", resolveAt(1));
    for (const name of ["fetch", "Request", "Worker", "WebSocket", "EventSource"]) {
      interceptCalls(self, name, resolveAt(0));
    }
    if (!self.Cache) return; // Only secure contexts have it.
    for (const name of ["add", "put", "match", "delete"]) interceptCalls(Cache.prototype, name, resolveAt(0));
    interceptCalls(Cache.prototype, "addAll", ([urls]) => [Array.from(urls, resolve)]);
  }

  async function loadScript({ url, isModule }) {
    setBaseUrl(url);
    for (const name of ["addEventListener", "removeEventListener"]) {
      const original = self[name].bind(self);
      self[name] = (type, handler, options) =>
        original(type, type === "message" ? wrapHandler(handler) : handler, options);
    }
    try {
      if (isModule) await import(url);
      else importScripts(url);
    } catch {
      postMessage(`${token}unloadable`);
      return new Promise(() => {}); // No job may start. The caller replaces this worker.
    }
    // Added after the script's own listeners, which may handle the error.
    addEventListener("error", (event) => {
      if (event.defaultPrevented) return;
      postMessage(`${token}error ${event.message} (${event.filename}:${event.lineno})`);
      event.preventDefault();
    });
  }

  async function runJob(data) {
    await new Promise(waitForNextTask);
    postMessage(`${token}start`);
    self.onmessage = wrapHandler(self.onmessage);
    dispatchEvent(new MessageEvent("message", { data }));
    await Promise.all(handlerResults.splice(0));
  }

  /** The previous call's microtasks all run first. */
  function waitForNextTask(resolve) {
    channel.port1.onmessage = resolve;
    channel.port2.postMessage(0);
  }

  const receive = (event) => {
    if (!event.isTrusted) return; // It is from runJob.
    event.stopImmediatePropagation();
    token ??= event.data.token;
    queue = queue ? queue.then(() => runJob(event.data)) : loadScript(event.data);
  };
  addEventListener("message", receive, true);
})();
