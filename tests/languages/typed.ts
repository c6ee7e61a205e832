// Fails in TypeScript's own lines, and leaves every other order to probe.js.

import { type Message, Output, Reject, type Result, Retry, each } from "./caddis/index.js";
import * as probe from "./probe.js";

// The compiler removes types and rewrites an enum, so the lines below them move.
enum Word {
  Retry = "retry",
  Plain = "plain",
  Crash = "crash",
  Later = "later",
}

interface Order {
  do: string;
  items?: { id: number }[];
}

class Asked extends Retry {
  constructor() {
    super("as asked", { code: "asked" });
  }
}

async function failLater(): Promise<never> {
  await new Promise<void>((resolve) => setTimeout(resolve, 1));
  throw new Error("it failed later"); // fails: later
}

export function handle(message: Message<Order>): Output | Promise<Output | Output[] | undefined> {
  if (message.reminder()) return probe.handle(message);
  const order = message.json(); // fails: json
  switch (order.do) {
    case Word.Retry:
      throw new Asked(); // fails: retry
    case "reject":
      throw new Reject("as asked", { code: "asked" }); // fails: reject
    case Word.Plain:
      throw new Error("the kettle is empty"); // fails: plain
    case Word.Crash:
      return Output.json("out.never", order.items![7].id); // fails: crash
    case Word.Later:
      return failLater();
    default:
      return probe.handle(message, order);
  }
}

export async function handleBatch(messages: Message<Order>[]): Promise<Result[]> {
  probe.failAsAWhole(messages);
  return each(messages, async (message): Promise<Result> => {
    if (message.json().do === "list") return new Error("only listed"); // fails: list
    return probe.withSize(await handle(message), messages);
  });
}
