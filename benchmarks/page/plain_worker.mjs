import { bootPeer } from "./peer.mjs";

/** @type {Awaited<ReturnType<typeof bootPeer>>} */
let exported;

self.onmessage = async ({ data: { packages, name, argument } }) => {
  try {
    if (packages) exported = await bootPeer(packages);
    self.postMessage(packages ? "ready" : exported[name](argument));
  } catch (error) {
    self.postMessage(new Error(String(error)));
  }
};
