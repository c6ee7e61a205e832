// The host's imports, as a `FakeHost` answers them.

import { Output } from "./message.js";
import { fromValue, toValue } from "./sql-values.js";

/** @import { Host } from "./host.js" */
/** @import { FakeHost, Timer } from "./testing.js" */

/** @type {string[]} The key of each timer that was cancelled. */
const cancellers = [];

/**
 * @param {FakeHost} fake
 * @returns {Host}
 */
export function importsOf(fake) {
  return {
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
  };
}

/**
 * The function undoes what has happened since: to the keys that it is given, or to all.
 * @param {FakeHost} fake
 * @returns {(keys?: string[]) => void}
 */
export function checkpoint(fake) {
  const [state, timers] = [[...fake.state], [...fake.timers]];
  const [cancelled, committed] = [fake.cancelled.length, fake.statements.length];
  return (keys) => {
    const isUndone = (/** @type {string} */ key) => keys?.includes(key) ?? true;
    const kept = [...fake.state].filter(([key]) => !isUndone(key));
    fake.state = new Map([...kept, ...state.filter(([key]) => isUndone(key))]);
    fake.timers = fake.timers
      .filter(({ key }) => !isUndone(key))
      .concat(timers.filter(({ key }) => isUndone(key)))
      .sort((one, other) => Number(one.due) - Number(other.due));
    const names = fake.cancelled.splice(cancelled);
    const owners = cancellers.splice(cancellers.length - names.length);
    fake.cancelled.push(...names.filter((_, at) => !isUndone(owners[at])));
    if (!keys) fake.statements.splice(committed);
  };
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
      const key = keyOf(fake, id, "timers");
      fake.timers = allBut(key, name);
      cancellers.push(key);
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
