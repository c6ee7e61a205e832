// Prints a JSON line for each request that the makers' libraries sign with the secrets in the arguments.
import { createHmac } from "node:crypto";

import { sign } from "@octokit/webhooks-methods";
import { Webhook } from "standardwebhooks";
import Stripe from "stripe";

const BODIES = ['{"id":"evt_1"}', '{ "name": "Zoë 🦋",\r\n\t"price": 1.10 }\n'];
const AGES = [0, 100, -100, 600, -600];
const now = Math.floor(Date.now() / 1000);

for (const secret of process.argv.slice(2)) {
  for (const body of BODIES) {
    /** @type {(scheme: string, headers: Record<string, string>, age?: number) => void} */
    const print = (scheme, headers, age) =>
      console.log(JSON.stringify({ scheme, secret, age, headers, body }));

    print("github", { "X-Hub-Signature-256": await sign(secret, body) });
    for (const encoding of /** @type {const} */ (["hex", "base64"])) {
      const mac = createHmac("sha256", secret).update(body).digest(encoding);
      print("hmac-sha256", { "X-Signature": mac });
    }
    for (const age of AGES) {
      const timestamp = now - age;
      const header = Stripe.webhooks.generateTestHeaderString({ payload: body, secret, timestamp });
      print("stripe", { "Stripe-Signature": header }, age);
      const headers = {
        "webhook-id": "msg_1",
        "webhook-timestamp": String(timestamp),
        "webhook-signature": new Webhook(secret).sign("msg_1", new Date(timestamp * 1000), body),
      };
      print("standard", headers, age);
    }
  }
}
