// Between JavaScript's values and PostgreSQL's. Most types travel as text.

import { toBytes, toJson, typeName } from "./codec.js";
import { Retry, textOf } from "./failure.js";
import { ExactNumber, parse } from "./json.js";

/** @import { Value } from "caddis:handler/sql@0.1.1" */

const decoder = new TextDecoder();
const ARRAY_TOKEN = /"([^"\\]*(?:\\.[^"\\]*)*)"|[{}]|[^{},"]+/gs;
/** Bounds come first if an index does not start at 1, as in `[0:1]={7,8}`. */
const ARRAY = /^(?:\[[-\d:[\]]+\]=)?(\{.*\})$/s;
const TIME = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d:\d\d)(?:\.(\d+))?(?:Z|([-+])([\d:]+))?)?$/;

/**
 * A parameter that is sent as JSON. A plain object needs none, but an array would be an SQL array.
 * @param {unknown} value
 */
export function json(value) {
  return decoder.decode(toJson(value));
}

/**
 * @param {unknown} given
 * @returns {Value}
 */
export function toValue(given) {
  if (given === null || given === undefined) return { tag: "null" };
  if (typeof given === "boolean") return { tag: "boolean", val: given };
  if (typeof given === "string") return { tag: "text", val: given };
  if (typeof given === "number" || typeof given === "bigint" || given instanceof ExactNumber) {
    // A large double stands for the digits that it prints, as it does in JSON.
    const digits = String(given);
    if (/^-?\d+$/.test(digits) && !Object.is(given, -0)) {
      const val = BigInt(digits);
      if (BigInt.asIntN(64, val) === val) return { tag: "integer", val };
    }
    // Only text keeps the digits that a double would change.
    return typeof given === "number" ? { tag: "real", val: given } : { tag: "text", val: digits };
  }
  if (Array.isArray(given)) return toValue(`{${Array.from(given, writeItem).join(",")}}`);
  if (given instanceof Date) return toValue(given.toISOString());
  if (given instanceof Uint8Array || typeName(given) === "Uint8Array") {
    return { tag: "bytes", val: toBytes(/** @type {Uint8Array} */ (given)) };
  }
  if (typeName(given) === "Object") return toValue(json(given));
  throw new TypeError(`a ${typeName(given)} cannot be a parameter: pass text, or \`sql.json\``);
}

/**
 * @param {unknown} item
 * @returns {string}
 */
function writeItem(item) {
  const value = toValue(item);
  if (value.tag === "null") return "NULL";
  if (value.tag === "bytes") {
    return `\\\\x${Array.from(value.val, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
  }
  if (value.tag === "text" && !Array.isArray(item)) {
    return `"${value.val.replace(/["\\]/g, "\\$&")}"`;
  }
  return Object.is(value.val, -0) ? "-0" : String(value.val);
}

/**
 * An integer is what `message.json()` makes of the same digits, so that `===` matches ids.
 * @param {Value} value
 */
export function fromValue(value) {
  if (value.tag === "null") return null;
  if (value.tag === "bytes") return toBytes(value.val);
  if (value.tag !== "integer") return value.val;
  const whole = BigInt.asIntN(64, value.val);
  return Number.isSafeInteger(Number(whole)) ? Number(whole) : parse(String(whole));
}

/**
 * Makes a function that keeps null, and fails as a retry, since the message is not at fault.
 * @template T
 * @param {string} wanted
 * @param {(text: string, value: unknown) => T} read
 * @returns {(value: unknown) => T | null}
 */
function reader(wanted, read) {
  return (value) => {
    if (value === null) return null;
    try {
      if (value === undefined) throw new TypeError("the row has no such column");
      return read(String(value), value);
    } catch (cause) {
      const reason = `cannot read a column as ${wanted}: ${textOf(cause)}`;
      throw new Retry(reason, { code: "sql-invalid-row" });
    }
  };
}

/** @returns {never} */
function unfit() {
  throw new TypeError("it has another type");
}

export const asBigInt = reader("a BigInt", (text) => BigInt(text || unfit()));

export const asJson = reader("JSON", parse);

/** It is an `ExactNumber` if a double would change it. */
export const asNumber = reader("a number", (text) => {
  if (/^(?:NaN|-?Infinity)$/.test(text)) return Number(text);
  return /** @type {number} */ (/^-?\d/.test(text) ? parse(text) : unfit());
});

export const asBoolean = reader("a boolean", (text) =>
  /^(?:t|true|f|false)$/.test(text) ? text[0] === "t" : unfit(),
);

export const asBytes = reader("bytes", (text, value) => {
  if (value instanceof Uint8Array) return value;
  const pairs = text.startsWith("\\x") ? (text.slice(2).match(/../g) ?? []) : unfit();
  return Uint8Array.from(pairs, (pair) => parseInt(pair, 16));
});

/** To the millisecond. With no offset, the time is in UTC. */
export const asDate = reader("a Date", (text) => {
  const [, day, clock = "00:00:00", fraction = "", sign, offset = ""] = TIME.exec(text) ?? unfit();
  const [hours = 0, minutes = 0, seconds = 0] = offset.split(":").map(Number);
  const aheadMs = (sign === "-" ? -1000 : 1000) * (hours * 3600 + minutes * 60 + seconds);
  return new Date(Date.parse(`${day}T${clock}.${fraction.padEnd(3, "0").slice(0, 3)}Z`) - aheadMs);
});

const readArray = reader("an array", (text) => {
  /** @type {any[][]} */
  const open = [[]];
  for (const [token, quoted] of (ARRAY.exec(text) ?? unfit())[1].matchAll(ARRAY_TOKEN)) {
    if (token === "{") {
      open.push([]);
      continue;
    }
    const plain = token === "NULL" ? null : token;
    const item = token === "}" ? open.pop() : (quoted?.replace(/\\(.)/gs, "$1") ?? plain);
    open[open.length - 1].push(item);
  }
  return /** @type {any[]} */ (open[0][0] ?? unfit());
});

/**
 * @param {unknown} value
 * @param {(text: string) => unknown} [readItem] For each item that is not null, at any depth.
 * @returns {any[] | null}
 */
export function asArray(value, readItem = String) {
  /** @type {(item: any) => any} */
  const read = (item) => {
    if (item === null) return null;
    return Array.isArray(item) ? item.map(read) : readItem(item);
  };
  return read(readArray(value));
}
