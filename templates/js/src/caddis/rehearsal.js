// A handler for the build, which uses what most handlers use. The engine loads each on first use.

import { Output } from "./message.js";

/** @param {import("./message.js").Message} message */
export function rehearsal(message) {
  const value = message.json();
  const [first, ...rest] = Object.entries({ ...value });
  const keys = [...new Map([first]).keys(), ...new Set(Object.keys(value))];
  const words = message.text().split(",").concat(keys, String(Object.values(rest)));
  let count = words.reduce((sum, word) => sum + Math.max(Math.round(Number(word)), 0), 0);
  for (const word of words.filter((it) => it.startsWith("a") || it.endsWith("a")).sort()) {
    count += word.trim().toLowerCase().toUpperCase().replace("A", "b").slice(1).length;
  }
  words.forEach((word) => words.some((it) => it.includes(word)) && words.find(Boolean));
  const headers = { Kind: message.header("kind") ?? words.map(String).join() };
  return [
    Output.json("a", { value, count, all: words.every(Boolean) }),
    new Output("a", "a", { headers, dedupeId: "a" }),
  ];
}
