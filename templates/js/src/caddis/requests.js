// Requests to the NATS services that the pipeline is allowed. A request is sent at once, even if
// the handler then fails.

import { expectString, fromJson, fromText, toBytes, toJson, typeName } from "./codec.js";
import { Retry, Unavailable } from "./failure.js";
import { findHeader, toHeaders } from "./headers.js";
import { host, hostError } from "./host.js";
import { OUTAGE_STATUSES } from "./response.js";

/**
 * @import { Data } from "./codec.js"
 * @import { HeadersLike } from "./headers.js"
 */

const ERROR = "Nats-Service-Error";
const ERROR_CODE = "Nats-Service-Error-Code";
const OPTIONS = ["payload", "json", "headers"];

/** No reply came, or the service reported the error 429, 502, 503 or 504. */
export class Outage extends Unavailable {
  /** @type {Reply | undefined} */
  reply;
}

/** The service reported any other error. */
export class ServiceError extends Retry {
  /** @type {Reply | undefined} */
  reply;
}

export class Reply {
  /**
   * @param {Data} [payload]
   * @param {{ headers?: HeadersLike }} [options]
   */
  constructor(payload = "", options = {}) {
    this.payload = toBytes(payload);
    this.headers = toHeaders(options.headers);
  }

  /**
   * A service's report of an error, for tests.
   * @param {number} code
   * @param {string} reason
   */
  static error(code, reason) {
    return new Reply("", { headers: { [ERROR]: reason, [ERROR_CODE]: String(code) } });
  }

  /**
   * The first header of this name, in any case.
   * @param {string} name
   */
  header(name) {
    return findHeader(this.headers, name);
  }

  /** Parses the payload. A bad one means retry, since the message is not at fault. */
  json() {
    return fromJson(this.payload, invalidReply("the expected JSON"));
  }

  /** The payload as UTF-8. A bad one means retry. */
  text() {
    return fromText(this.payload, invalidReply("text"));
  }
}

/**
 * Sends a request, and waits for the first reply. One with a `Nats-Service-Error-Code` throws
 * `Outage` or `ServiceError`.
 * @param {string} subject
 * @param {{ payload?: Data, json?: unknown, headers?: HeadersLike }} [options] `json` replaces `payload`.
 */
export function send(subject, options = {}) {
  // Or a payload in the place of the options would be sent as an empty one.
  if (typeName(options) !== "Object" || Object.keys(options).some((it) => !OPTIONS.includes(it))) {
    throw new TypeError("expected options with only the keys payload, json and headers");
  }
  const { payload = "", json, headers } = options;
  const sent = json === undefined ? toBytes(payload) : toJson(json);
  const reply = ask(expectString(subject), toHeaders(headers), sent);
  const code = reply.header(ERROR_CODE);
  if (code === undefined) return reply;
  const reason = `request on ${subject}: error ${code}: ${reply.header(ERROR) ?? "no reason"}`;
  const Kind = OUTAGE_STATUSES.includes(Number(code)) ? Outage : ServiceError;
  throw Object.assign(new Kind(reason, { code: `request-${code}` }), { reply });
}

/**
 * @param {string} subject
 * @param {import("./headers.js").Header[]} headers
 * @param {Uint8Array} payload
 */
function ask(subject, headers, payload) {
  try {
    const received = host().requests.send(subject, headers, payload);
    return new Reply(received.payload, received);
  } catch (error) {
    const { tag, val } = hostError(error);
    const Kind = tag === "unavailable" ? Outage : Retry;
    throw new Kind(`request on ${subject}: ${val}`, { code: `request-${tag}` });
  }
}

/**
 * @param {string} expected
 * @returns {(detail: string) => Error}
 */
function invalidReply(expected) {
  return (detail) =>
    new Retry(`the reply is not ${expected}: ${detail}`, { code: "request-invalid-reply" });
}
