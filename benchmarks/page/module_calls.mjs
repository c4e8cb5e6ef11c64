// The calls of rows/pool_browser.py, made through the JavaScript module.
import { load } from "../../web/anyworker.mjs";

/** @param {number} workers */
export async function openPool(workers) {
  const python = await load({ pyodide: "/pyodide/" });
  const pool = await python.pool("/benchmarks/jobs.py", { workers });
  await pool.start();
  const increment = (number) => pool.submit("increment", number);
  const timed = (calls) => async (count) => {
    const numbers = [...Array(count).keys()];
    const started = performance.now();
    const results = await calls(numbers);
    const seconds = (performance.now() - started) / 1000;
    if (!numbers.every((number) => results[number] === number + 1)) throw new Error("A timed result was wrong.");
    return seconds;
  };
  return {
    oneByOne: timed(async (numbers) => {
      const results = [];
      for (const number of numbers) results.push(await increment(number));
      return results;
    }),
    allAtOnce: timed((numbers) => Promise.all(numbers.map(increment))),
  };
}
