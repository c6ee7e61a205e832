// The component's entry point, which calls `handle` in handler.js.

import * as config from "caddis:handler/config@0.1.1";
import * as http from "caddis:handler/http@0.1.1";
import * as kv from "caddis:handler/kv@0.1.1";
import * as log from "caddis:handler/log@0.1.1";
import * as requests from "caddis:handler/requests@0.1.1";
import * as sql from "caddis:handler/sql@0.1.1";
import * as state from "caddis:handler/state@0.1.1";
import * as timers from "caddis:handler/timers@0.1.1";

// This one must come before the handler.
import "./building.js";
import { handle } from "../handler.js";
import { toBytes } from "./codec.js";
import { rehearse, takeOver } from "./crossing.js";
import { install } from "./host.js";
import { forgetNumbers } from "./json.js";
import { Message, Output, lower } from "./message.js";
import { rehearsal } from "./rehearsal.js";
import { verdict } from "./verdict.js";

install({ config, http, kv, log, requests, sql, state, timers, now: () => Date.now() });

/** A call that grows the memory costs the host a whole new instance. */
const FREE_BYTES = 3 << 20;

const call = calling(handle);

/** For the generated export, where that stays. */
export const handler = {
  /** @param {import("./message.js").MessageOptions & Pick<Message, "subject" | "payload">} input */
  handle: (input) => call(new Message(input.subject, input.payload, input)),
};

// Each call starts from the state in which the build ends, so what the engine sets up on first use
// is used here. The message is made up, and never goes to the author's handler.
rehearse(toBytes('{"at": "2026-01-01", "all": [1, 2.5, true, null, {}]}'), calling(rehearsal));
Reflect.get(ArrayBuffer.prototype, "transfer").call(new ArrayBuffer(FREE_BYTES), 0);
takeOver(config.get, call);

/**
 * @param {(message: Message) => unknown} handle
 * @returns {import("./crossing.js").Handle}
 */
function calling(handle) {
  return (message) => {
    forgetNumbers();
    try {
      /** @type {any} */
      const returned = handle(message);
      if (returned instanceof Output) return [lower(returned)];
      return typeof returned?.then === "function"
        ? Promise.resolve(returned).then(lowerAll).catch(fail)
        : lowerAll(returned);
    } catch (error) {
      return fail(error);
    }
  };
}

/**
 * The bindings take a thrown plain object as the result's error.
 * @param {unknown} error
 * @returns {never}
 */
function fail(error) {
  throw verdict(error);
}

/** @param {unknown} returned */
function lowerAll(returned) {
  if (returned === undefined || returned === null) return [];
  return Array.isArray(returned) ? Array.from(returned, lower) : [lower(returned)];
}
