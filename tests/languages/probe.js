// Does what the payload's `do` says. probe.py behaves the same.

import { Output, Reject, Retry, Unavailable } from "./caddis/index.js";
import { config, http, kv, log, requests, sql } from "./caddis/index.js";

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

/** @param {import("./caddis/index.js").Message} message */
export async function handle(message) {
  const reminder = message.reminder();
  if (reminder) {
    const told = [reminder.key, reminder.name, Number(reminder.due) / 1000, message.text()];
    return Output.json("kept.reminded", [...told, message.state()]);
  }
  const order = message.json();
  switch (order.do) {
    case "none":
      return;
    case "many":
      return [
        new Output("out.many", "a", { headers: { Kind: "first" } }),
        new Output("out.many", "b"),
      ];
    case "retry":
      throw new Retry("as asked", { code: "asked" });
    case "reject":
      throw new Reject("as asked", { code: "asked" });
    case "unavailable":
      throw new Unavailable("as asked", { code: "asked" });
    case "throw":
      throw new Error("the kettle is empty");
    case "count": {
      const count = counts.modify("n", (n = 0) => n + 1);
      return Output.json("out.count", count);
    }
    case "conflict":
      counts.create("once", "1");
      counts.create("once", "2");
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
    case "add":
      message.setState((message.state() ?? 0) + order.n);
      if (order.n < 0) throw new Reject("as asked", { code: "asked" });
      return new Output("kept.sum", message.stateBytes());
    case "clear":
      message.clearState();
      return;
    case "timers":
      message.remind({ afterMs: 0, name: "cancelled" });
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
      main.execute(order.then);
      return Output.json("kept.inserted", counts);
    }
    case "ask": {
      const reply = requests.send(order.subject, { json: [1], headers: { Shop: "é" } });
      return Output.json("kept.reply", [reply.json(), reply.header("kind")]);
    }
    case "echo":
      return Output.json("out.echo", {
        subject: message.subject,
        attempt: message.attempt,
        header: message.header("x-who") ?? null,
        greeting: config.get("greeting") ?? null,
      });
    default:
      throw new Reject(`cannot do ${order.do}`, { code: "unknown-word" });
  }
}
