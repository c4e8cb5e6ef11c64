import { Comlink, transferred } from "./comlink_transfer.mjs";
import { bootPeer } from "./peer.mjs";

/** @type {Awaited<ReturnType<typeof bootPeer>>} */
let exported;

Comlink.expose({
  /** @param {string[]} packages */
  async boot(packages) {
    exported = await bootPeer(packages);
  },
  /** @type {(name: string, argument: unknown) => unknown} */
  call: (name, argument) => transferred(exported[name](argument)),
});
