import { load } from "anyworker";
import words from "./words.py?url";

const input = document.querySelector("input");
const output = document.querySelector("output");

const python = await load({ pyodide: "pyodide/" }); // Vite serves public/ as it is.
const pool = await python.pool(words, { workers: 1 });

async function count() {
  try {
    // With a key, each keystroke's job supersedes the last.
    output.value = JSON.stringify(await pool.options({ key: "typing" }).submit("count_words", input.value));
  } catch (error) {
    if (error.name !== "Superseded") output.value = String(error);
  }
}

input.oninput = count;
input.disabled = false;
count();
