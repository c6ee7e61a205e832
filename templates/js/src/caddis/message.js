// What a handler receives and returns.

import { fromJson, fromText, toBytes, toJson } from "./codec.js";
import { Reject } from "./failure.js";
import { findHeader, toHeaders } from "./headers.js";

/** @import { Data } from "./codec.js" */
/** @import { HeadersLike } from "./headers.js" */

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

/** An input. */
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

  /** Parses the payload, or rejects the message with the code `invalid-json`. */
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
}

/** A message to publish before the input is acknowledged. */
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
   * @param {string} subject
   * @param {unknown} value
   * @param {OutputOptions} [options]
   */
  static json(subject, value, options) {
    return new Output(subject, toJson(value), options);
  }
}
