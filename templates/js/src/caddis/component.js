// The component's entry point, which calls `handle` in handler.js.

import * as config from "caddis:handler/config@0.1.0";
import * as http from "caddis:handler/http@0.1.0";
import * as kv from "caddis:handler/kv@0.1.0";
import * as log from "caddis:handler/log@0.1.0";

// This one must come before the handler.
import "./building.js";
import { handle } from "../handler.js";
import { expectString, toBytes, typeName } from "./codec.js";
import { toHeaders } from "./headers.js";
import { install } from "./host.js";
import { forgetNumbers } from "./json.js";
import { Message, Output } from "./message.js";
import { verdict } from "./verdict.js";

install({ config, http, kv, log });

export const handler = {
  /** @param {import("./message.js").MessageOptions & Pick<Message, "subject" | "payload">} input */
  async handle(input) {
    forgetNumbers();
    try {
      /** @type {unknown} */
      const returned = (await handle(new Message(input.subject, input.payload, input))) ?? [];
      return (Array.isArray(returned) ? returned : [returned]).map(lower);
    } catch (error) {
      // The bindings take a thrown plain object as the result's error.
      throw verdict(error);
    }
  },
};

/** @param {unknown} output */
function lower(output) {
  if (!(output instanceof Output)) {
    throw new TypeError(
      `a handler returns nothing, an Output or an array of them, not ${typeName(output)}`,
    );
  }
  return {
    subject: expectString(output.subject),
    headers: toHeaders(output.headers),
    payload: toBytes(output.payload),
    dedupeId: output.dedupeId === undefined ? undefined : expectString(output.dedupeId),
  };
}
