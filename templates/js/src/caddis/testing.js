// An in-memory stand-in for the host, which every native run of a handler calls.

import { install } from "./host.js";

/** @import { Host } from "./host.js" */

/** Every bucket exists and starts empty: fill and inspect it through `kv.Bucket`. */
export class FakeHost {
  /** @type {Map<string, string>} */
  config = new Map();
  /** @type {{ level: string, text: string }[]} */
  logs = [];
  /** @type {import("caddis:handler/http@0.1.1").Request[]} */
  requests = [];
  /**
   * Each request takes the first of these. `null` stands for no answer.
   * @type {(import("./response.js").Response | null)[]}
   */
  responses = [];
  /** @type {Set<string>} */
  deniedBuckets = new Set();
  kvUnavailable = false;
}

/** Installs an empty fake, and returns it to arrange and inspect. */
export function reset() {
  const fake = new FakeHost();
  install({
    config: { get: (key) => fake.config.get(key) },
    log: { write: (level, text) => void fake.logs.push({ level, text }) },
    kv: fakeKv(fake),
    http: {
      send(request) {
        fake.requests.push(request);
        const response = fake.responses.shift();
        if (response === null) throw refusal("unavailable", "no answer");
        if (response) return response;
        throw new Error(`add to \`responses\` an answer for ${request.method} ${request.url}`);
      },
    },
  });
  return fake;
}

/**
 * @param {FakeHost} fake
 * @returns {Host["kv"]}
 */
function fakeKv(fake) {
  /**
   * A deleted key keeps a revision, like JetStream's delete marker.
   * @type {Map<string, { value?: Uint8Array, revision: bigint }>}
   */
  const slots = new Map();
  /** @type {Map<string, bigint>} */
  const revisions = new Map();

  /** @type {(bucket: string, key: string) => { value?: Uint8Array, revision: bigint }} */
  const slot = (bucket, key) => {
    if (fake.deniedBuckets.has(bucket)) throw refusal("denied", "the bucket is not allowed");
    if (!/^[-/=\w]+(\.[-/=\w]+)*$/.test(key)) {
      throw refusal("invalid", "a key holds letters, digits and `- / _ =`, between single dots");
    }
    if (fake.kvUnavailable) throw refusal("unavailable", "the bucket is unavailable");
    return slots.get(`${bucket} ${key}`) ?? { revision: 0n };
  };

  /** @type {(bucket: string, key: string, value?: Uint8Array, expected?: bigint) => bigint} */
  const write = (bucket, key, value, expected) => {
    const old = slot(bucket, key);
    if (expected !== undefined && expected !== old.revision) throw refusal("conflict");
    const revision = (revisions.get(bucket) ?? 0n) + 1n;
    revisions.set(bucket, revision);
    slots.set(`${bucket} ${key}`, { value: value && Uint8Array.from(value), revision });
    return revision;
  };

  return {
    get(bucket, key) {
      const { value, revision } = slot(bucket, key);
      return value && { value: value.slice(), revision };
    },
    put: write,
    create(bucket, key, value) {
      if (slot(bucket, key).value) throw refusal("conflict");
      return write(bucket, key, value);
    },
    update: write,
    delete: (bucket, key, revision) => void write(bucket, key, undefined, revision),
  };
}

/**
 * @param {string} tag
 * @param {string} [val]
 */
function refusal(tag, val) {
  return Object.assign(new Error(tag), { payload: { tag, val } });
}

reset();
