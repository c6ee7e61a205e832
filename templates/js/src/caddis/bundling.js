// A step of the build, which refuses code that would pass its unit tests and then fail in a component.

import { readFileSync } from "node:fs";
import { isBuiltin } from "node:module";
import { relative } from "node:path";

const NOTHING = "\0caddis-nothing";
const PACKAGE = /^.*node_modules\/((?:@[^/]+\/)?[^/]+)/;
const THROWING = "\0caddis-throwing:";
const LOADERS = /^(bindings|node-gyp-build|@mapbox\/node-pre-gyp)$/;
const ALTERNATIVES = new Map([
  ["bcrypt", "bcryptjs"],
  ["argon2", "@noble/hashes"],
  ["sodium-native", "@noble/ciphers"],
  ["better-sqlite3", "`sql` or `kv`"],
  ["sqlite3", "`sql` or `kv`"],
]);
/** @type {Map<string, string>} For each of Node's modules, a file that imports it. */
const users = new Map();

/** @param {string} path */
function nameOf(path) {
  const name = PACKAGE.exec(path)?.[1];
  return name ? `the package ${name}` : relative(".", path);
}

/**
 * Whether its package says that it does without this one of Node's modules in a browser.
 * @param {string} importer
 * @param {string} builtin
 */
function doesWithout(importer, builtin) {
  const folder = PACKAGE.exec(importer)?.[0];
  const manifest = folder && JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  const browser = typeof manifest?.browser === "object" ? { ...manifest.browser } : {};
  const name = builtin.replace(/^node:/, "");
  // One that has other files for a browser would get its files for Node, with a module that is empty.
  return (name in browser || `node:${name}` in browser) && !Object.values(browser).some(Boolean);
}

/**
 * The engine ignores a locale, and has no `normalize`.
 * @param {any} node
 */
function needsIntl({ type, callee, name, arguments: given }) {
  if (type !== "CallExpression") return type === "Identifier" && name === "Intl";
  const method = callee.property?.name;
  if (method === "normalize") return /^NFK?[CD]$/.test(given[0]?.value);
  if (method === "localeCompare") return given.length > 1;
  return /^toLocale(Date|Time)?String$/.test(method);
}

/**
 * @param {any} node
 * @returns {{ start: number } | undefined}
 */
function findIntl(node) {
  if (node === null || typeof node !== "object") return undefined;
  if (needsIntl(node)) return node;
  for (const child of Object.values(node)) {
    const found = findIntl(child);
    if (found) return found;
  }
  return undefined;
}

export const onlyWhatRuns = {
  name: "caddis-only-what-runs",

  /**
   * @param {string} id
   * @param {string} [importer]
   */
  resolveId(id, importer = "") {
    if (LOADERS.test(id) || (id.endsWith(".node") && PACKAGE.test(importer))) {
      const instead = ALTERNATIVES.get(PACKAGE.exec(importer)?.[1] ?? "") ?? "one in plain JavaScript";
      // Top levels run in the build, so this fails that unless the package can do without.
      return `${THROWING}${nameOf(importer)} needs native code, which cannot run here; use ${instead}`;
    }
    if (!isBuiltin(id)) return null;
    if (doesWithout(importer, id)) return NOTHING;
    users.set(id.replace(/^node:|\/.*/g, ""), importer);
    return null;
  },

  /** @param {string} id */
  load(id) {
    if (!id.startsWith(THROWING)) return id === NOTHING ? "module.exports = {};" : null;
    return `module.exports = {}; throw new Error(${JSON.stringify(id.slice(THROWING.length))});`;
  },

  /**
   * @this {{ parse(code: string, options: object): unknown }}
   * @param {string} code
   * @param {string} id
   */
  transform(code, id) {
    if (!relative(".", id).startsWith("src/") || !/\.[cm]?[jt]s$/.test(id)) return;
    if (code.includes("typeof Intl")) return;
    const found = findIntl(this.parse(code, { lang: id.endsWith("ts") ? "ts" : "js" }));
    if (!found) return;
    const line = code.slice(0, found.start).split("\n").length;
    throw new Error(
      `${nameOf(id)}:${line} needs \`Intl\`, which the engine lacks; use toFixed, toISOString or date-fns`,
    );
  },

  /**
   * jco turns some of Node's modules into imports, which no host supplies.
   * @param {unknown} _options
   * @param {Record<string, { imports?: string[] }>} bundle
   */
  generateBundle(_options, bundle) {
    const imports = Object.values(bundle).flatMap((file) => file.imports ?? []);
    const needed = imports.map((id) => /^jco:node\/([^@]+)/.exec(id)?.[1]).find(Boolean);
    if (!needed) return;
    const builtin = needed.replaceAll("-", "_");
    const user = users.get(builtin);
    throw new Error(
      `${user ? nameOf(user) : "a package"} needs Node's \`${builtin}\`, which a handler lacks; ` +
        "import data as JSON, and reach out through `http`, `kv` or `sql`",
    );
  },
};
