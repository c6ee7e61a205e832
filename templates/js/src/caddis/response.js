// An HTTP response, and the failures that its status stands for.

import { fromJson, fromText, toBytes } from "./codec.js";
import { Retry, Unavailable } from "./failure.js";
import { findHeader, toHeaders } from "./headers.js";

export const OUTAGE_STATUSES = [429, 502, 503, 504];

/** No answer came, or its status was 429, 502, 503 or 504. */
export class Outage extends Unavailable {
  /** @type {Response | undefined} */
  response;
}

/** `throwForStatus` met a status outside 2xx. */
export class StatusError extends Retry {
  /** @type {Response | undefined} */
  response;
}

export class Response {
  /**
   * @param {number} status
   * @param {import("./codec.js").Data} [body]
   * @param {{ headers?: import("./headers.js").HeadersLike }} [options]
   */
  constructor(status, body = "", options = {}) {
    this.status = status;
    this.headers = toHeaders(options.headers);
    this.body = toBytes(body);
  }

  /**
   * The first header of this name, in any case.
   * @param {string} name
   */
  header(name) {
    return findHeader(this.headers, name);
  }

  /** Parses the body. A bad one means retry, since the message is not at fault. */
  json() {
    return fromJson(this.body, invalidBody("the expected JSON"));
  }

  /** The body as UTF-8. A bad one means retry. */
  text() {
    return fromText(this.body, invalidBody("text"));
  }

  /** Fails on any status outside 2xx, with a code like `http-500`. */
  throwForStatus() {
    if (this.status < 200 || this.status > 299) throw statusFailure(this, "an HTTP request");
    return this;
  }

  /** The wait that `Retry-After` asks for, in seconds or as a date still to come. */
  retryAfterMs() {
    const value = this.header("Retry-After")?.trim() ?? "";
    if (/^\d+$/.test(value)) return Number(value) * 1000;
    // `Date.parse` makes a date of nearly anything; HTTP's begin with the day's name.
    if (!/^[A-Z][a-z]{2}/.test(value)) return undefined;
    const wait = Date.parse(value.endsWith("GMT") ? value : `${value} GMT`) - Date.now();
    return wait >= 0 ? wait : undefined;
  }
}

/**
 * @param {Response} response
 * @param {string} request
 * @returns {Outage | StatusError}
 */
export function statusFailure(response, request) {
  const { status } = response;
  const Kind = OUTAGE_STATUSES.includes(status) ? Outage : StatusError;
  const options = { code: `http-${status}`, retryAfterMs: response.retryAfterMs() };
  return Object.assign(new Kind(`${request} got status ${status}`, options), { response });
}

/**
 * @param {string} expected
 * @returns {(detail: string) => Error}
 */
function invalidBody(expected) {
  return (detail) =>
    new Retry(`the response is not ${expected}: ${detail}`, { code: "http-invalid-body" });
}
