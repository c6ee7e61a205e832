// Between bytes, text and JSON.

import { Retry, textOf } from "./failure.js";
import { parse, stringify } from "./json.js";

/** @typedef {Uint8Array | string} Data */

// The encoder replaces lone surrogates, and the decoder skips a byte-order mark.
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { fatal: true });

/** @param {unknown} value */
export function typeName(value) {
  return value === null || value === undefined
    ? String(value)
    : (Object.getPrototypeOf(value)?.constructor?.name ?? "Object");
}

/**
 * Checks text on its way to the host, which would trap on another type in an output.
 * @param {unknown} value
 */
export function expectString(value) {
  if (typeof value === "string") return value;
  throw new TypeError(`expected a string, not ${typeName(value)}`);
}

/**
 * @param {Data} data
 * @returns {Uint8Array}
 */
export function toBytes(data) {
  if (typeof data === "string") return encoder.encode(data);
  if (data instanceof Uint8Array) return data;
  // The bindings' arrays come from another realm, where `instanceof` fails.
  if (typeName(data) === "Uint8Array") return new Uint8Array(data);
  throw new TypeError(`expected a Uint8Array or a string, not ${typeName(data)}`);
}

/** @param {unknown} value */
export function toJson(value) {
  try {
    // A promise would be written as `{}`, hiding a forgotten `await`.
    const json = value instanceof Promise ? undefined : stringify(value);
    if (json === undefined) throw new TypeError(`${typeName(value)} has no JSON form`);
    return encoder.encode(json);
  } catch (cause) {
    throw new Retry(`cannot write JSON: ${textOf(cause)}`, { code: "json-encode", cause });
  }
}

/**
 * @param {Uint8Array} bytes
 * @param {(detail: string) => Error} fail
 */
export function fromText(bytes, fail) {
  try {
    return decoder.decode(bytes);
  } catch {
    throw fail("invalid UTF-8");
  }
}

/**
 * @param {Uint8Array} bytes
 * @param {(detail: string) => Error} fail
 * @returns {any}
 */
export function fromJson(bytes, fail) {
  const text = fromText(bytes, fail);
  try {
    return parse(text);
  } catch (error) {
    throw fail(textOf(error));
  }
}
