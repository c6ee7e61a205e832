// Turns whatever a handler threw into the failure that the host receives.

import { typeName } from "./codec.js";
import { Failure, Reject, Unavailable, causes, isError, textOf } from "./failure.js";
import { framesOf, placeOf } from "./stack.js";

/**
 * @param {unknown} error
 * @param {string} [id] The message's, in a batch, whose messages share their log lines.
 */
export function verdict(error, id) {
  const chain = causes(error);
  const failure = chain[chain.length - 1];
  if (!(failure instanceof Failure)) {
    console.error((id ? `Message ${id} failed: ` : "") + chain.map(withStack).join("\nCaused by "));
    return { tag: "retry", val: { code: "exception", reason: headline(error) + placeOf(chain) } };
  }
  const reason = chain.map(textOf).join(": ") + placeOf(chain.reverse());
  const val = { code: String(failure.code), reason, retryAfterMs: millis(failure.retryAfterMs) };
  if (failure instanceof Reject) return { tag: "reject", val };
  return { tag: failure instanceof Unavailable ? "unavailable" : "retry", val };
}

/** @param {unknown} error */
function headline(error) {
  // A subclass inherits the name "Error" unless it sets its own.
  const name = isError(error) && error.name !== "Error" ? error.name : typeName(error);
  return [name, textOf(error)].filter(Boolean).join(": ");
}

/** @param {unknown} error */
function withStack(error) {
  const shown = framesOf(error).map(({ name, place }) => `${name || "<anonymous>"} (${place})`);
  return [headline(error), ...shown].join("\n    at ");
}

/** @param {number | undefined} wait */
function millis(wait) {
  const number = Number(wait ?? NaN);
  if (Number.isNaN(number)) return undefined;
  return BigInt(Math.round(Math.min(Math.max(number, 0), Number.MAX_SAFE_INTEGER)));
}
