// What a handler receives and returns.

import { expectString, fromJson, fromText, toBytes, toJson, typeName } from "./codec.js";
import { Reject, Retry } from "./failure.js";
import { findHeader, toHeaders } from "./headers.js";
import { host, hostError } from "./host.js";
import { dueMs, readReminder } from "./timers.js";

/** @import { Data } from "./codec.js" */
/** @import { HeadersLike } from "./headers.js" */
/** @import { TimerOptions } from "./timers.js" */

/** @typedef {{ streamName: string, sequence: bigint, storedAtNs: bigint }} Position */

/**
 * @typedef {object} MessageOptions
 * @property {string} [id]
 * @property {HeadersLike} [headers]
 * @property {Position} [position]
 * @property {string} [replyTo]
 * @property {number} [attempt]
 * @property {number} [replays]
 */

/**
 * @typedef {object} OutputOptions
 * @property {HeadersLike} [headers]
 * @property {string} [dedupeId] Outputs that share a subject and this id are stored once within
 *   the stream's duplicate window.
 */

let lastTestId = 0;

/** @param {string} detail */
function invalidJson(detail) {
  return new Reject(`the payload is not the expected JSON: ${detail}`, { code: "invalid-json" });
}

/** @param {string} detail */
function invalidText(detail) {
  return new Reject(`the payload is not text: ${detail}`, { code: "invalid-text" });
}

/** @param {string} detail */
function invalidState(detail) {
  return new Retry(`the key's state: not the expected JSON: ${detail}`, { code: "state-invalid" });
}

/**
 * @template T
 * @param {"state" | "timers"} what
 * @param {() => T} call
 */
function ask(what, call) {
  try {
    return call();
  } catch (error) {
    const { tag, val } = hostError(error);
    const about = what === "state" ? "the key's state" : "a timer";
    throw new Retry(`${about}: ${val}`, { code: `${what}-${tag}` });
  }
}

/**
 * An input.
 * @template [T=any] What `json` is taken to return. Nothing checks that.
 */
export class Message {
  /**
   * @param {string} subject
   * @param {Data} [payload]
   * @param {MessageOptions} [options]
   */
  constructor(subject, payload = "", options = {}) {
    /** The same in every retry and replay: use it as an idempotency key. */
    this.id = options.id ?? (++lastTestId).toString(16).padStart(32, "0");
    this.subject = subject;
    this.headers = toHeaders(options.headers);
    this.payload = toBytes(payload);
    this.position = options.position;
    this.replyTo = options.replyTo;
    this.attempt = options.attempt ?? 1;
    this.replays = options.replays ?? 0;
  }

  /**
   * The first header of this name, in any case.
   * @param {string} name
   */
  header(name) {
    return findHeader(this.headers, name);
  }

  /**
   * Parses the payload, or rejects the message with the code `invalid-json`.
   * @returns {T}
   */
  json() {
    return fromJson(this.payload, invalidJson);
  }

  /** The payload as UTF-8, or rejects the message with the code `invalid-text`. */
  text() {
    return fromText(this.payload, invalidText);
  }

  /**
   * The answer to a core NATS request, or `undefined` if this message is not one.
   * @param {Data} payload
   */
  reply(payload) {
    return this.replyTo === undefined ? undefined : new Output(this.replyTo, payload);
  }

  /** When the broker stored it, which no backlog, retry or replay changes. */
  storedAt() {
    return this.position && new Date(Number(this.position.storedAtNs / 1_000_000n));
  }

  /**
   * The value for this message's order key, parsed as JSON, or `undefined` if it has none.
   * @template [State=any]
   * @returns {State | undefined}
   */
  state() {
    const value = this.stateBytes();
    return value && fromJson(value, invalidState);
  }

  /**
   * Replaces the key's value with JSON. That counts only if the message succeeds.
   * @param {unknown} value
   */
  setState(value) {
    this.setStateBytes(toJson(value));
  }

  /** The key's value as it is stored. */
  stateBytes() {
    const value = ask("state", () => host().state.get(this.id));
    return value && toBytes(value);
  }

  /**
   * Replaces the key's value with bytes or text.
   * @param {Data} value
   */
  setStateBytes(value) {
    ask("state", () => host().state.set(this.id, toBytes(value)));
  }

  /** Removes the key's value. Its timers stay. */
  clearState() {
    ask("state", () => host().state.set(this.id, undefined));
  }

  /**
   * Publishes `output` later, if the message succeeds.
   * @param {Output} output
   * @param {TimerOptions} options
   */
  schedule(output, options) {
    if (!(output instanceof Output)) {
      throw new TypeError(`expected an Output, not ${typeName(output)}`);
    }
    const due = dueMs(options);
    const name = options.name === undefined ? undefined : expectString(options.name);
    ask("timers", () => host().timers.set(this.id, lower(output), due, name));
  }

  /**
   * Like `schedule`, but this pipeline is called with `payload`, under this message's key.
   * @param {TimerOptions & { payload?: Data }} options
   */
  remind(options) {
    this.schedule(new Output("", options?.payload), options);
  }

  /**
   * Cancels the key's timer of this name, if there is one.
   * @param {string} name
   */
  cancelTimer(name) {
    ask("timers", () => host().timers.cancel(this.id, expectString(name)));
  }

  /** `undefined` unless this message is a reminder. */
  reminder() {
    // Any publisher can set the headers, but none can leave the subject empty.
    return this.subject === "" ? readReminder(this.headers) : undefined;
  }
}

/**
 * A message to publish before the input is acknowledged.
 * @template [T=any] The value that its JSON stands for.
 */
export class Output {
  /**
   * @param {string} subject
   * @param {Data} [payload]
   * @param {OutputOptions} [options]
   */
  constructor(subject, payload = "", options = undefined) {
    this.subject = subject;
    this.headers = options ? toHeaders(options.headers) : [];
    this.payload = toBytes(payload);
    this.dedupeId = options?.dedupeId;
  }

  /**
   * An output of compact JSON.
   * @template Value
   * @param {string} subject
   * @param {Value} value
   * @param {OutputOptions} [options]
   * @returns {Output<Value>}
   */
  static json(subject, value, options) {
    return new Output(subject, toJson(value), options);
  }

  /**
   * Parses the payload, for a unit test.
   * @returns {T}
   */
  json() {
    return fromJson(this.payload, (detail) => new SyntaxError(detail));
  }
}

/**
 * What a handler returned for one message.
 * @param {unknown} returned
 * @returns {Output[]}
 */
export function toOutputs(returned) {
  if (returned === undefined || returned === null) return [];
  const outputs = Array.isArray(returned) ? returned : [returned];
  for (let index = 0; index < outputs.length; index++) {
    if (outputs[index] instanceof Output) continue;
    throw new TypeError(
      `a handler returns nothing, an Output or an array of them, not ${typeName(outputs[index])}`,
    );
  }
  return outputs;
}

/**
 * An output as the host takes it.
 * @param {Output} output
 */
export function lower(output) {
  const { subject, headers, payload, dedupeId } = output;
  const isPlain = typeof subject === "string" && dedupeId === undefined && headers?.length === 0;
  if (isPlain && payload instanceof Uint8Array) return output;
  return {
    subject: expectString(subject),
    headers: toHeaders(headers),
    payload: toBytes(payload),
    dedupeId: dedupeId === undefined ? undefined : expectString(dedupeId),
  };
}
