// Statements in the PostgreSQL databases that the pipeline is allowed.
//
// A call's statements are one transaction, which commits only if the handler succeeds. A statement
// that the database refuses is undone alone, so the handler may go on.

import { expectString, typeName } from "./codec.js";
import { Reject, Retry, Unavailable } from "./failure.js";
import { host, hostError } from "./host.js";
import { fromValue, toValue } from "./sql-values.js";

export {
  asArray,
  asBigInt,
  asBoolean,
  asBytes,
  asDate,
  asJson,
  asNumber,
  json,
} from "./sql-values.js";

/**
 * By column: null, a boolean, a number, bytes, or text for any other type.
 * @typedef {Record<string, any>} Row
 */

/** A value does not fit, or a row breaks a constraint other than a foreign key. */
export class BadData extends Reject {
  /** PostgreSQL's five-character code. */
  sqlstate = "";
}

/** A unique index or a primary key has the value already. */
export class UniqueViolation extends BadData {}

/** The database refused a statement for any other reason. */
export class Refused extends Retry {
  /** PostgreSQL's five-character code. */
  sqlstate = "";
}

/** A database, by its name in the config. Parameters stand for `$1`, `$2` and so on. */
export class Database {
  /** @param {string} name */
  constructor(name) {
    this.name = expectString(name);
  }

  /**
   * Runs a statement, and returns how many rows it changed.
   * @param {string} statement
   * @param {unknown[]} [parameters]
   */
  execute(statement, parameters) {
    return Number(this.#run(statement, parameters).affected);
  }

  /**
   * Runs a statement, and returns its rows.
   * @param {string} statement
   * @param {unknown[]} [parameters]
   * @returns {Row[]}
   */
  query(statement, parameters) {
    const { columns, rows } = this.#run(statement, parameters);
    // Of two columns with one name, the first counts.
    const places = columns.map((column) => columns.indexOf(column));
    return Array.from(rows, (values) =>
      Object.fromEntries(places.map((at) => [columns[at], fromValue(values[at])])),
    );
  }

  /**
   * The first row, if there is one.
   * @param {string} statement
   * @param {unknown[]} [parameters]
   */
  first(statement, parameters) {
    return this.query(statement, parameters).at(0);
  }

  /**
   * @param {string} statement
   * @param {unknown[]} parameters
   */
  #run(statement, parameters = []) {
    if (!Array.isArray(parameters)) {
      throw new TypeError(`expected an array of parameters, not ${typeName(parameters)}`);
    }
    const values = Array.from(parameters, toValue);
    try {
      return host().sql.query(this.name, expectString(statement), values);
    } catch (error) {
      throw failure(`database "${this.name}"`, hostError(error));
    }
  }
}

/**
 * @param {string} about
 * @param {{ tag: string, val?: any }} error
 */
function failure(about, { tag, val }) {
  if (tag !== "refused") {
    const Kind = tag === "unavailable" ? Unavailable : Retry;
    return new Kind(`${about}: ${val}`, { code: `sql-${tag}` });
  }
  const { sqlstate, reason } = val;
  // Another message may yet add or remove the row that a foreign key is about.
  const isBadData = /^2[23]/.test(sqlstate) && !["23001", "23503"].includes(sqlstate);
  const Kind = sqlstate === "23505" ? UniqueViolation : isBadData ? BadData : Refused;
  return Object.assign(new Kind(`${about}: ${reason}`, { code: `sql-${sqlstate}` }), { sqlstate });
}
