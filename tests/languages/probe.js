// Does what the payload's `do` says. The other probes behave the same.

import { Output, Reject, Retry, each } from "./caddis/index.js";
import { config, http, kv, log, requests, sql } from "./caddis/index.js";

/** @import { Message } from "./caddis/index.js" */

const counts = new kv.Bucket("counts");
const main = new sql.Database("main");

const TIME = new Date("2024-02-29T10:34:56.780Z");
/** @type {(read: (text: string) => unknown) => (value: unknown) => unknown} */
const arrayOf = (read) => (value) => sql.asArray(value, read);
/**
 * Each value, and how to read it unless it comes as it went.
 * @type {Record<string, [unknown, ((value: any) => unknown)?]>}
 */
const VALUES = {
  least: [-(2n ** 63n), sql.asBigInt],
  most: [2n ** 63n - 1n, sql.asBigInt],
  odd: [sql.asNumber("9007199254740993")],
  small: [-7],
  unsigned: [2n ** 64n - 1n, sql.asBigInt],
  decimal: [sql.asNumber("-12345678901234567890.1234567890"), sql.asNumber],
  long: [1234567890.1234567, sql.asNumber],
  real: [0.1],
  infinite: [-Infinity],
  text: ["é'\"\\{😀}\n"],
  "no text": [""],
  bytes: [new Uint8Array([0, 255, 92])],
  "no bytes": [new Uint8Array()],
  yes: [true],
  no: [false],
  time: [TIME, sql.asDate],
  microseconds: ["2024-02-29 10:34:56.780012"],
  date: ["1969-07-20"],
  uuid: ["0af76519-16cd-43dd-8448-eb211c80319c"],
  object: [{ id: sql.asNumber("1800000000000000001"), é: [null] }, sql.asJson],
  list: [sql.json([1.5, "a"]), (text) => sql.json(sql.asJson(text))],
  integers: [[-(2n ** 63n), null, 7n], arrayOf(sql.asBigInt)],
  texts: [["NULL", "", "a,b", '"{\\} '], sql.asArray],
  grid: [[[1.5, Infinity], [-2, 1e300]], arrayOf(Number)],
  booleans: [[true, false], arrayOf(sql.asBoolean)],
  blobs: [[new Uint8Array([0, 255]), new Uint8Array()], arrayOf(sql.asBytes)],
  times: [[TIME], arrayOf(sql.asDate)],
  nothing: [[], sql.asArray],
  null: [null, sql.asBigInt],
};

/**
 * Tells any two of those values apart.
 * @param {any} value
 * @returns {string}
 */
function show(value) {
  if (value === null) return "null";
  const own = value instanceof Date ? value.toISOString() : String(value);
  const inner = typeof value === "object" ? Object.entries(value) : [];
  return `${value.constructor.name} ${own} [${inner.map(([key, it]) => key + show(it))}]`;
}

/** @param {string[]} given */
function roundTrip([name, goingIn, comingOut]) {
  const [value, read = (/** @type {unknown} */ it) => it] = VALUES[name];
  const arrived = main.first(goingIn, [value])?.v;
  return [name, arrived, show(read(main.first(comingOut)?.v)) === show(value)];
}

/** @param {string} text */
function readNumber(text) {
  // The bundler joins these lines.
  return [text]
    .map(String)
    .map((it) => JSON.parse(it)) // fails: foreign
    .at(0);
}

/** @param {Message[]} messages */
export function failAsAWhole(messages) {
  const words = messages.map((message) => message.json().do);
  if (words.includes("share")) throw new Retry("for all", { code: "asked" }); // fails: share
  if (words.includes("spoil")) throw new Error("the batch is spoilt"); // fails: spoil
  messages[words.indexOf("overfill")]?.setState(10_000); // fails: overfill
}

/** @type {(outputs: Output | Output[] | undefined, messages: Message[]) => Output[]} */
export const withSize = (outputs, messages) =>
  [outputs ?? [], new Output("out.size", `${messages.length}`)].flat();

/** @param {Message[]} messages */
export function handleBatch(messages) {
  failAsAWhole(messages);
  return each(messages, async (message) => {
    if (message.json().do === "list") return new Error("only listed"); // fails: list
    return withSize(await handle(message), messages);
  });
}

/**
 * @param {Message} message
 * @param {any} [parsed] Its payload, if the caller has read it.
 */
export async function handle(message, parsed) {
  const reminder = message.reminder();
  if (reminder) {
    const told = [reminder.key, reminder.name, Number(reminder.due) / 1000, message.text()];
    return Output.json("kept.reminded", [...told, message.state()]);
  }
  const order = parsed ?? message.json(); // fails: json
  switch (order.do) {
    case "none":
      return;
    case "many":
      return [
        new Output("out.many", "a", { headers: { Kind: "first" } }),
        new Output("out.many", "b"),
      ];
    case "retry":
      throw new Retry("as asked", { code: "asked" }); // fails: retry
    case "reject": {
      const cause = new Reject("as asked", { code: "asked" }); // fails: reject
      throw new Error("wrapped", { cause });
    }
    case "long":
      throw new Reject( // fails: long
        "so long ".repeat(999),
      );
    case "plain":
      throw new Error("the kettle is empty"); // fails: plain
    case "foreign":
      return Output.json("out.never", readNumber("x"));
    case "crash":
      return Output.json("out.never", order.items[7]); // fails: crash
    case "later":
      await new Promise((resolve) => setTimeout(resolve, 1));
      throw new Error("it failed later"); // fails: later
    case "count": {
      const count = counts.modify("n", (n = 0) => n + 1);
      return Output.json("out.count", count);
    }
    case "conflict":
      counts.put("once", "1");
      counts.create("once", "2"); // fails: conflict
      return;
    case "modify":
      counts.modify("no key", String); // fails: modify
      return;
    case "fetch": {
      const response = http.post(order.url, { json: { q: 1 } }).throwForStatus();
      return new Output("out.fetched", response.text());
    }
    case "speak":
      log.info("logged");
      console.log("printed");
      return;
    case "random": {
      const [word] = crypto.getRandomValues(new BigUint64Array(1));
      return Output.json("out.random", [Math.random(), word, crypto.randomUUID(), Date.now()]);
    }
    case "numbers": {
      counts.putJson("numbers", order.kept);
      const ids = order.items.reverse().map((/** @type {any} */ { id }) => ({ id }));
      const computed = [order.price * 2, `${ids[0].id}`, ids[0].id / 1e18];
      return Output.json("out.numbers", [counts.getJson("numbers"), ids, computed]);
    }
    case "fields": {
      const { id, position, replyTo, attempt, replays, headers } = message;
      const age = Date.now() - Number(position?.storedAtNs) / 1e6;
      const place = [position?.streamName, position?.sequence, Math.abs(age) < 600_000];
      const pairs = headers.map(({ name, value }) => [name, value]);
      const fields = [id.length, ...place, replyTo, attempt, replays, pairs];
      const once = new Output("out.é", "", { dedupeId: "once" });
      return [Output.json("out.fields", fields, { headers }), once, once];
    }
    case "add": {
      const before = message.state() ?? 0; // fails: state
      message.setState(before + order.n); // fails: set-state
      if (order.n < 0) throw new Reject("as asked", { code: "asked" }); // fails: negative
      return new Output("kept.sum", message.stateBytes());
    }
    case "clear":
      message.clearState();
      return;
    case "timers":
      message.remind({ afterMs: 0, name: "cancelled" }); // fails: timers
      message.cancelTimer("cancelled");
      message.remind({ at: new Date(1500), name: "ü %", payload: "note" });
      message.schedule(new Output("kept.later", "é", { headers: { Kind: "late" } }), {
        afterMs: 1000,
      });
      return;
    case "round-trip":
      return Output.json("kept.values", order.cases.map(roundTrip));
    case "insert": {
      const insert = () => main.execute("insert into once values ($1)", [message.id]);
      /** @type {unknown[]} */
      const counts = [insert()];
      try {
        counts.push(insert());
      } catch (error) {
        if (!(error instanceof sql.UniqueViolation)) throw error;
        counts.push(error.sqlstate);
      }
      main.execute(order.then); // fails: sql
      return Output.json("kept.inserted", counts);
    }
    case "ask": {
      const reply = requests.send(order.subject, { json: [1], headers: { Shop: "é" } }); // fails: ask
      return Output.json("kept.reply", [reply.json(), reply.header("kind")]);
    }
    case "echo":
      return Output.json("out.echo", [message.subject, message.header("x-who"), config.get("greeting")]);
    default:
      throw new Reject(`cannot do ${order.do}`, { code: "unknown-word" });
  }
}
