// Observes anyworker's snapshot from outside: the worker that builds it, and the cache that stores it.

const BUILDER_START_TIMEOUT_MS = 2000;
const SNAPSHOT_TIMEOUT_MS = 120_000;

/** @type {{ entriesAtEnd?: Promise<string[]> } | undefined} */
let lastBuild;

globalThis.Worker = class extends Worker {
  constructor(url, options) {
    super(url, options);
    if (options?.name !== "anyworker-snapshot") return;
    const build = (lastBuild = {});
    this.terminate = () => {
      Object.assign(build, { entriesAtEnd: listCacheEntries() });
      super.terminate();
    };
  }
};

async function listCacheEntries() {
  const cache = await caches.open("anyworker");
  const describe = async ({ url }) => JSON.stringify([url, ...((await cache.match(url))?.headers ?? [])]);
  return Promise.all((await cache.keys()).map(describe));
}

/** @type {(condition: () => unknown, timeoutMs: number) => Promise<boolean>} */
async function waitUntil(condition, timeoutMs) {
  const deadline = performance.now() + timeoutMs;
  while (!(await condition())) {
    if (performance.now() > deadline) return false;
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
  return true;
}

async function isSnapshotStored() {
  const previousEntries = lastBuild ? await lastBuild.entriesAtEnd : [];
  return previousEntries && (await listCacheEntries()).some((entry) => !previousEntries.includes(entry));
}

/** No builder starts if the cached snapshot already has the packages that jobs imported. */
export async function waitForSnapshot() {
  await waitUntil(() => lastBuild, BUILDER_START_TIMEOUT_MS);
  if (!(await waitUntil(isSnapshotStored, SNAPSHOT_TIMEOUT_MS))) {
    throw new Error(`No new snapshot was stored in the cache "anyworker" within ${SNAPSHOT_TIMEOUT_MS} ms.`);
  }
}
