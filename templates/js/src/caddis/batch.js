// Handlers that take several messages at once.

import { Retry, Unavailable, causes, isError, textOf } from "./failure.js";
import { toOutputs } from "./message.js";

/** @import { Message, Output } from "./message.js" */

/**
 * What a batch handler gives for one message: what `handle` would return, or what it would throw.
 * @template [T=any]
 * @typedef {Output<T> | Output<T>[] | Error | null | undefined | void} Result
 */

/** @typedef {(messages: Message[]) => Result[] | Promise<Result[]>} BatchHandler */

/**
 * Calls a function with one item after another, and lists what it returns or throws.
 * @template T, R
 * @param {T[]} items
 * @param {(item: T) => R} call It may be `async`.
 * @returns {Promise<(Awaited<R> | Error)[]>}
 */
export async function each(items, call) {
  const results = [];
  for (let index = 0; index < items.length; index++) {
    try {
      /** @type {any} */
      const returned = call(items[index]);
      results[index] = typeof returned?.then === "function" ? await returned : returned;
    } catch (thrown) {
      results[index] = toError(thrown);
    }
  }
  return results;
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
    return await each(results, (result) => (isError(result) ? result : toOutputs(result)));
  } catch (thrown) {
    const last = causes(thrown).at(-1);
    // Any other error may be the fault of one message, and must not fail the rest.
    const isShared = last instanceof Retry || last instanceof Unavailable;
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
