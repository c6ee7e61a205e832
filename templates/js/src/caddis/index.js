// What a Caddis handler needs: messages, outputs, failures and calls to the host.

export { each } from "./batch.js";
export * as config from "./config.js";
export { Failure, Reject, Retry, Unavailable } from "./failure.js";
export * as http from "./http.js";
export { ExactNumber } from "./json.js";
export * as kv from "./kv.js";
export * as log from "./log.js";
export { Message, Output } from "./message.js";
export * as requests from "./requests.js";
export * as sql from "./sql.js";
export * as testing from "./testing.js";

/**
 * What a batch handler gives for one message.
 * @template [T=any]
 * @typedef {import("./batch.js").Result<T>} Result
 */
