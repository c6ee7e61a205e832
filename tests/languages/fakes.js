// State, timers, SQL and requests as a unit test sees them. fakes.py tests the same.

import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { beforeEach, test } from "node:test";

import { oneByOne } from "./caddis/batch.js";
import { host as imports } from "./caddis/host.js";
import { Message, Output, Reject, Unavailable, each, requests, sql, testing } from "./caddis/index.js";

const main = new sql.Database("main");
let host = testing.reset();
beforeEach(() => void (host = testing.reset()));

/** @param {Message} message */
function handle(message) {
  const balance = (message.state() ?? 0) + message.json();
  message.setState(balance);
  message.remind({ at: balance, name: "ü\n", payload: "note" });
  if (balance < 0) throw new Reject("overdrawn");
}

/** @type {(key: string | undefined, cents: number) => void} */
const pay = (key, cents) => host.deliver(handle, new Message("payments", `${cents}`), key);
const dues = () => host.timers.map(({ key, due }) => `${key}@${Number(due)}`);

test("each key has its own value and names", () => {
  host.giveState("a", 100);
  ["a", "b", "a", undefined, "c"].forEach((key, index) => pay(key, index + 1));
  host.deliver((message) => message.cancelTimer("ü\n"), new Message("x"), "c");
  assert.deepEqual(["a", "", "d"].map(host.readState, host), [104, 4, undefined]);
  assert.deepEqual([dues(), host.cancelled], [["b@2", "@4", "a@104"], ["ü\n"]]);
});

test("empty bytes are a value", () => {
  const message = new Message("x");
  message.setStateBytes("");
  assert.deepEqual(message.stateBytes(), new Uint8Array());
  message.clearState();
  assert.equal(message.state(), undefined);
});

test("a failure changes nothing", async () => {
  pay("a", 5);
  assert.throws(() => pay("a", -9), Reject);
  const later = host.deliver(async (it) => handle(it), new Message("payments", "-9"), "a");
  await assert.rejects(later, Reject);
  assert.deepEqual([host.readState("a"), dues()], [5, ["a@5"]]);
});

test("a reminder comes back under its key", () => {
  pay("é 100%+", 1500);
  const later = host.nextReminder();
  assert.ok(later);
  assert.deepEqual(later.reminder(), { key: "é 100%+", name: "ü\n", due: new Date(1500) });
  assert.deepEqual([later.text(), later.state(), host.timers], ["note", 1500, []]);
  later.subject = "orders";
  assert.equal(later.reminder(), undefined);
});

test("a due time is never rounded down", () => {
  host.now = new Date(5000);
  const position = { streamName: "A", sequence: 1n, storedAtNs: 9_000_000n };
  const message = new Message("x", "", { position });
  for (const options of [{ afterMs: 0.001 }, { at: message.storedAt() }, { at: -1 }]) {
    message.schedule(new Output("later"), options);
  }
  assert.deepEqual([dues(), host.nextReminder()], [["@0", "@9", "@5001"], undefined]);
});

test("a time must be plain", () => {
  /** @type {any[]} */
  const mistakes = [undefined, { at: 1, afterMs: 1 }, { at: new Date(NaN) }, { afterMs: "5" }];
  for (const options of mistakes) {
    assert.throws(() => new Message("x").remind(options), /a timer needs/);
  }
});

test("errors are retries with a code", () => {
  host.state.set("a", new Uint8Array([0xff]));
  assert.throws(() => pay("a", 1), { name: "Retry", code: "state-invalid" });
  assert.throws(() => pay("b", 9e15), { name: "Retry", code: "timers-invalid" });
  host.timersDenied = true;
  assert.throws(() => pay("b", 1), { name: "Retry", code: "timers-denied" });
  host.stateDenied = true;
  assert.throws(() => pay("b", 1), { name: "Retry", code: "state-denied" });
});

test("a statement takes its answer, and a failure undoes it", () => {
  const [at, id] = ["1970-01-01 05:30:00.5+05:30", 1800000000000000001n];
  host.sqlAnswers.push({ part: "from prices", rows: [{ at, id, tags: [1] }] });
  assert.equal(main.first("select * from stock"), undefined);
  const [row] = main.query("select * from prices");
  assert.deepEqual([sql.asDate(row.at), sql.asArray(row.tags, Number)], [new Date(500), [1]]);
  assert.equal(row.id, new Message("x", `${id}`).json());
  assert.throws(() => sql.asArray(row.at), { name: "Retry", code: "sql-invalid-row" });
  assert.throws(() => sql.asDate(row.misspelt), /no such column/);

  /** @param {Message} message */
  const insert = (message) => {
    assert.equal(main.execute("insert", [message.json(), undefined]), 1);
    handle(message);
  };
  host.deliver(insert, new Message("x", "5"));
  assert.throws(() => host.deliver(insert, new Message("x", "-9")), Reject);
  const kept = host.statements.slice(2).map(({ parameters }) => parameters);
  assert.deepEqual(kept, [[5, null]]);
  assert.throws(() => main.execute("insert", [new Set()]), /a Set cannot/);

  const exact = "0.12345678901234567891";
  main.execute("update", [1.1 * 1.1, ...new Message("x", `[1.50, ${exact}]`).json()]);
  assert.deepEqual(host.statements.at(-1)?.parameters, [1.1 * 1.1, 1.5, exact]);

  imports().sql.query = () => ({
    columns: ["id", "n", "id"],
    rows: [["a", "b", "c"].map((val) => ({ tag: "text", val }))],
    affected: 1n,
  });
  assert.deepEqual(main.first("select * from a, b"), { id: "a", n: "b" });
});

test("only bad data rejects the message", () => {
  const names = { 23505: "UniqueViolation", 22003: "BadData", 23503: "Refused" };
  for (const [sqlstate, name] of Object.entries(names)) {
    host.sqlAnswers.push({ part: "insert", sqlstate });
    assert.throws(() => main.execute("insert"), { name, sqlstate, code: `sql-${sqlstate}` });
  }
  host.sqlUnavailable = true;
  assert.throws(() => main.execute("insert"), { name: "Unavailable" });
});

test("a service's error is never taken for an answer", () => {
  const { Reply, send } = requests;
  host.replies.push(new Reply("7"), null, Reply.error(503, "busy"), Reply.error(404, "unknown"));
  assert.equal(send("prices", { json: [1] }).json(), 7);
  assert.deepEqual(host.asked[0].payload, new TextEncoder().encode("[1]"));
  assert.throws(() => send("prices"), { name: "Outage", code: "request-unavailable" });
  assert.throws(() => send("prices"), { name: "Outage", code: "request-503" });
  assert.throws(() => send("prices"), { name: "ServiceError", code: "request-404" });

  /** @type {any[]} */
  const payloads = [{ sku: "tea" }, { json: 1, sku: "tea" }, [], new ArrayBuffer(1), "tea", null];
  for (const payload of payloads) assert.throws(() => send("prices", payload), /expected options/);
  assert.equal(host.asked.length, 4);
});

/** @type {(...payloads: string[]) => Message[]} */
const batchOf = (...payloads) => payloads.map((payload) => new Message("payments", payload));
/** @type {(results: object[]) => string[]} */
const kinds = (results) => results.map((result) => result.constructor.name);

test("a message that fails in a batch changes nothing", async () => {
  /** @param {Message} message */
  async function cancelAndPay(message) {
    message.cancelTimer(message.text());
    handle(message);
  }
  host.giveState("b", 1);
  const [messages, keys] = [batchOf("5", "-9", "7"), ["a", "b", "c"]];
  const results = await host.deliverBatch((it) => each(it, cancelAndPay), messages, keys);
  assert.deepEqual(kinds(results), ["Array", "Reject", "Array"]);
  assert.deepEqual(keys.map(host.readState, host), [5, 1, 7]);
  assert.deepEqual([dues(), host.cancelled], [["a@5", "c@7"], ["5", "7"]]);
});

test("only a retry or an outage is every message's", async () => {
  /** @param {Message[]} messages */
  function addUp(messages) {
    const sum = messages.reduce((sum, message) => sum + message.json().valueOf(), 0);
    if (sum > 9) throw new Unavailable("too much");
    return messages.map(() => undefined);
  }
  assert.deepEqual(kinds(await host.deliverBatch(addUp, batchOf("5", "5"))), ["Unavailable", "Unavailable"]);
  const mixed = await host.deliverBatch(addUp, batchOf("1", "?", "null", "2"));
  assert.deepEqual(kinds(mixed), ["Array", "Reject", "TypeError", "Array"]);
  assert.match(String(await host.deliverBatch(() => [], batchOf(""))), /one result for each message/);
  assert.deepEqual(kinds(await each([1], () => Promise.reject([]))), ["Error"]);
});

test("the SDK's retry about one message halves the batch", async () => {
  /** @param {Message[]} messages */
  const readAll = (messages) => messages.map((it) => Output.json("a", it.state()));
  ["1", "?", "3"].forEach((text, at) => host.state.set("abc"[at], new TextEncoder().encode(text)));
  const results = await host.deliverBatch(readAll, batchOf("", "", "", ""), [..."abcd"]);
  const codes = results.map((result) => Reflect.get(result, "code"));
  assert.deepEqual(codes, [undefined, "state-invalid", undefined, "json-encode"]);
});

test("outputs are copied before the next call", async () => {
  const outputs = [new Output("a", Buffer.alloc(1), { headers: { N: "" } })];
  /** @param {Message} message */
  function refill(message) {
    outputs[0].payload.set(message.payload);
    outputs[0].headers[0].value = message.text();
    return outputs;
  }
  const own = ["1", "2"].map((text) => [new Output("a", text, { headers: { N: text } })]);
  assert.deepEqual(await host.deliverBatch(oneByOne(refill), batchOf("1", "2")), own);
  assert.deepEqual(await each(batchOf("1", "2"), refill), own);
  assert.deepEqual(await each(batchOf("1", "2"), async (it) => refill(it)[0]), own.flat());
});

test("`handle` may not return an error in a batch either", async () => {
  for (const returning of [() => new Reject("no"), async () => new Reject("no")]) {
    assert.deepEqual(kinds(await host.deliverBatch(oneByOne(returning), batchOf(""))), ["TypeError"]);
  }
});

test("a batch with a failure commits only the others' statements", async () => {
  /** @param {Message} message */
  function insert(message) {
    main.execute("insert", [message.text()]);
    message.json();
  }
  await host.deliverBatch((it) => each(it, insert), batchOf("1", "?", "3"));
  assert.deepEqual(host.statements.map((it) => it.parameters), [["1"], ["3"]]);
});
