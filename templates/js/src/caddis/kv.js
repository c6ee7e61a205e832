// State in the JetStream key-value buckets that the pipeline is allowed. Writes take effect at
// once, even if the handler then fails, and one that ends as unavailable may have happened.

import { expectString, fromJson, toBytes, toJson } from "./codec.js";
import { Retry, Unavailable } from "./failure.js";
import { host, hostError } from "./host.js";

/** @import { Entry } from "caddis:handler/kv@0.1.1" */
/** @import { Data } from "./codec.js" */

/** Not `undefined`, so that a forgotten `return` in `modify` cannot delete a value. */
export const DELETE = Symbol("delete");
export const MAX_MODIFY_TRIES = 64;

/** `create` found the key, or the revision was another. */
export class Conflict extends Retry {}

/** A bucket, by name. Naming one makes no call. Writes return the key's new revision. */
export class Bucket {
  /** @param {string} name */
  constructor(name) {
    this.name = name;
  }

  /**
   * The value and its revision.
   * @param {string} key
   */
  get(key) {
    const entry = this.#call(host().kv.get, key);
    return entry && { value: toBytes(entry.value), revision: entry.revision };
  }

  /**
   * Writes whatever was there.
   * @param {string} key
   * @param {Data} value
   */
  put(key, value) {
    return this.#call(host().kv.put, key, toBytes(value));
  }

  /**
   * Writes only if the key is absent or deleted.
   * @param {string} key
   * @param {Data} value
   */
  create(key, value) {
    return this.#call(host().kv.create, key, toBytes(value));
  }

  /**
   * Writes only if the key is still at `revision`.
   * @param {string} key
   * @param {Data} value
   * @param {bigint | number} revision
   */
  update(key, value, revision) {
    return this.#call(host().kv.update, key, toBytes(value), BigInt(revision));
  }

  /**
   * Deletes the key; with a `revision`, only if it is still at that one.
   * @param {string} key
   * @param {bigint | number} [revision]
   */
  delete(key, revision) {
    this.#call(host().kv.delete, key, revision === undefined ? undefined : BigInt(revision));
  }

  /**
   * The value parsed as JSON, or `undefined` if the key is absent.
   * @param {string} key
   */
  getJson(key) {
    return this.#parse(key, this.get(key));
  }

  /**
   * `put`, as JSON.
   * @param {string} key
   * @param {unknown} value
   */
  putJson(key, value) {
    return this.put(key, toJson(value));
  }

  /**
   * Replaces a JSON value with `change(value)` by compare-and-set, and returns the new one.
   *
   * `change` gets `undefined` for an absent key, and returns `DELETE` to leave it absent. It runs
   * again whenever another writer got in first, up to `MAX_MODIFY_TRIES` times.
   * @template T
   * @param {string} key
   * @param {(value: any) => T} change
   */
  modify(key, change) {
    for (let tries = 0; tries < MAX_MODIFY_TRIES; tries++) {
      const entry = this.get(key);
      const value = change(this.#parse(key, entry));
      if (value === undefined) {
        throw new TypeError("the function given to modify must return a value or kv.DELETE");
      }
      try {
        this.#swap(key, entry, value === DELETE ? undefined : toJson(value));
        return value;
      } catch (error) {
        if (!(error instanceof Conflict)) throw error;
      }
    }
    throw this.#failure(key, "conflict");
  }

  /**
   * @param {string} key
   * @param {Entry | undefined} old
   * @param {Uint8Array | undefined} bytes
   */
  #swap(key, old, bytes) {
    if (!old) {
      if (bytes) this.create(key, bytes);
    } else if (!bytes) {
      this.delete(key, old.revision);
    } else if (bytes.length !== old.value.length || bytes.some((b, at) => b !== old.value[at])) {
      this.update(key, bytes, old.revision);
    }
  }

  /**
   * @param {string} key
   * @param {Entry | undefined} entry
   */
  #parse(key, entry) {
    if (!entry) return undefined;
    return fromJson(entry.value, (detail) =>
      this.#failure(key, "invalid", `not the expected JSON: ${detail}`),
    );
  }

  /**
   * @template {unknown[]} Rest
   * @template T
   * @param {(bucket: string, key: string, ...rest: Rest) => T} call
   * @param {string} key
   * @param {Rest} rest
   */
  #call(call, key, ...rest) {
    try {
      return call(expectString(this.name), expectString(key), ...rest);
    } catch (error) {
      const { tag, val } = hostError(error);
      throw this.#failure(key, tag, val);
    }
  }

  /**
   * @param {string} key
   * @param {string} tag
   */
  #failure(key, tag, detail = "another write came first") {
    const Kind = { conflict: Conflict, unavailable: Unavailable }[tag] ?? Retry;
    return new Kind(`key "${key}" in bucket "${this.name}": ${detail}`, { code: `kv-${tag}` });
  }
}
