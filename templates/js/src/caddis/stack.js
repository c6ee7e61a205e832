// Reads an error's stack, whose lines are the bundle's, as lines of the sources.

import { isError } from "./failure.js";

/** A dead letter keeps only the end of the output, which a deep stack would fill. */
const MAX_FRAMES = 30;
const SCRIPT = "@component.js:";

/** @param {unknown} error */
export function framesOf(error) {
  return linesOf(error).slice(0, MAX_FRAMES).map(toFrame).filter((frame) => frame.place);
}

/**
 * The innermost line of the author's, in the first of these errors that has one.
 * @param {unknown[]} errors
 */
export function placeOf(errors) {
  for (const error of errors) {
    for (const line of linesOf(error)) {
      const { name, place } = toFrame(line);
      const isOwn = place !== "" && !place.startsWith("src/caddis/") && !place.includes("node_modules/");
      if (isOwn && !isConstructor(name, error)) return ` (at ${place})`;
    }
  }
  return "";
}

/**
 * A stack begins in the constructors of the error's own classes.
 * @param {string} name
 * @param {unknown} object
 * @returns {boolean}
 */
function isConstructor(name, object) {
  const parent = Object.getPrototypeOf(object);
  return parent !== null && (parent.constructor?.name === name || isConstructor(name, parent));
}

/** @param {unknown} error */
function linesOf(error) {
  return isError(error) ? String(error.stack ?? "").split("\n") : [];
}

/** @param {string} text Such as `handle@component.js:12:7`. */
function toFrame(text) {
  const at = text.indexOf(SCRIPT);
  if (at < 0) return { name: "", place: "" };
  const position = text.slice(at + SCRIPT.length).split(":");
  // bundle.config.js leaves this table. A line has `column place` for each of its parts, last first.
  const parts = String(Reflect.get(globalThis, "caddisSourceLines")?.[Number(position[0]) - 1] ?? "");
  const all = parts.split("\n");
  const part = all.find((it) => parseInt(it) < Number(position[1])) ?? all[all.length - 1];
  return { name: text.slice(0, at), place: part.slice(part.indexOf(" ") + 1) };
}
