import { Output } from "./caddis/index.js";
import { results } from "./everyday.js";

export async function handle() {
  return Output.json("greetings.all", await results());
}
