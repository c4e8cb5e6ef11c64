import { bootPeer } from "./peer.mjs";

self.onmessage = async ({ data: packages }) => {
  const { increment, mark_buffer } = await bootPeer(packages);
  self.onmessage = ({ data }) => {
    if (typeof data === "number") return self.postMessage(increment(data));
    if (Array.isArray(data)) return data.forEach((number) => self.postMessage(increment(number)));
    const array = mark_buffer(data);
    self.postMessage(array, { transfer: [array.buffer] });
  };
  self.postMessage("ready");
};
