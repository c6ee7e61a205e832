// An in-memory stand-in for the host, which every native run of a handler calls.

import { fromJson, toJson } from "./codec.js";
import { install } from "./host.js";
import { Message, Output } from "./message.js";
import { fromValue, toValue } from "./sql-values.js";
import { DUE_AT, KEY, NAME } from "./timers.js";

/** @import { Host } from "./host.js" */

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
    const { state, timers, cancelled } = this;
    const before = { state: new Map(state), timers: [...timers], cancelled: [...cancelled] };
    const committed = this.statements.length;
    /** @type {(error: unknown) => never} */
    const undo = (error) => {
      Object.assign(this, before);
      this.statements.splice(committed);
      throw error;
    };
    try {
      const returned = handle(message);
      return returned instanceof Promise ? /** @type {T} */ (returned.catch(undo)) : returned;
    } catch (error) {
      return undo(error);
    }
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
  install({
    config: { get: (key) => fake.config.get(key) },
    log: { write: (level, text) => void fake.logs.push({ level, text }) },
    kv: fakeKv(fake),
    state: fakeState(fake),
    timers: fakeTimers(fake),
    sql: fakeSql(fake),
    requests: fakeRequests(fake),
    now: () => Number(fake.now ?? Date.now()),
    http: {
      send(request) {
        fake.requests.push(request);
        const response = fake.responses.shift();
        if (response === null) throw refusal("unavailable", "no answer");
        if (response) return response;
        throw new Error(`add to \`responses\` an answer for ${request.method} ${request.url}`);
      },
    },
  });
  return fake;
}

/**
 * @param {FakeHost} fake
 * @returns {Host["requests"]}
 */
function fakeRequests(fake) {
  return {
    send(subject, headers, payload) {
      fake.asked.push({ subject, headers, payload });
      const reply = fake.replies.shift();
      if (reply === null) throw refusal("unavailable", "no answer");
      if (reply) return reply;
      throw new Error(`add to \`replies\` an answer for ${subject}`);
    },
  };
}

/**
 * @param {FakeHost} fake
 * @returns {Host["sql"]}
 */
function fakeSql(fake) {
  return {
    query(database, text, parameters) {
      if (fake.sqlUnavailable) throw refusal("unavailable", "the database is unavailable");
      const index = fake.sqlAnswers.findIndex(({ part }) => text.includes(part));
      const answer = index < 0 ? { part: "", affected: 1 } : fake.sqlAnswers.splice(index, 1)[0];
      const { rows = [], affected = rows.length, sqlstate } = answer;
      if (sqlstate) throw refusal("refused", { sqlstate, reason: "the statement is refused" });
      fake.statements.push({ database, text, parameters: parameters.map(fromValue) });
      const columns = Object.keys(rows[0] ?? {});
      const values = rows.map((row) => columns.map((column) => toValue(row[column])));
      return { columns, rows: values, affected: BigInt(affected) };
    },
  };
}

/**
 * @param {FakeHost} fake
 * @returns {Host["kv"]}
 */
function fakeKv(fake) {
  /**
   * A deleted key keeps a revision, like JetStream's delete marker.
   * @type {Map<string, { value?: Uint8Array, revision: bigint }>}
   */
  const slots = new Map();
  /** @type {Map<string, bigint>} */
  const revisions = new Map();

  /** @type {(bucket: string, key: string) => { value?: Uint8Array, revision: bigint }} */
  const slot = (bucket, key) => {
    if (fake.deniedBuckets.has(bucket)) throw refusal("denied", "the bucket is not allowed");
    if (!/^[-/=\w]+(\.[-/=\w]+)*$/.test(key)) {
      throw refusal("invalid", "a key holds letters, digits and `- / _ =`, between single dots");
    }
    if (fake.kvUnavailable) throw refusal("unavailable", "the bucket is unavailable");
    return slots.get(`${bucket} ${key}`) ?? { revision: 0n };
  };

  /** @type {(bucket: string, key: string, value?: Uint8Array, expected?: bigint) => bigint} */
  const write = (bucket, key, value, expected) => {
    const old = slot(bucket, key);
    if (expected !== undefined && expected !== old.revision) throw refusal("conflict");
    const revision = (revisions.get(bucket) ?? 0n) + 1n;
    revisions.set(bucket, revision);
    slots.set(`${bucket} ${key}`, { value: value && Uint8Array.from(value), revision });
    return revision;
  };

  return {
    get(bucket, key) {
      const { value, revision } = slot(bucket, key);
      return value && { value: value.slice(), revision };
    },
    put: write,
    create(bucket, key, value) {
      if (slot(bucket, key).value) throw refusal("conflict");
      return write(bucket, key, value);
    },
    update: write,
    delete: (bucket, key, revision) => void write(bucket, key, undefined, revision),
  };
}

/**
 * @param {FakeHost} fake
 * @returns {Host["state"]}
 */
function fakeState(fake) {
  return {
    get: (id) => fake.state.get(keyOf(fake, id, "state"))?.slice(),
    set(id, value) {
      const key = keyOf(fake, id, "state");
      if (value) fake.state.set(key, Uint8Array.from(value));
      else fake.state.delete(key);
    },
  };
}

/**
 * @param {FakeHost} fake
 * @returns {Host["timers"]}
 */
function fakeTimers(fake) {
  /** @type {(key: string, name?: string) => Timer[]} */
  const allBut = (key, name) =>
    fake.timers.filter((timer) => name === undefined || timer.key !== key || timer.name !== name);

  return {
    set(id, given, dueMs, name) {
      const [key, due] = [keyOf(fake, id, "timers"), new Date(Number(dueMs))];
      if (dueMs >= Date.UTC(10_000, 0)) throw refusal("invalid", "the due time is too far ahead");
      const output = new Output(given.subject, Uint8Array.from(given.payload), given);
      fake.timers = [...allBut(key, name), { key, name, due, output }];
      fake.timers.sort((one, other) => Number(one.due) - Number(other.due));
    },
    cancel(id, name) {
      fake.timers = allBut(keyOf(fake, id, "timers"), name);
      fake.cancelled.push(name);
    },
  };
}

/**
 * @param {FakeHost} fake
 * @param {string} id
 * @param {"state" | "timers"} setting
 */
function keyOf(fake, id, setting) {
  if (fake[`${setting}Denied`]) throw refusal("denied", `the pipeline has no \`${setting}\``);
  return fake.keys.get(id) ?? "";
}

/**
 * @param {string} tag
 * @param {unknown} [val]
 */
function refusal(tag, val) {
  return Object.assign(new Error(tag), { payload: { tag, val } });
}

reset();
