// The pipeline's `config` table.

import { Retry, textOf } from "./failure.js";
import { host } from "./host.js";

/**
 * The value, if it is set.
 * @param {string} key
 */
export function get(key) {
  return host().config.get(key);
}

/**
 * The value. An unset key means retry, with the code `config-missing`.
 * @param {string} key
 */
function required(key) {
  const value = get(key);
  if (value !== undefined) return value;
  throw new Retry(`\`${key}\` is not set in the pipeline's config`, { code: "config-missing" });
}
export { required as require };

/**
 * The value through `convert`, such as `Number`. If that throws or gives NaN it means retry, with
 * the code `config-invalid`.
 * @template T
 * @param {string} key
 * @param {(text: string) => T} convert
 * @param {T} fallback For an unset key.
 */
export function parse(key, convert, fallback) {
  const text = get(key);
  if (text === undefined) return fallback;
  try {
    const value = convert(text);
    // `Number` reads blank text as 0.
    if (Number.isNaN(value) || (value === 0 && text.trim() === "")) throw new Error("not a number");
    return value;
  } catch (cause) {
    const reason = `\`${key}\` in the pipeline's config: ${textOf(cause)}`;
    throw new Retry(reason, { code: "config-invalid", cause });
  }
}
