// An in-memory stand-in for the host, which every native run of a handler calls.

import { runBatch } from "./batch.js";
import { fromJson, toJson } from "./codec.js";
import { checkpoint, importsOf } from "./fakes.js";
import { install } from "./host.js";
import { Message } from "./message.js";
import { DUE_AT, KEY, NAME } from "./timers.js";

/** @import { Output } from "./message.js" */

/**
 * A timer that waits. A reminder's output has an empty subject.
 * @typedef {{ key: string, name: string | undefined, due: Date, output: Output }} Timer
 */

/** Every bucket exists and starts empty: fill and inspect it through `kv.Bucket`. */
export class FakeHost {
  /** @type {Map<string, string>} */
  config = new Map();
  /** @type {{ level: string, text: string }[]} */
  logs = [];
  /** @type {import("caddis:handler/http@0.1.1").Request[]} */
  requests = [];
  /**
   * Each request takes the first of these. `null` stands for no answer.
   * @type {(import("./response.js").Response | null)[]}
   */
  responses = [];
  /**
   * Requests to NATS services.
   * @type {(import("caddis:handler/requests@0.1.1").Reply & { subject: string })[]}
   */
  asked = [];
  /**
   * Each of those takes the first of these. `null` stands for no answer.
   * @type {(import("./requests.js").Reply | null)[]}
   */
  replies = [];
  /**
   * Those that succeeded, with parameters as a row would have them.
   * @type {{ database: string, text: string, parameters: unknown[] }[]}
   */
  statements = [];
  /**
   * No SQL runs. A statement takes the first of these whose `part` occurs in its text; `sqlstate`
   * refuses it. Any other statement returns no rows and changes one.
   * @type {{ part: string, rows?: Record<string, unknown>[], affected?: number, sqlstate?: string }[]}
   */
  sqlAnswers = [];
  sqlUnavailable = false;
  /** @type {Set<string>} */
  deniedBuckets = new Set();
  kvUnavailable = false;
  /**
   * By order key.
   * @type {Map<string, Uint8Array>}
   */
  state = new Map();
  /**
   * The soonest first. They never fire by themselves.
   * @type {Timer[]}
   */
  timers = [];
  /** @type {string[]} */
  cancelled = [];
  /**
   * The time from which a timer's `afterMs` counts, if not the present.
   * @type {Date | undefined}
   */
  now = undefined;
  stateDenied = false;
  timersDenied = false;
  /**
   * Order keys by message id. The messages without one share the key "".
   * @type {Map<string, string>}
   */
  keys = new Map();

  /**
   * Calls a handler as the host does: a failure undoes its state, timers and statements.
   * @template T
   * @param {(message: Message) => T} handle
   * @param {Message} message
   * @param {string} [key] The message's order key.
   * @returns {T}
   */
  deliver(handle, message, key) {
    if (key !== undefined) this.keys.set(message.id, key);
    const undo = checkpoint(this);
    /** @type {(error: unknown) => never} */
    const fail = (error) => {
      undo();
      throw error;
    };
    try {
      const returned = handle(message);
      return returned instanceof Promise ? /** @type {T} */ (returned.catch(fail)) : returned;
    } catch (error) {
      return fail(error);
    }
  }

  /**
   * Calls a batch handler as the host does, and gives each message's outputs or error. A message
   * that fails changes nothing. The batch runs again in halves if the host's would.
   * @param {import("./batch.js").BatchHandler} handleBatch
   * @param {Message[]} messages
   * @param {string[]} [keys] Their order keys, which differ. By default each message has its id.
   * @returns {Promise<(Output[] | Error)[]>}
   */
  async deliverBatch(handleBatch, messages, keys) {
    const own = keys ?? messages.map(({ id }) => this.keys.get(id) ?? id);
    if (new Set(own).size !== messages.length) {
      throw new RangeError("a batch has one message for each key");
    }
    messages.forEach(({ id }, at) => this.keys.set(id, own[at]));
    const [undo, committed] = [checkpoint(this), this.statements.length];
    const results = await runBatch(handleBatch, [...messages]);
    const failed = own.filter((_, at) => !Array.isArray(results?.[at]));
    // The batch is one transaction, so one message's statements cannot be undone alone.
    if (results && !(failed.length > 0 && this.statements.length > committed)) {
      undo(failed);
      return results;
    }
    undo();
    if (results && messages.length === 1) return results;
    const half = messages.length >> 1;
    const first = await this.deliverBatch(handleBatch, messages.slice(0, half));
    return first.concat(await this.deliverBatch(handleBatch, messages.slice(half)));
  }

  /**
   * Gives a key a JSON value.
   * @param {string} key
   * @param {unknown} value
   */
  giveState(key, value) {
    this.state.set(key, toJson(value));
  }

  /**
   * A key's value, parsed as JSON, or `undefined`.
   * @param {string} key
   */
  readState(key) {
    const value = this.state.get(key);
    return value && fromJson(value, (detail) => new SyntaxError(detail));
  }

  /** Takes the soonest reminder from `timers`, as the message that the handler would get. */
  nextReminder() {
    const index = this.timers.findIndex((timer) => timer.output.subject === "");
    if (index < 0) return undefined;
    const [{ key, name, due, output }] = this.timers.splice(index, 1);
    const message = this.reminder(key, name, due, output.payload);
    message.headers.push(...output.headers);
    return message;
  }

  /**
   * A reminder that no handler has set.
   * @param {string} key
   * @param {string | undefined} name
   * @param {Date} due
   * @param {import("./codec.js").Data} [payload]
   */
  reminder(key, name, due, payload) {
    const headers = { [KEY]: encodeURIComponent(key), [DUE_AT]: due.toISOString() };
    const message = new Message("", payload, { headers });
    message.headers.push({ name: "Caddis-Timer", value: message.id });
    if (name !== undefined) message.headers.push({ name: NAME, value: encodeURIComponent(name) });
    this.keys.set(message.id, key);
    return message;
  }
}

/** Installs an empty fake, and returns it to arrange and inspect. */
export function reset() {
  const fake = new FakeHost();
  install(importsOf(fake));
  return fake;
}

reset();
