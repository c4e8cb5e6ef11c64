// The least that a queue in IndexedDB can do: one strict transaction for each job, with no lease and no Python.

/** @type {IDBDatabase} */
const database = await new Promise((resolve, reject) => {
  const request = indexedDB.open("bare");
  request.onupgradeneeded = () => request.result.createObjectStore("jobs", { autoIncrement: true });
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

/** @param {(jobs: IDBObjectStore) => IDBRequest} act */
function commit(act) {
  const transaction = database.transaction("jobs", "readwrite", { durability: "strict" });
  const request = act(transaction.objectStore("jobs"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/**
 * Returns the seconds that `count` transactions take.
 * @param {number} count
 * @param {Parameters<typeof commit>[0]} act
 * @param {number} left How many jobs there must then be.
 */
async function time(count, act, left) {
  const started = performance.now();
  for (let done = 0; done < count; done++) await commit(act);
  const seconds = (performance.now() - started) / 1000;
  if ((await commit((jobs) => jobs.count())) !== left) throw new Error("A timed result was wrong.");
  await commit((jobs) => jobs.clear());
  return seconds;
}

/** @param {IDBObjectStore} jobs */
const add = (jobs) => jobs.add({ type: "job", data: 1 });

/** @param {number} count */
export const timeAdds = (count) => time(count, add, count);

/** @param {number} count */
export async function timeDrain(count) {
  await commit((jobs) => Array.from({ length: count }, () => add(jobs))[0]);
  let last = 0; // From the start, a cursor would step over all that has been deleted.
  /** @param {IDBObjectStore} jobs */
  function take(jobs) {
    const request = jobs.openCursor(IDBKeyRange.lowerBound(last, true));
    request.onsuccess = () => {
      last = Number(request.result?.key);
      request.result?.delete();
    };
    return request;
  }
  return time(count, take, 0);
}
