// Turns whatever a handler threw into the failure that the host receives.

import { typeName } from "./codec.js";
import { Failure, Reject, Unavailable, isError, textOf } from "./failure.js";

/**
 * A `Failure` keeps its meaning when it is the `cause` of another error.
 * @param {unknown} error
 */
export function verdict(error) {
  const chain = causes(error);
  const failure = chain.find((link) => link instanceof Failure);
  if (!failure) {
    console.error(chain.map(withStack).join("\nCaused by "));
    return { tag: "retry", val: { code: "exception", reason: headline(error) } };
  }
  const wrappers = chain.slice(0, chain.indexOf(failure));
  const reason = [...wrappers, failure].map(textOf).join(": ");
  const val = { code: String(failure.code), reason, retryAfterMs: millis(failure.retryAfterMs) };
  if (failure instanceof Reject) return { tag: "reject", val };
  return { tag: failure instanceof Unavailable ? "unavailable" : "retry", val };
}

/** @param {unknown} error */
function causes(error) {
  const chain = [error];
  while (isError(error) && error.cause !== undefined && !chain.includes(error.cause)) {
    error = error.cause;
    chain.push(error);
  }
  return chain;
}

/** @param {unknown} error */
function headline(error) {
  // A subclass inherits the name "Error" unless it sets its own.
  const name = isError(error) && error.name !== "Error" ? error.name : typeName(error);
  return [name, textOf(error)].filter(Boolean).join(": ");
}

/** @param {unknown} error */
function withStack(error) {
  const stack = isError(error) ? String(error.stack ?? "") : "";
  const frames = stack.split("\n").filter((frame) => frame && !frame.includes("/initializer.js:"));
  // bundle.config.js leaves this table.
  const places = String(Reflect.get(globalThis, "caddisSourceLines") ?? "").split("\n");
  // A dead letter keeps only the end of the output, which a deep stack would fill.
  const shown = frames.slice(0, 30).map((frame) => {
    const [, name, line] = /^(.*)@component\.js:(\d+):\d+$/.exec(frame) ?? [];
    const place = places[Number(line) - 1];
    return place ? `${name || "<anonymous>"} (${place})` : frame;
  });
  return [headline(error), ...shown].join("\n    at ");
}

/** @param {number | undefined} wait */
function millis(wait) {
  const number = Number(wait ?? NaN);
  if (Number.isNaN(number)) return undefined;
  return BigInt(Math.round(Math.min(Math.max(number, 0), Number.MAX_SAFE_INTEGER)));
}
