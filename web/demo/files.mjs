// Read the Python files among those that the user picked or dropped.

/** @typedef {{path: string, bytes: Uint8Array, error: string}} Source */

/**
 * @param {import("./choices.mjs").Candidate[]} candidates
 * @returns {Promise<Source[]>}
 */
export async function readSources(candidates) {
  const sources = [];
  const seen = new Map();
  for (const { path, open } of candidates.filter(({ path }) => path.endsWith(".py"))) {
    // Files dragged from different folders can share a name.
    seen.set(path, (seen.get(path) ?? 0) + 1);
    const label = seen.get(path) > 1 ? `${path} (${seen.get(path)})` : path;
    const source = { path: label, bytes: new Uint8Array(), error: "" };
    try {
      source.bytes = new Uint8Array(await (await open()).arrayBuffer());
    } catch (error) {
      source.error = String(error);
    }
    sources.push(source);
  }
  return sources;
}
