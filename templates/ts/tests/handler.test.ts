import assert from "node:assert/strict";
import { test } from "node:test";

import { Message, testing } from "../src/caddis/index.js";
import { handle } from "../src/handler.js";

test("takes the greeting from config", () => {
  testing.reset().config.set("greeting", "Ahoy");
  const output = handle(new Message("names.new", '{"name": "Ada"}'));
  assert.equal(output.subject, "greetings.new");
  assert.equal(output.json().greeting, "Ahoy, Ada");
});

test("rejects a message without a name", () => {
  testing.reset();
  for (const payload of ["{}", '{"name": ""}', '{"name": 7}', "null"]) {
    const call = () => handle(new Message("names.new", payload));
    assert.throws(call, { name: "Reject", code: "no-name" });
  }
});
