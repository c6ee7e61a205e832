// JSON whose numbers are written as they were read. `JSON.parse` alone rounds them to doubles.

/** A number that a double would change, such as a 64-bit id. It computes as the nearest double. */
export class ExactNumber extends Number {
  #text;

  /** @param {string} text */
  constructor(text) {
    super(text);
    this.#text = text;
  }

  /** @param {number} [radix] */
  toString(radix = 10) {
    return radix === 10 ? this.#text : super.toString(radix);
  }

  /** For the handler's own `JSON.stringify`, on an engine that lets it write digits. */
  toJSON() {
    return Reflect.get(JSON, "rawJSON")?.(this.#text) ?? this.valueOf();
  }
}

/**
 * One for each text, so that `===`, `Map` and `Set` tell ids apart.
 * @type {Map<string, ExactNumber>}
 */
const exactNumbers = new Map();
/**
 * For a parsed object or array, how it spelled the numbers that print otherwise, such as `1.50`.
 * @type {WeakMap<object, Record<string, string>>}
 */
const spellings = new WeakMap();
let hasMetOddNumber = false;

/** Between calls, so that a reused instance does not grow. */
export function forgetNumbers() {
  if (hasMetOddNumber) exactNumbers.clear();
}

/**
 * Passes strings, punctuation and these numbers, in runs that keep its backtracking small.
 * @param {RegExp} number
 */
function skipping(number) {
  const other = /"[^"\\]*(?:\\.[^"\\]*)*"|[^"\d-]+/;
  return new RegExp(`(?:${other.source}|(?:${number.source})(?![\\d.eE])){0,256}`, "y");
}

const PRINTED_ALIKE = skipping(/0|-?[1-9]\d{0,14}|-?(?:[1-9]\d{0,6}|0(?!\.0{6}))\.\d{0,7}[1-9]/);
const HELD_BY_DOUBLE = skipping(/-?[\d.]{1,15}(?:[eE][-+]?\d\d?)?/);
/** Past this many in a document only values are kept, or a table of `1.0` would use all fuel. */
const MAX_SPELLINGS = 10_000;
/** To write a long string, the engine sets aside many times its size. */
const MAX_PRINTED_LENGTH = 30_000;
const NUMBER = /[-\d][-+.\deE]*/y;

/**
 * @param {string} text
 * @returns {any}
 */
export function parse(text) {
  const value = JSON.parse(text);
  const quoted = printsAlike(value, text) ? undefined : quoteOddNumbers(text);
  if (quoted === undefined) return value;
  const root = [value];
  restore(root, [JSON.parse(quoted)]);
  return root[0];
}

/**
 * Most documents are compact, and the engine writes one several times faster than it searches it.
 * @param {unknown} value
 * @param {string} text
 */
function printsAlike(value, text) {
  if (text.length > MAX_PRINTED_LENGTH) return false;
  const afterKey = text[text.indexOf('":') + 2];
  try {
    return afterKey !== " " && JSON.stringify(value) === text.trimEnd();
  } catch {
    // It is nested too deeply to write.
    return false;
  }
}

/**
 * Puts quotes around each number that would print otherwise, if there is any.
 * @param {string} text Valid JSON.
 */
function quoteOddNumbers(text) {
  const parts = [];
  let copied = 0;
  for (let at = 0; at < text.length; ) {
    const skip = parts.length < 2 * MAX_SPELLINGS ? PRINTED_ALIKE : HELD_BY_DOUBLE;
    skip.lastIndex = at;
    skip.test(text);
    at = NUMBER.lastIndex = skip.lastIndex;
    if (!NUMBER.test(text)) continue;
    const number = text.slice(at, NUMBER.lastIndex);
    if (String(Number(number)) !== number) {
      parts.push(text.slice(copied, at), number);
      copied = at + number.length;
    }
    at += number.length;
  }
  return copied === 0 ? undefined : parts.concat(text.slice(copied)).join('"');
}

/**
 * Walks two trees of one shape. Where `twin` has a string for a number, that is its text.
 * @param {any} root
 * @param {any} twinRoot
 */
function restore(root, twinRoot) {
  hasMetOddNumber = true;
  // No iterators: the engine interprets them, at many times the cost.
  const pending = [twinRoot, root];
  while (pending.length > 0) {
    const holder = pending.pop();
    const twin = pending.pop();
    /** @type {Record<string, string> | undefined} */
    let spelled;
    for (const key in holder) {
      const value = holder[key];
      const text = twin[key];
      if (typeof value === "object" && value !== null) {
        pending.push(text, value);
      } else if (value === text) {
        continue;
      } else if (fits(value, text)) {
        (spelled ??= Object.create(null))[key] = text;
      } else {
        if (!exactNumbers.has(text)) exactNumbers.set(text, new ExactNumber(text));
        holder[key] = exactNumbers.get(text);
      }
    }
    if (spelled) spellings.set(holder, spelled);
  }
}

/**
 * Whether the text is only another way to write the double. Many programs print one in 17 digits.
 * @param {number} double
 * @param {string} text
 */
function fits(double, text) {
  // A double of ordinary size holds any 15 digits.
  if (text.length <= 15 && Math.abs(double) > 1e-300 && Math.abs(double) < 1e300) return true;
  if (!/[.eE]/.test(text)) return double === 0;
  const long = double.toPrecision(17);
  return text === long || digits(text) === digits(long) || digits(text) === digits(String(double));
}

/**
 * The significant ones.
 * @param {string} text
 */
function digits(text) {
  return /[1-9](?:\d*[1-9])?/.exec(text.replace(/[eE].*|\./g, ""))?.[0] ?? "";
}

/**
 * Like `JSON.stringify`, and it writes a `BigInt` too.
 * @param {unknown} value
 * @returns {string | undefined}
 */
export function stringify(value) {
  try {
    if (!hasMetOddNumber) return JSON.stringify(value);
  } catch {
    // If it was no `BigInt`, the error comes again below.
  }
  // Digits travel as a string between marks that no sender can guess, and then lose their quotes.
  let mark = "";
  const json = JSON.stringify(value, function (key, item) {
    const text = textOfNumber(this, key, item);
    if (text === undefined) return item;
    mark ||= `#${Math.random()}#`;
    return mark + text + mark;
  });
  return mark ? json.split(`"${mark}`).join("").split(`${mark}"`).join("") : json;
}

/**
 * @param {any} holder
 * @param {string} key
 * @param {unknown} item What is at the key, after its `toJSON`.
 */
function textOfNumber(holder, key, item) {
  if (typeof item === "string") return undefined;
  if (typeof item === "bigint" || item instanceof ExactNumber) return String(item);
  if (holder[key] instanceof ExactNumber) return String(holder[key]);
  const text = spellings.get(holder)?.[key];
  return text !== undefined && Object.is(Number(text), item) ? text : undefined;
}

// The engine compiles a pattern on first use. That is here, in the build, and not in every call.
for (const sample of ["[1.5]", '["€",1.5]']) quoteOddNumbers(sample);
