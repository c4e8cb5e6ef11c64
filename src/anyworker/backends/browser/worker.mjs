// Boots Pyodide in a worker, gives it the caller's files, and hands each message to anyworker's Python.
// It is one file, since a page with a strict policy serves a copy of it.

const BOOT_TIMEOUT_SECONDS = 120;
const PACKAGE = "anyworker.backends.browser";
const IN_WEBKIT = "line" in new Error();
const thread = /** @type {any} */ (globalThis).process?.getBuiltinModule?.("node:worker_threads");
const port = thread?.workerData ?? self;

// Files: each refers to extents, [pack, offset, size], and is read only on demand. See packs.py.

const WINDOW_BYTES = 2 ** 18;
const MAX_WINDOWS = 4;
const MAX_EXTENTS = 64;
const [EIO, O_EXCL, O_TRUNC, O_APPEND] = [29, 128, 512, 1024];
/** How a job has changed a file. Each includes those before it. See commits.py. */
const [APPEND, UPDATE, REPLACE] = [0, 1, 2];

/** Reading a Blob is a round trip to another process, so small reads share one. */
let windows = [];

function readPack(pack, start, end) {
  if (pack instanceof Uint8Array) return pack.subarray(start, end);
  const read = (stop) => new Uint8Array(new FileReaderSync().readAsArrayBuffer(pack.slice(start, stop)));
  if (end - start >= WINDOW_BYTES) return read(end);
  let found = windows.find((each) => each.pack === pack && each.start <= start && end <= each.start + each.bytes.length);
  found ??= { pack, start, bytes: read(start + WINDOW_BYTES) };
  windows = [found, ...windows.filter((each) => each !== found)].slice(0, MAX_WINDOWS);
  return found.bytes.subarray(start - found.start, end - found.start);
}

/** Extends Emscripten's MEMFS with lazy contents, and with a record of what has changed. */
function extendFileSystem(FS) {
  const { dir, file } = FS.filesystems.MEMFS.ops_table;
  const original = { ...file.stream, ...dir.node, setattr: file.node.setattr };
  const changes = new Map();
  const removedPaths = new Set();
  let isShared = (path) => !path;

  function copyContents(node, position, target) {
    if (!node.extents) return target.set(node.contents.subarray(position, position + target.length));
    let start = position;
    for (const [pack, offset, size] of node.extents) {
      const [from, to] = [Math.max(start, 0), Math.min(start + target.length, size)];
      try {
        if (from < to) target.set(readPack(pack, offset + from, offset + to), from - start);
      } catch {
        throw new FS.ErrnoError(EIO); // Any other exception would be fatal to Python.
      }
      start -= size;
    }
  }

  function setContents(node, value) {
    node.extents = null;
    return Object.defineProperty(node, "contents", { value, writable: true, configurable: true }).contents;
  }

  function loadContents(node) {
    const bytes = new Uint8Array(node.usedBytes);
    copyContents(node, 0, bytes);
    return setContents(node, bytes);
  }

  const lazyContents = {
    configurable: true,
    get() {
      return loadContents(this);
    },
  };

  /** A file's content has changed from the offset `start` on. */
  function track(node, kind = APPEND, start = Infinity) {
    if (!changes.has(node)) changes.set(node, { source: FS.getPath(node), start: node.usedBytes ?? 0, kind });
    const change = changes.get(node);
    return Object.assign(change, { kind: Math.max(change.kind, kind), start: Math.min(change.start, start) });
  }

  function trackCreation(node) {
    track(node, removedPaths.has(FS.getPath(node)) ? REPLACE : APPEND).isNew = true;
    return node;
  }

  const trackRemoval = (node) => changes.get(node)?.isNew || removedPaths.add(FS.getPath(node));
  const getChild = (node, name) =>
    node && FS.isDir(node.mode) && Object.hasOwn(node.contents, name) ? node.contents[name] : null;
  const listTree = (node) => [node, ...(FS.isDir(node.mode) ? Object.values(node.contents).flatMap(listTree) : [])];
  const isLinked = (node) => node === node.parent || (node.parent.contents[node.name] === node && isLinked(node.parent));

  Object.assign(file.stream, {
    read(stream, buffer, offset, length, position) {
      const size = Math.max(Math.min(stream.node.usedBytes - position, length), 0);
      if (stream.node.extents?.length > MAX_EXTENTS) loadContents(stream.node);
      copyContents(stream.node, position, buffer.subarray(offset, offset + size));
      return size;
    },
    write(stream, buffer, offset, length, position, canOwn) {
      const { node } = stream;
      track(node, stream.flags & O_APPEND && position === node.usedBytes ? APPEND : UPDATE, position);
      if (!node.extents || position !== node.usedBytes) {
        if (node.extents) loadContents(node);
        return original.write(stream, buffer, offset, length, position, canOwn);
      }
      node.extents.push([new Uint8Array(buffer.subarray(offset, offset + length)), 0, length]);
      node.usedBytes += length;
      node.mtime = node.ctime = Date.now();
      return length;
    },
    msync(stream, buffer, offset, length) {
      // Closing a writable mapping writes all of it back, even if it was only read.
      const { contents } = stream.node;
      const isChanged = buffer.subarray(0, length).some((byte, index) => (byte & 255) !== contents[offset + index]);
      if (isChanged) file.stream.write(stream, buffer, 0, length, offset, false);
      return 0;
    },
  });
  file.node.setattr = dir.node.setattr = (node, attributes) => {
    track(node, attributes.size === undefined ? APPEND : UPDATE, attributes.size);
    if (attributes.size === 0) setContents(node, new Uint8Array(0));
    else if (attributes.size && node.extents) loadContents(node);
    original.setattr(node, attributes);
  };
  for (const name of ["mknod", "symlink"]) dir.node[name] = (...args) => trackCreation(original[name](...args));
  for (const name of ["unlink", "rmdir"]) {
    dir.node[name] = (parent, child) => {
      const node = parent.contents[child];
      original[name](parent, child);
      trackRemoval(node);
    };
  }
  dir.node.rename = (node, parent, name) => {
    const replaced = getChild(parent, name);
    const sources = listTree(node).filter((each) => !track(each).isNew);
    const sourcePaths = sources.map((each) => FS.getPath(each));
    original.rename(node, parent, name);
    for (const path of sourcePaths) removedPaths.add(path);
    if (replaced) trackRemoval(replaced);
  };
  const open = FS.open;
  FS.open = (path, flags, mode) => {
    const stream = open(path, flags, mode);
    const kind = flags & O_TRUNC || flags === "w" ? REPLACE : flags & O_EXCL ? UPDATE : APPEND;
    if (kind && changes.has(stream.node)) track(stream.node, kind);
    return stream;
  };

  function applyEntry(packs, [path, mode, content, mtime, inode]) {
    const index = path.lastIndexOf("/");
    const [parent, name] = [getDirectory(path.slice(0, index), Boolean(mode)), path.slice(index + 1)];
    let node = getChild(parent, name);
    if (!name || !parent || changes.has(node)) return; // The caller sends a changed one again after the next commit.
    const isReplaced = FS.isFile(mode) && inode !== (node?.inode ?? inode); // Whoever has it open keeps the old one.
    if (node && (FS.isLink(mode) || mode >> 12 !== node.mode >> 12 || isReplaced)) {
      original.unlink(node.parent, node.name);
      listTree(node).forEach((each) => FS.hashRemoveNode(each));
      node = null;
    }
    if (!mode) return;
    node ??= original.mknod(parent, name, mode, 0);
    Object.assign(node, { mode, mtime, ctime: mtime, inode });
    if (FS.isLink(mode)) node.link = content;
    if (!FS.isFile(mode)) return;
    for (const stream of FS.streams) if (inode && stream?.node.inode === inode) stream.node = node; // It has moved.
    node.extents = content.map(([pack, offset, size]) => [packs[pack], offset, size]);
    node.usedBytes = content.reduce((total, [, , size]) => total + size, 0);
    Object.defineProperty(node, "contents", lazyContents);
  }

  function getDirectory(path, shouldCreate) {
    let node = FS.root;
    for (const name of path.split("/").slice(1)) {
      node = getChild(node, name) ?? (shouldCreate ? original.mknod(node, name, 0o40777, 0) : null);
    }
    return node;
  }

  function describeChange([node, { source, start, kind, isNew }]) {
    const path = FS.getPath(node);
    if (!isLinked(node) || !isShared(path)) return [];
    if (source !== path && (isNew || !isShared(source))) kind = REPLACE;
    if (source === path && !isNew) removedPaths.delete(path); // It may have moved away and back.
    if (kind === REPLACE) start = 0;
    const bytes = new Uint8Array(FS.isFile(node.mode) ? node.usedBytes - start : 0);
    if (bytes.length) copyContents(node, start, bytes);
    return [[path, node.mode, node.mtime, source, kind, start, node.link ?? bytes]];
  }

  return {
    applyUpdate({ entries, packs, mounts = [], sharedPattern }) {
      const ignoredPermissions = FS.ignorePermissions;
      FS.ignorePermissions = true;
      for (const entry of JSON.parse(entries)) applyEntry(packs, entry);
      for (const [path, root] of mounts) {
        if (!getDirectory(path, true)?.mounted) FS.mount(FS.filesystems.NODEFS, { root }, path);
      }
      FS.ignorePermissions = ignoredPermissions;
      if (sharedPattern) isShared = RegExp.prototype.test.bind(new RegExp(sharedPattern));
    },
    /** Sends the changes under the shared directories, and forgets the others. */
    commit() {
      if (!changes.size && !removedPaths.size) return;
      const [changed, removed] = [[...changes].flatMap(describeChange), [...removedPaths].filter(isShared)];
      changes.clear();
      removedPaths.clear();
      const buffers = changed.flatMap((change) => change.at(-1).buffer ?? []);
      if (changed.length || removed.length) port.postMessage({ type: "commit", changed, removed }, buffers);
    },
  };
}

// Booting and snapshots

/** Loads `libraries` before Python starts, so that they have the same addresses whenever that is repeated. */
function preloadLibraries(module, libraries, sharedModules) {
  const compiled = sharedModules ?? new Map();
  const [{ FS }, knownCount] = [module, compiled.size];
  const { readFile } = FS;
  // The loader also takes a compiled module, and all workers can share one.
  FS.readFile = (path) => compiled.get(path) ?? compiled.set(path, new WebAssembly.Module(readFile(path))).get(path);
  for (const path of libraries) {
    module.loadDynamicLibrary(path, { global: false, nodelete: true }, {});
    const { exports } = module.LDSO.loadedLibsByName[path];
    for (const name in exports) if (/^Py(Init|ModExport)/.test(name)) module.addFunction(exports[name]);
  }
  FS.readFile = readFile;
  if (sharedModules && compiled.size > knownCount) port.postMessage({ type: "libraries", compiled });
  return `${module._PyMem_RawMalloc(1)} ${module.wasmTable.length}`;
}

/** The first URL is a copy that works offline, but that the page's policy may forbid. */
const importScript = (urls) =>
  import(urls[0]).catch((error) => (urls.length > 1 ? importScript(urls.slice(1)) : Promise.reject(error)));

/** Pyodide has no option for a compiled module, or for a standard library that is already here. */
async function withoutDownloads(compiled, run) {
  const [{ fetch }, { instantiateStreaming }] = [globalThis, WebAssembly];
  globalThis.fetch = async () => new Response("");
  WebAssembly.instantiateStreaming = (_, imports) =>
    WebAssembly.instantiate(compiled, imports).then(
      (instance) => ({ instance, module: compiled }),
      (error) => new Promise(() => reportCrash(error)), // Pyodide would only log it.
    );
  try {
    return await run();
  } finally {
    globalThis.fetch = fetch;
    WebAssembly.instantiateStreaming = instantiateStreaming;
  }
}

async function boot({ runtime, options, layers, bytecode }, libraries = [], snapshot) {
  const scope = /** @type {any} */ (globalThis);
  const layout = snapshot && JSON.parse(snapshot.layout);
  const memory = snapshot && readMemory(snapshot); // It goes on while WebAssembly is instantiated.
  memory?.catch(() => {});
  const [{ loadPyodide }, glue] = await Promise.all([runtime.loader, runtime.glue].map(importScript));
  const createModule = (runtime.createModule ??= glue.default ?? scope._createPyodideModule);
  const result = /** @type {any} */ ({});
  scope._createPyodideModule = async (settings) => {
    let failure;
    settings.onRuntimeInitialized = () => {
      try {
        result.files = extendFileSystem(settings.FS);
        for (const layer of layers) result.files.applyUpdate(layer);
        result.firstInode = settings.FS.nextInode;
        if (bytecode) result.files.applyUpdate(bytecode);
        result.addresses = preloadLibraries(settings, libraries, snapshot?.compiled);
      } catch (error) {
        failure = error; // Emscripten would not pass it on.
      }
    };
    delete settings.INITIAL_MEMORY; // Pyodide has taken it from the size of the header.
    const module = await createModule(settings);
    if (failure) throw failure;
    if (snapshot) restoreMemory(module, await memory, layout, result.addresses);
    return module;
  };
  const _loadSnapshot = layout && Uint8Array.from(layout.header);
  const settings = { ...options, createPyodideModule: scope._createPyodideModule, _loadSnapshot };
  const timer = setTimeout(reportCrash, BOOT_TIMEOUT_SECONDS * 1000, `no boot in ${BOOT_TIMEOUT_SECONDS} s`);
  try {
    result.pyodide = await withoutDownloads(runtime.compiled, () => loadPyodide(settings));
  } finally {
    clearTimeout(timer);
  }
  return result;
}

/** `digest` is given for a snapshot from Cache Storage. */
async function readMemory({ memory, digest }) {
  const buffer = await memory.arrayBuffer();
  const actual = digest && new Uint8Array(await crypto.subtle.digest("SHA-256", buffer));
  if (digest && String(actual) !== digest) throw new Error("its SHA-256 is wrong");
  return buffer;
}

function restoreMemory(module, buffer, { addresses, byteCount, handles, gapStart, gapEnd }, actualAddresses) {
  if (addresses !== actualAddresses) throw new Error(`libraries end at ${actualAddresses}, not at ${addresses}`);
  if (byteCount > module.HEAPU8.length) module.growMemory(byteCount);
  module.HEAPU8.set(new Uint8Array(buffer, 0, gapStart));
  module.HEAPU8.set(new Uint8Array(buffer, gapStart), gapEnd);
  buffer.transfer?.(0); // Otherwise it stays until a garbage collection, which an idle worker never has.
  for (const [handle, name] of handles) module.LDSO.loadedLibsByHandle[handle] = module.LDSO.loadedLibsByName[name];
}

/** Leaves out the unused stack and heap, so that a restored worker never touches those pages. */
function saveMemory(pyodide, addresses) {
  const { _module: module, _api: api } = pyodide;
  // As an option for booting, this would wrap `js` in a proxy, and leave the worker unfit for jobs.
  api.config._makeSnapshot = true;
  const [bytes, heap] = [pyodide.makeMemorySnapshot(), module.HEAPU8];
  const header = [...bytes.subarray(0, bytes.length - heap.length)];
  bytes.buffer.transfer?.(0);
  const [gapStart, gapEnd] = [module._emscripten_stack_get_end() + 16, module._emscripten_stack_get_current()];
  const handles = Object.entries(module.LDSO.loadedLibsByHandle).map(([handle, { name }]) => [handle, name]);
  return {
    layout: JSON.stringify({ header, addresses, byteCount: heap.length, handles, gapStart, gapEnd }),
    memory: new Blob([heap.subarray(0, gapStart), heap.subarray(gapEnd, module._sbrk(0))]),
  };
}

/** Imports `packages`, and sends a snapshot. None of the caller's own files or settings are here yet. */
function takeSnapshot({ pyodide, addresses }, packages) {
  const { _module: module, _api: api, FS } = pyodide;
  const loadedPackages = { ...pyodide.loadedPackages };
  for (const name in loadedPackages) delete pyodide.loadedPackages[name]; // Pyodide requires it to be empty.
  const preloader = pyodide.pyimport(`${PACKAGE}.preloader`).preloader;
  // What a snapshot does not hold: references to JavaScript, open files, and functions in the table.
  const describeOutsideState = () =>
    `${api.serializeHiwireState().hiwireKeys.length} references, ` +
    `${FS.streams.filter(Boolean).length} open files and ` +
    `${module.wasmTable.length - module.freeTableIndexes.length} functions`;
  const report = { type: "snapshot", probedPaths: new Set(), current: "", problem: "" };
  const { lookupPath } = FS;
  FS.lookupPath = (path, options) => report.probedPaths.add(path) && lookupPath(path, options);
  let initialState;
  for (const [name, modules] of [["", ""], ...packages]) {
    const failure = preloader.import_modules(modules);
    try {
      if (report.problem) continue; // The others still leave their bytecode.
      report.current = name;
      if (failure) throw new Error(failure);
      const state = describeOutsideState();
      if (state !== (initialState ??= state)) throw new Error(`it leaves ${state}, from ${initialState}`);
    } catch (error) {
      report.problem = `${name} ${error}`;
    }
  }
  FS.lookupPath = lookupPath;
  Object.assign(report, { requirements: preloader.finish() });
  try {
    if (!report.problem) Object.assign(report, saveMemory(pyodide, addresses));
  } catch (error) {
    Object.assign(report, { current: "", problem: String(error) });
  }
  Object.assign(pyodide.loadedPackages, loadedPackages);
  return report;
}

async function restoreOrBoot(setup) {
  try {
    if (setup.snapshot) return await boot(setup, setup.snapshot.libraries, setup.snapshot);
  } catch (error) {
    port.postMessage({ type: "restore-failure", problem: String(error) });
  }
  return boot(setup, setup.recipe?.libraries);
}

async function start(setup) {
  const booted = await restoreOrBoot(setup);
  const { pyodide, files } = booted;
  pyodide._api.on_fatal = reportCrash;
  pyodide.runPython(`__import__("sys").path += ${setup.path}`);
  const python = pyodide.pyimport(`${PACKAGE}.worker`);
  python.create_driver(setup.canRevoke);
  if (setup.recipe) {
    const report = takeSnapshot(booted, setup.recipe.packages);
    if (!setup.recipe.packages.length) port.postMessage(report);
    else return port.postMessage({ ...report, files: python.pack_new_files(booted.firstInode) });
  }
  // WebKit ends a worker only as it runs JavaScript. Polling for interrupts makes any Python loop run some.
  if (IN_WEBKIT) pyodide.setInterruptBuffer(new Int32Array(1));
  if (setup.packages.length) {
    const firstInode = pyodide.FS.nextInode;
    const errors = []; // A failed download is logged, not thrown.
    const errorCallback = (problem) => errors.push(problem.message ?? problem);
    await pyodide.loadPackage(setup.packages, { messageCallback() {}, errorCallback }).catch(errorCallback);
    if (errors.length) return reportDeath(`could not load ${setup.packages.join(", ")} (${errors.join(" ")})`);
    port.postMessage({ type: "packages", files: python.pack_new_files(firstInode) });
  }
  files.commit();
  const post = port.postMessage.bind(port);
  const commitAndPost = (message, transfer) => (files.commit(), post(message, transfer));
  const [handleMessage, handleUpdate] = python.start_driver(post, commitAndPost, setup.claimArray);
  deliver = (data) => {
    if (data.packs === undefined) return handleMessage(data);
    files.applyUpdate(data);
    handleUpdate(data.sharedPattern);
  };
  await drainBacklog();
}

// Messages

/** Messages wait here until Python is up. */
let backlog = /** @type {any[] | null} */ ([]);
let deliver = (data) => void data;

/** Node.js cannot read a Blob synchronously. */
const loadPack = async (pack) => (thread && pack instanceof Blob ? new Uint8Array(await pack.arrayBuffer()) : pack);

async function drainBacklog() {
  for (const data of backlog ?? []) {
    if (data.packs) data.packs = await Promise.all(data.packs.map(loadPack));
    deliver(data);
  }
  backlog = null;
}

port.onmessage = ({ data }) => {
  if (data.runtime) start(data).catch(reportCrash);
  else if (backlog) backlog.push(data);
  else if (!data.packs) deliver(data);
  else {
    backlog = [data];
    drainBacklog().catch(reportCrash);
  }
};

/** After a fatal error the worker lives on, with no event to say so. */
function reportCrash(error) {
  const hasExited = error?.status !== undefined;
  reportDeath(hasExited ? `exited with code ${error.status}` : `crashed (${error?.message ?? error})`);
}

function reportDeath(cause) {
  port.postMessage({ type: "death", cause });
  port.onmessage = () => {};
}
