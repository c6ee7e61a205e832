// The {{name}} handler.

import { type Message, Output, Reject, config } from "./caddis/index.js";

// Nothing checks a payload against its type, so the handler does.
export type Person = { name?: unknown } | null;
export type Greeting = { greeting: string };

export function handle(message: Message<Person>): Output<Greeting> {
  const name = message.json()?.name;
  if (typeof name !== "string" || name === "") {
    throw new Reject("the message has no name", { code: "no-name" });
  }
  const greeting = config.get("greeting") ?? "Hello";
  return Output.json("greetings.new", { greeting: `${greeting}, ${name}` });
}
