// Reads a message from the component's memory, and writes the result there.
//
// The compiler generates code for this, which is general and takes longer than a small handler does.
// The offsets are the component model's for wit/handler.wit, whose records never change.
// The engine only interprets, so each call and each lookup of a property counts.

import { Message } from "./message.js";

/**
 * @import { Header } from "./headers.js"
 * @typedef {{ subject: string, headers: Header[], payload: Uint8Array, dedupeId?: string }} Lowered
 * @typedef {{ tag: string, val: { code: string, reason: string, retryAfterMs?: bigint } }} Verdict
 * @typedef {(message: Message) => Lowered[] | Promise<Lowered[]>} Handle It throws a `Verdict`.
 * @typedef {{ tag: "ok", val: Lowered[] } | { tag: "err", val: Verdict }} Result
 * @typedef {(messages: Message[]) => Promise<Result[]>} HandleBatch
 * @typedef {{ buffer: ArrayBuffer }} Memory
 * @typedef {(old: number, oldSize: number, align: number, size: number) => number} Realloc
 * @typedef {(at: number, size: number, align: number) => void} Dealloc
 */

const EXPORT = "export_handler_0_1_1$handle";
const BATCH_EXPORT = "export_batchHandler_0_1_1$handleBatch";
const FAILURES = ["retry", "unavailable", "reject"];
const HEADER_WORDS = 4;
const OUTPUT_WORDS = 9;
const MESSAGE_WORDS = 22;
const RESULT_WORDS = 12;

const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/**
 * Takes the place of the generated exports. With a compiler that has other names, those stay.
 * @param {Function} imported Any function of the generated code.
 * @param {Handle} handle
 * @param {HandleBatch} handleBatch
 */
export function takeOver(imported, handle, handleBatch) {
  const theirs = imported.constructor(`
    return typeof ${EXPORT} === "function" && typeof $dealloc === "function"
      ? [globalThis, $memory, $realloc, $dealloc] : undefined;
  `)();
  if (!theirs) return;
  const { single, batch } = crossing(theirs[1], theirs[2], theirs[3]);
  theirs[0][EXPORT] = single(handle);
  theirs[0][BATCH_EXPORT] = batch(handleBatch);
}

/**
 * Takes a message with this payload, and with every other field empty, through a memory of its own.
 * @param {Uint8Array} payload
 * @param {Handle} handle
 */
export function rehearse(payload, handle) {
  const buffer = new ArrayBuffer(4096);
  const [message, result, payloadAt] = [0, 128, 256];
  new Uint8Array(buffer).set(payload, payloadAt);
  // The id, the payload and a position.
  new Uint32Array(buffer).set([payloadAt, 1, 0, 0, 0, 0, payloadAt, payload.length, 1], message);
  const anywhere = () => 2048;
  return crossing({ buffer }, anywhere, () => {}).single(handle)(message, result);
}

/**
 * Every place here is the index of a word of four bytes.
 * @param {Memory} memory
 * @param {Realloc} realloc
 * @param {Dealloc} dealloc
 */
function crossing(memory, realloc, dealloc) {
  let buffer = new ArrayBuffer(0);
  let end = 0;
  let bytes = new Uint8Array(buffer);
  let words = new Uint32Array(buffer);
  let longs = new BigUint64Array(buffer);

  /** A memory that has grown has a new buffer. */
  function refresh() {
    if (buffer === memory.buffer) return;
    buffer = memory.buffer;
    end = buffer.byteLength;
    bytes = new Uint8Array(buffer);
    words = new Uint32Array(buffer, 0, end >>> 2);
    longs = new BigUint64Array(buffer, 0, end >>> 3);
  }
  refresh();

  /** @param {number} at */
  function takeString(at) {
    const start = words[at];
    const length = words[at + 1];
    if (length === 0) return "";
    const text = decoder.decode(new Uint8Array(buffer, start, length));
    dealloc(start, length, 1);
    return text;
  }

  /** @param {number} at */
  function takeMessage(at) {
    const headers = [];
    const count = words[at + 5];
    for (let index = 0; index < count; index++) {
      const header = (words[at + 4] >>> 2) + index * HEADER_WORDS;
      headers[index] = { name: takeString(header), value: takeString(header + 2) };
    }
    if (count > 0) dealloc(words[at + 4], count * HEADER_WORDS * 4, 4);
    const size = words[at + 7];
    const payload = new Uint8Array(new Uint8Array(buffer, words[at + 6], size));
    if (size > 0) dealloc(words[at + 6], size, 1);
    const long = at >>> 1;
    const fields = {
      id: takeString(at),
      subject: takeString(at + 2),
      headers,
      payload,
      position: bytes[(at + 8) * 4]
        ? { streamName: takeString(at + 10), sequence: longs[long + 6], storedAtNs: longs[long + 7] }
        : undefined,
      replyTo: bytes[(at + 16) * 4] ? takeString(at + 17) : undefined,
      attempt: words[at + 19],
      replays: words[at + 20],
    };
    // The constructor would check and copy each of them.
    return Object.setPrototypeOf(fields, Message.prototype);
  }

  /**
   * Makes room for a list, and returns its address.
   * @param {number} at
   * @param {number} count
   * @param {number} size Of one element, in bytes.
   * @param {number} align
   */
  function putList(at, count, size, align) {
    const start = realloc(0, 0, align, count * size);
    if (start + count * size > end) refresh();
    words[at] = start;
    words[at + 1] = count;
    return start;
  }

  /**
   * @param {number} at
   * @param {Uint8Array} data
   */
  function putBytes(at, data) {
    const start = putList(at, data.length, 1, 1);
    bytes.set(data, start);
  }

  /**
   * @param {number} at
   * @param {string} text
   */
  function putString(at, text) {
    if (text !== "") return putBytes(at, encoder.encode(text));
    // As the generated code has it: an empty string owns no memory.
    words[at] = 1;
    words[at + 1] = 0;
  }

  /**
   * @param {number} result
   * @param {Lowered[]} outputs
   */
  function putOutputs(result, outputs) {
    words[result] = 0;
    const first = putList(result + 2, outputs.length, OUTPUT_WORDS * 4, 4) >>> 2;
    for (let index = 0; index < outputs.length; index++) {
      const { subject, headers, payload, dedupeId } = outputs[index];
      const at = first + index * OUTPUT_WORDS;
      putString(at, subject);
      const list = putList(at + 2, headers.length, HEADER_WORDS * 4, 4) >>> 2;
      for (let header = 0; header < headers.length; header++) {
        putString(list + header * HEADER_WORDS, headers[header].name);
        putString(list + header * HEADER_WORDS + 2, headers[header].value);
      }
      putBytes(at + 4, payload);
      words[at + 6] = dedupeId === undefined ? 0 : 1;
      if (dedupeId !== undefined) putString(at + 7, dedupeId);
    }
  }

  /**
   * @param {number} result
   * @param {any} thrown
   */
  function putFailure(result, thrown) {
    const { tag, val } = /** @type {Verdict} */ (thrown);
    words[result] = 1;
    words[result + 2] = FAILURES.indexOf(tag);
    putString(result + 4, val.code);
    putString(result + 6, val.reason);
    words[result + 8] = val.retryAfterMs === undefined ? 0 : 1;
    longs[(result >>> 1) + 5] = val.retryAfterMs ?? 0n;
  }

  /**
   * The engine expects a promise.
   * @type {(handle: Handle) => (messageAddress: number, resultAddress: number) => Promise<void>}
   */
  const single = (handle) => async (messageAddress, resultAddress) => {
    refresh();
    const message = takeMessage(messageAddress >>> 2);
    let outputs;
    try {
      outputs = handle(message);
      if (!Array.isArray(outputs)) outputs = await outputs;
    } catch (thrown) {
      return putFailure(resultAddress >>> 2, thrown);
    }
    putOutputs(resultAddress >>> 2, outputs);
  };

  /** @type {(handle: HandleBatch) => (list: number, count: number, to: number) => Promise<void>} */
  const batch = (handle) => async (listAddress, count, resultAddress) => {
    refresh();
    const messages = [];
    for (let index = 0; index < count; index++) {
      messages[index] = takeMessage((listAddress >>> 2) + index * MESSAGE_WORDS);
    }
    if (count > 0) dealloc(listAddress, count * MESSAGE_WORDS * 4, 8);
    const results = await handle(messages);
    const first = putList(resultAddress >>> 2, results.length, RESULT_WORDS * 4, 8) >>> 2;
    results.forEach((result, index) => {
      if (result.tag === "ok") putOutputs(first + index * RESULT_WORDS, result.val);
      else putFailure(first + index * RESULT_WORDS, result.val);
    });
  };

  return { single, batch };
}
