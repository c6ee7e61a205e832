// Does what the payload's `do` says. probe.py behaves the same.

import { Output, Reject, Retry, Unavailable, config, http, kv, log } from "./caddis/index.js";

const counts = new kv.Bucket("counts");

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
