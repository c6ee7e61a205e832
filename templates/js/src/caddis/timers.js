// Due times, and what a reminder's headers say.

import { findHeader } from "./headers.js";
import { host } from "./host.js";

/**
 * @typedef {object} TimerOptions It has either `at` or `afterMs`.
 * @property {Date | number} [at] A number is milliseconds since the Unix epoch.
 * @property {number} [afterMs]
 * @property {string} [name] Replaces the key's timer of this name, and lets a later message
 *   cancel it.
 */

/**
 * @typedef {object} Reminder
 * @property {string} key The order key of the message that set it.
 * @property {string | undefined} name
 * @property {Date} due It may be long ago.
 */

export const KEY = "Caddis-Key";
export const NAME = "Caddis-Timer-Name";
export const DUE_AT = "Caddis-Due-At";

/**
 * @param {import("./headers.js").Header[]} headers
 * @returns {Reminder | undefined}
 */
export function readReminder(headers) {
  const due = findHeader(headers, DUE_AT);
  if (due === undefined) return undefined;
  const name = findHeader(headers, NAME);
  const key = decodeURIComponent(findHeader(headers, KEY) ?? "");
  return { key, name: name && decodeURIComponent(name), due: new Date(due) };
}

/** @param {TimerOptions} options */
export function dueMs({ at, afterMs } = {}) {
  if ((at === undefined) === (afterMs === undefined)) {
    throw new TypeError("a timer needs either `at` or `afterMs`");
  }
  const given = (at ?? afterMs)?.valueOf();
  if (typeof given !== "number" || Number.isNaN(given)) {
    throw new TypeError(`a timer needs a Date or milliseconds, not ${String(at ?? afterMs)}`);
  }
  // Rounded up, so that it is never early.
  const due = Math.ceil(given) + (at === undefined ? host().now() : 0);
  return BigInt(Math.min(Math.max(due, 0), Number.MAX_SAFE_INTEGER));
}
