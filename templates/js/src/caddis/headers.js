// Headers are a list, since a name may repeat.

import { expectString } from "./codec.js";

/** @typedef {{ name: string, value: string }} Header */
/** @typedef {Record<string, string> | Iterable<Header | [string, string]>} HeadersLike */

/**
 * @param {HeadersLike} [headers]
 * @returns {Header[]}
 */
export function toHeaders(headers) {
  // Most have none, and the engine is slow at iterators.
  if (headers === undefined || (Array.isArray(headers) && headers.length === 0)) return [];
  const entries = Symbol.iterator in headers ? [...headers] : Object.entries(headers);
  return entries.map((entry) => {
    const [name, value] = Array.isArray(entry) ? entry : [entry.name, entry.value];
    return { name: expectString(name), value: expectString(value) };
  });
}

/**
 * @param {Header[]} headers
 * @param {string} name
 */
export function findHeader(headers, name) {
  const wanted = name.toLowerCase();
  return headers.find((header) => header.name.toLowerCase() === wanted)?.value;
}
