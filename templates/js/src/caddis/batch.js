// Handlers that take several messages at once.

import { Retry, Unavailable, causes, isError, textOf } from "./failure.js";
import { Output, toOutputs } from "./message.js";

/** @import { Message } from "./message.js" */

/**
 * What a batch handler gives for one message: what `handle` would return, or what it would throw.
 * @template [T=any]
 * @typedef {Output<T> | Output<T>[] | Error | null | undefined | void} Result
 */

/** @typedef {(messages: Message[]) => Result[] | Promise<Result[]>} BatchHandler */

/** The SDK's codes for a fault in one message, or in one key. */
const ABOUT_ONE = /^(state-|timers-|json-encode|kv-invalid|kv-conflict)/;

/**
 * Calls a function with one item after another, and lists what it returns or throws. Outputs are
 * copied, so the function may reuse its buffers.
 * @template T, R
 * @param {T[]} items
 * @param {(item: T) => R} call It may be `async`.
 * @returns {Promise<(Awaited<R> | Error)[]>}
 */
export function each(items, call) {
  return collect(items, call, copied);
}

/**
 * The batch handler for a file that has only `handle`, which may not return an error.
 * @param {(message: Message) => unknown} handle
 * @returns {BatchHandler}
 */
export function oneByOne(handle) {
  return (messages) => collect(messages, handle, (returned) => toOutputs(returned).map(copy));
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => unknown} call
 * @param {(returned: unknown) => any} keep It gets each result before the next call.
 */
async function collect(items, call, keep) {
  const results = [];
  for (let index = 0; index < items.length; index++) {
    try {
      /** @type {any} */
      const returned = call(items[index]);
      results[index] = keep(typeof returned?.then === "function" ? await returned : returned);
    } catch (thrown) {
      results[index] = toError(thrown);
    }
  }
  return results;
}

/** @param {unknown} returned */
function copied(returned) {
  if (returned instanceof Output) return copy(returned);
  const isOutputs = Array.isArray(returned) && returned.every((it) => it instanceof Output);
  return isOutputs ? returned.map(copy) : returned;
}

/** @param {Output} output */
function copy(output) {
  const { subject, payload } = output;
  return new Output(subject, payload instanceof Uint8Array ? new Uint8Array(payload) : payload, output);
}

/**
 * Each message's outputs or error, or nothing if the batch must be halved.
 * @param {BatchHandler} handleBatch
 * @param {Message[]} messages
 * @returns {Promise<(Output[] | Error)[] | undefined>}
 */
export async function runBatch(handleBatch, messages) {
  const count = messages.length;
  try {
    const results = await handleBatch(messages);
    if (!Array.isArray(results) || results.length !== count) {
      throw new TypeError("`handleBatch` returns an array with one result for each message");
    }
    return await collect(results, (it) => it, (it) => (isError(it) ? it : toOutputs(it)));
  } catch (thrown) {
    const last = causes(thrown).at(-1);
    // Any other error may be the fault of one message, and must not fail the rest.
    const isShared = last instanceof Retry ? !ABOUT_ONE.test(last.code) : last instanceof Unavailable;
    return isShared || count === 1 ? Array(count).fill(toError(thrown)) : undefined;
  }
}

/**
 * Or a thrown array or `undefined` would pass for a success.
 * @param {unknown} thrown
 */
function toError(thrown) {
  return isError(thrown) ? thrown : new Error(textOf(thrown));
}
