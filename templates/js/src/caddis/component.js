// The component's entry point, which calls `handle` or `handleBatch` in handler.js.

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
import * as authors from "../handler.js";
import { oneByOne, runBatch } from "./batch.js";
import { toBytes } from "./codec.js";
import { rehearse, takeOver } from "./crossing.js";
import { install } from "./host.js";
import { forgetNumbers } from "./json.js";
import { Message, Output, lower, toOutputs } from "./message.js";
import { rehearsal } from "./rehearsal.js";
import { verdict } from "./verdict.js";

install({ config, http, kv, log, requests, sql, state, timers, now: () => Date.now() });

/** @import { Handle, HandleBatch, Lowered } from "./crossing.js" */
/** @typedef {import("./message.js").MessageOptions & Pick<Message, "subject" | "payload">} Input */

/** A call that grows the memory costs the host a whole new instance. */
const FREE_BYTES = 3 << 20;

/** @type {Record<string, any>} */
const { handle, handleBatch } = { ...authors };
if (!handle && !handleBatch) {
  throw new Error("the handler must export a function named `handle` or `handleBatch`");
}
/** @type {import("./batch.js").BatchHandler} */
const inBatches = handleBatch ?? oneByOne(handle);

const call = calling(handle ?? alone);

// These two are for the generated exports, where those stay.
export const handler = {
  /** @param {Input} input */
  handle: (input) => call(lift(input)),
};
export const batchHandler = {
  /** @param {Input[]} inputs */
  handleBatch: (inputs) => callBatch(Array.from(inputs, lift)),
};

// Each call starts from the state in which the build ends, so what the engine sets up on first use
// is used here. The message is made up, and never goes to the author's handler.
rehearse(toBytes('{"at": "2026-01-01", "all": [1, 2.5, true, null, {}]}'), calling(rehearsal));
Reflect.get(ArrayBuffer.prototype, "transfer").call(new ArrayBuffer(FREE_BYTES), 0);
takeOver(config.get, call, callBatch);

/**
 * @param {(message: Message) => unknown} handle
 * @returns {Handle}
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

/**
 * @param {unknown} returned
 * @returns {Lowered[]}
 */
function lowerAll(returned) {
  return toOutputs(returned).map(lower);
}

/** @param {Input} input */
function lift(input) {
  return new Message(input.subject, input.payload, input);
}

/** @param {Message} message */
async function alone(message) {
  const [result] = (await runBatch(inBatches, [message])) ?? [];
  if (!Array.isArray(result)) throw result;
  return result;
}

/** @type {HandleBatch} */
async function callBatch(messages) {
  forgetNumbers();
  const ids = messages.map((message) => message.id);
  // With too few results, the host halves the batch.
  const results = (await runBatch(inBatches, messages)) ?? [];
  return results.map((result, index) => {
    try {
      if (!Array.isArray(result)) throw result;
      return { tag: "ok", val: result.map(lower) };
    } catch (error) {
      return { tag: "err", val: verdict(error, ids[index]) };
    }
  });
}
