// The benchmark's transform on nats.js, through its JetStream client. With the argument `raw` it
// has the shape of the tuned Rust worker instead.

import { jetstream } from "@nats-io/jetstream";
import { connect, createInbox, headers } from "@nats-io/transport-node";

const IS_RAW = process.argv[2] === "raw";
const IN_FLIGHT = IS_RAW ? 4000 : 500;
const PULL = IN_FLIGHT / 4;
const OUTPUT_SUBJECT = "out.priced";

// The client would capture a stack for each request.
Error.stackTraceLimit = 0;
const connection = await connect({ servers: process.env.NATS_URL, noAsyncTraces: true });

/** @param {{ id: string, items: { quantity: number, unit_cents: number }[] }} order */
function price({ id, items }) {
  let total = 0;
  for (const item of items) total += item.quantity * item.unit_cents;
  // A Buffer comes from a pool, which a string that the client encodes does not.
  return Buffer.from(JSON.stringify({ id, total_cents: total }));
}

async function work() {
  const client = jetstream(connection);
  const consumer = await client.consumers.get("IN", "p");
  const messages = await consumer.consume({ max_messages: IN_FLIGHT });
  console.log("ready");
  let open = 0;
  let resume = () => {};
  for await (const message of messages) {
    const msgID = `p.${message.seq}.${message.info.timestampNanos}`;
    client.publish(OUTPUT_SUBJECT, price(message.json()), { msgID }).then(() => {
      message.ack();
      if (--open === IN_FLIGHT / 2) resume();
    });
    if (++open === IN_FLIGHT) await new Promise((resolve) => (resume = () => resolve(undefined)));
  }
}

/** Raw pulls, one reply inbox, a ring of pending acks, and no promise or timer for any message. */
function workRaw() {
  const [deliveries, confirmations] = [createInbox(), `${createInbox()}.`];
  /** @type {string[]} */
  const acks = new Array(2 * IN_FLIGHT).fill("");
  const replies = acks.map((_, slot) => confirmations + slot);
  // Each output takes these headers, with its own id in this list.
  const outputHeaders = headers();
  outputHeaders.set("Nats-Msg-Id", "none");
  const [[, ids]] = outputHeaders;
  let [sent, open] = [0, 0];

  function fill() {
    for (; open + PULL <= IN_FLIGHT; open += PULL) {
      const request = `{"batch":${PULL}}`;
      connection.publish("$JS.API.CONSUMER.MSG.NEXT.IN.p", request, { reply: deliveries });
    }
  }

  connection.subscribe(deliveries, {
    callback(error, message) {
      if (error || !message.reply) throw error ?? new Error("a pull was refused");
      // The input's sequence and time make the output's id.
      const tokens = message.reply.split(".");
      ids[0] = `p.${tokens[5]}.${tokens[7]}`;
      sent = (sent + 1) % acks.length;
      acks[sent] = message.reply;
      const options = { reply: replies[sent], headers: outputHeaders };
      connection.publish(OUTPUT_SUBJECT, price(message.json()), options);
    },
  });
  connection.subscribe(`${confirmations}*`, {
    callback(error, message) {
      if (error) throw error;
      /** @type {{ seq?: number }} */
      const { seq } = message.json();
      if (!seq) throw new Error(`an output was refused: ${message.string()}`);
      connection.publish(acks[Number(message.subject.slice(confirmations.length))]);
      open -= 1;
      fill();
    },
  });
  fill();
  console.log("ready");
}

if (IS_RAW) workRaw();
else await work();
