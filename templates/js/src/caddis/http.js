// Requests to the origins that the pipeline is allowed. Redirects are returned, not followed.

import { expectString, toBytes, toJson } from "./codec.js";
import { Retry } from "./failure.js";
import { findHeader, toHeaders } from "./headers.js";
import { host, hostError } from "./host.js";
import { OUTAGE_STATUSES, Outage, Response, statusFailure } from "./response.js";

export { Outage, Response, StatusError } from "./response.js";

/**
 * @typedef {object} RequestOptions
 * @property {import("./codec.js").Data} [body]
 * @property {unknown} [json] Replaces `body`, and sets `Content-Type` unless there is one.
 * @property {import("./headers.js").HeadersLike} [headers]
 * @property {string} [bearer] A token for `Authorization`.
 */

/**
 * A GET `request`.
 * @param {string | URL} url
 * @param {RequestOptions} [options]
 */
export function get(url, options) {
  return request("GET", url, options);
}

/**
 * A POST `request`.
 * @param {string | URL} url
 * @param {RequestOptions} [options]
 */
export function post(url, options) {
  return request("POST", url, options);
}

/**
 * Sends a request and waits for the response. No answer and the statuses 429, 502, 503 and 504
 * throw `Outage`, honouring `Retry-After`. Every other status is returned: see `throwForStatus`.
 * @param {string} method
 * @param {string | URL} url
 * @param {RequestOptions} [options]
 */
export function request(method, url, { body = "", json, headers, bearer } = {}) {
  const sent = {
    method: expectString(method),
    url: String(url),
    headers: toHeaders(headers),
    body: json === undefined ? toBytes(body) : toJson(json),
  };
  if (bearer !== undefined) sent.headers.push({ name: "Authorization", value: `Bearer ${bearer}` });
  if (json !== undefined && findHeader(sent.headers, "Content-Type") === undefined) {
    sent.headers.push({ name: "Content-Type", value: "application/json" });
  }
  const response = send(sent);
  if (OUTAGE_STATUSES.includes(response.status)) throw statusFailure(response, describe(sent));
  return response;
}

/** @param {import("caddis:handler/http@0.1.1").Request} sent */
function send(sent) {
  try {
    const { status, headers, body } = host().http.send(sent);
    return new Response(status, body, { headers });
  } catch (error) {
    const { tag, val } = hostError(error);
    const Kind = tag === "unavailable" ? Outage : Retry;
    throw new Kind(`${describe(sent)}: ${val}`, { code: `http-${tag}` });
  }
}

/**
 * Names only the host, since any other part of a URL may hold a token.
 * @param {{ method: string, url: string }} sent
 */
function describe({ method, url }) {
  const [authority] = url.replace(/^.*?:\/\//s, "").split(/[/?#]/);
  return `${method} to ${authority.split("@").at(-1)}`;
}
