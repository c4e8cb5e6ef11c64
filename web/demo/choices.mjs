// Find the files that the user picks or drops, also inside folders.
import { byId } from "./dom.mjs";

/** @typedef {{path: string, open: () => Promise<Blob>}} Candidate */

/** @param {(found: Promise<Candidate[]>) => void} onChosen */
export function watchChoices(onChosen) {
  for (const id of ["files", "folder"]) {
    const input = /** @type {HTMLInputElement} */ (byId(id));
    byId(`choose-${id}`).onclick = () => input.click();
    input.onchange = () => {
      if (input.files) onChosen(Promise.resolve([...input.files].map(fromFile)));
      input.value = ""; // So that the same choice can be made again.
    };
  }

  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dropping");
  };
  document.ondragleave = (event) => {
    if (!event.relatedTarget) document.body.classList.remove("dropping");
  };
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dropping");
    if (event.dataTransfer) onChosen(fromDrop(event.dataTransfer));
  };
}

/** @param {DataTransfer} transfer */
async function fromDrop(transfer) {
  // The items are gone after the first await, so take hold of them all now.
  const found = [...transfer.items].map((item) => {
    const entry = item.webkitGetAsEntry();
    const file = item.getAsFile();
    return entry ? fromEntry(entry) : file ? [fromFile(file)] : [];
  });
  return (await Promise.all(found)).flat();
}

/**
 * @param {File} file
 * @returns {Candidate}
 */
const fromFile = (file) => ({ path: file.webkitRelativePath || file.name, open: async () => file });

/**
 * @param {FileSystemEntry} entry
 * @returns {Promise<Candidate[]>}
 */
async function fromEntry(entry) {
  if (entry.isFile) {
    const file = /** @type {FileSystemFileEntry} */ (entry);
    return [{ path: entry.fullPath.slice(1), open: () => new Promise((done, fail) => file.file(done, fail)) }];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  const found = [];
  for (;;) {
    /** @type {FileSystemEntry[]} */
    const batch = await new Promise((done, fail) => reader.readEntries(done, fail));
    if (!batch.length) return (await Promise.all(found)).flat();
    found.push(...batch.map(fromEntry));
  }
}
