// Posts the examples on standard input to a URL as GitHub would, signed with HOOK_SECRET, and counts the answers.
import { createHmac } from "node:crypto";
import { readFileSync } from "node:fs";

/** @type {{ name: string, examples: object[] }[]} */
const kinds = JSON.parse(readFileSync(0, "utf8"));
/** @type {Map<string, number>} */
const answers = new Map();

for (const { name, examples } of kinds) {
  for (const [number, example] of examples.entries()) {
    const body = JSON.stringify(example);
    const mac = createHmac("sha256", process.env.HOOK_SECRET ?? "").update(body).digest("hex");
    const headers = {
      "Content-Type": "application/json",
      "X-GitHub-Event": name,
      "X-GitHub-Delivery": `${name}-${number}`,
      "X-Hub-Signature-256": `sha256=${mac}`,
    };
    const response = await fetch(process.argv[2], { method: "POST", headers, body });
    const answer = `${response.status} ${(await response.text()).trim()}`;
    answers.set(answer, (answers.get(answer) ?? 0) + 1);
  }
}
for (const [answer, count] of answers) console.log(`${count} requests got ${answer}`);
