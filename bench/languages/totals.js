// The benchmark's handler: the work of bench/guest, in JavaScript.

import { Output } from "./caddis/index.js";

/** @param {import("./caddis/index.js").Message} message */
export function handle(message) {
  const { id, items } = message.json();
  let total = 0;
  for (const item of items) total += item.quantity * item.unit_cents;
  const priced = { id, total_cents: total };
  return message.subject.endsWith("transform") ? Output.json("out.priced", priced) : undefined;
}
