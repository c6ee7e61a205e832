// The ways in which a handler fails.

/**
 * @typedef {object} FailureOptions
 * @property {string} [code] A short, stable label to group dead letters by.
 * @property {number} [retryAfterMs] Replaces the next delay, up to the pipeline's `max_delay`.
 * @property {unknown} [cause]
 */

/** Throw one of the three subclasses. */
export class Failure extends Error {
  /**
   * @param {string} reason
   * @param {FailureOptions} [options]
   */
  constructor(reason, options = {}) {
    super(reason, options);
    this.name = new.target.name;
    this.code = String(options.code ?? "");
    this.retryAfterMs = options.retryAfterMs;
  }
}

/** This message may succeed later: spend an attempt and back off. */
export class Retry extends Failure {}

/** Something the handler needs is down: pause, and spend no attempt. */
export class Unavailable extends Failure {}

/** This message can never succeed: dead-letter it now. */
export class Reject extends Failure {}

/**
 * @param {unknown} value
 * @returns {value is Error}
 */
export function isError(value) {
  // The bindings' errors come from another realm, where `instanceof` fails.
  return value instanceof Error || Object.prototype.toString.call(value) === "[object Error]";
}

/**
 * The text of whatever was thrown, which need not be an `Error`.
 * @param {unknown} error
 */
export function textOf(error) {
  try {
    if (isError(error)) return String(error.message);
    return typeof error === "object" ? JSON.stringify(error) : String(error);
  } catch {
    return "(no text)";
  }
}

/**
 * The error and its causes, up to the first `Failure`, which keeps its meaning.
 * @param {unknown} error
 */
export function causes(error) {
  const chain = [error];
  while (isError(error) && !(error instanceof Failure)) {
    error = error.cause;
    if (error === undefined || chain.includes(error)) break;
    chain.push(error);
  }
  return chain;
}
