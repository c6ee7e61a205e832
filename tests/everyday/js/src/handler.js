import { Output } from "./caddis/index.js";
import { results } from "./everyday.js";

// With no `handle` beside it, this gets batches of one.
export async function handleBatch() {
  return [Output.json("greetings.all", await results())];
}
