import assert from "node:assert/strict";
import { beforeEach, test } from "node:test";

import { Message, testing } from "../src/caddis/index.js";
import { handle } from "../src/handler.js";

let host;
beforeEach(() => {
  host = testing.reset();
});

const text = (output) => new TextDecoder().decode(output.payload);

test("greets by name", async () => {
  const output = await handle(new Message("names.new", '{"name": "Ada"}'));
  assert.equal(output.subject, "greetings.new");
  assert.match(text(output), /, Ada/);
});

test("takes the greeting from config", async () => {
  host.config.set("greeting", "Ahoy");
  const output = await handle(new Message("names.new", '{"name": "Ada"}'));
  assert.equal(text(output), '{"greeting":"Ahoy, Ada"}');
});

test("rejects a message without a name", async () => {
  for (const payload of ["{}", '{"name": ""}', '{"name": 7}', "null"]) {
    const call = async () => handle(new Message("names.new", payload));
    await assert.rejects(call, { name: "Reject", code: "no-name" });
  }
});
