// The calls that a host answers. The component installs the real one, and a test the fake.

/**
 * @typedef {object} Host
 * @property {typeof import("caddis:handler/config@0.1.1")} config
 * @property {typeof import("caddis:handler/log@0.1.1")} log
 * @property {typeof import("caddis:handler/kv@0.1.1")} kv
 * @property {typeof import("caddis:handler/http@0.1.1")} http
 * @property {typeof import("caddis:handler/state@0.1.1")} state
 * @property {typeof import("caddis:handler/timers@0.1.1")} timers
 * @property {typeof import("caddis:handler/sql@0.1.1")} sql
 * @property {typeof import("caddis:handler/requests@0.1.1")} requests
 * @property {() => number} now
 */

/** @type {Host | undefined} */
let installed;

/** @param {Host | undefined} host */
export function install(host) {
  installed = host;
}

export function host() {
  if (installed) return installed;
  throw new Error(
    "config, log, kv, http, sql, requests, state and timers work only inside the handler: " +
      "the top level of a module runs when it is built",
  );
}

/**
 * The WIT error that a call threw. Anything else is thrown on.
 * @param {any} error
 * @returns {{ tag: string, val?: string }}
 */
export function hostError(error) {
  if (typeof error?.payload?.tag === "string") return error.payload;
  throw error;
}
