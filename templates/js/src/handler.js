// The {{name}} handler.

import { Output, Reject, config } from "./caddis/index.js";

/** @param {import("./caddis/index.js").Message} message */
export function handle(message) {
  const name = message.json()?.name;
  if (typeof name !== "string" || name === "") {
    throw new Reject("the message has no name", { code: "no-name" });
  }
  const greeting = config.get("greeting") ?? "Hello";
  return Output.json("greetings.new", { greeting: `${greeting}, ${name}` });
}
